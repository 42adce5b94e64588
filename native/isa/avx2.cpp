// AVX2 with FMA.
#include <immintrin.h>

#include "isa/isa.h"

namespace octavo {
namespace {

// `dot` multiplies 16-bit codes, because the 8-bit instruction saturates.
constexpr int kWordCodes = 2, kPanelVectors = 1, kTileRows = 6, kEpilogueRows = 2, kAttentionTile = 4,
              kLimitRegisters = 2;
constexpr bool kPairsSaturate = true;
constexpr int32_t kDotCentre = 0;
constexpr int kWideStrip = 2, kSparseBlockRows = 64;
constexpr int kDensestSparsePercent = 70, kSparseGroupCost = 16;

#include "isa/avx2_vectors.h"

OCTAVO_INLINE __m256i dot_register(__m256i sums, __m256i a, __m256i b) {
  // Given the intrinsic, GCC regroups the additions and copies the accumulators.
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(a, b)));
  return sums;
}

OCTAVO_INLINE Ints dot(Ints sums, Ints a, Ints b) {
  return {dot_register(sums.low, a.low, b.low), dot_register(sums.high, a.high, b.high)};
}

#define OCTAVO_OWN_SMALL_DOT
OCTAVO_INLINE Ints dot_small(Ints sums, Ints codes, Ints weights) {
  const __m256i ones = _mm256_set1_epi16(1);
  return {dot_register(sums.low, _mm256_maddubs_epi16(codes.low, weights.low), ones),
          dot_register(sums.high, _mm256_maddubs_epi16(codes.high, weights.high), ones)};
}

#define OCTAVO_OWN_SPARSE_STEPS

OCTAVO_INLINE void interleave(const uint8_t* const (&lines)[4], Ints (&words)[2]) {
  __m256i line[4];
  OCTAVO_UNROLL for (int i = 0; i < 4; ++i) line[i] = load_register(lines[i]);
  asm("" : "+x"(line[0]), "+x"(line[1]), "+x"(line[2]), "+x"(line[3]));  // or GCC loads some twice
  const __m256i low01 = _mm256_unpacklo_epi8(line[0], line[1]),
                low23 = _mm256_unpacklo_epi8(line[2], line[3]);
  const __m256i high01 = _mm256_unpackhi_epi8(line[0], line[1]),
                high23 = _mm256_unpackhi_epi8(line[2], line[3]);
  words[0] = {_mm256_unpacklo_epi16(low01, low23), _mm256_unpackhi_epi16(low01, low23)};
  words[1] = {_mm256_unpacklo_epi16(high01, high23), _mm256_unpackhi_epi16(high01, high23)};
}

// A product must also add and widen these results, which takes some of the same ports.
OCTAVO_INLINE Ints limiting_instruction(Ints a, Ints operand) {
  asm volatile("vpmaddubsw %2, %0, %0\n\tvpmaddubsw %2, %1, %1"
               : "+&x"(a.low), "+&x"(a.high)
               : "x"(operand.low));
  return a;
}

#include "kernels/common.h"
#include "kernels/int8_avx2_attention.h"
#include "kernels/int8_avx2_filters.h"
#include "kernels/int8_avx2_product.h"
#include "kernels/runs_avx2_product.h"
#include "kernels/table.h"

}  // namespace

const Kernels kAvx2Kernels = kernel_table("avx2");

}  // namespace octavo
