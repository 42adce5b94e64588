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
constexpr int kWideStrip = 1, kNarrowStrip = 1, kSparseBlockRows = 32;
constexpr int kDensestSparsePercent = 55, kSparseGroupCost = 16;

#include "isa/avx2_vectors.h"

OCTAVO_INLINE __m256i dot_register(__m256i sums, __m256i a, __m256i b) {
  // Given the intrinsic, GCC regroups the additions and copies the accumulators.
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(a, b)));
  return sums;
}

OCTAVO_INLINE Ints dot(Ints sums, Ints a, Ints b) {
  return {dot_register(sums.low, a.low, b.low), dot_register(sums.high, a.high, b.high)};
}

OCTAVO_INLINE Ints dot_bytes(Ints sums, Ints unsigned_words, Ints signed_words) {
  const Ints pairs = {_mm256_maddubs_epi16(unsigned_words.low, signed_words.low),
                      _mm256_maddubs_epi16(unsigned_words.high, signed_words.high)};
  return dot(sums, pairs, splat(0x10001));
}

// A product must also add and widen these results, which takes some of the same ports.
OCTAVO_INLINE Ints limiting_instruction(Ints a, Ints operand) {
  asm volatile("vpmaddubsw %2, %0, %0\n\tvpmaddubsw %2, %1, %1"
               : "+&x"(a.low), "+&x"(a.high)
               : "x"(operand.low));
  return a;
}

#include "kernels/common.h"
#include "kernels/int4_avx2_product.h"
#include "kernels/int8_avx2_attention.h"
#include "kernels/int8_avx2_filters.h"
#include "kernels/int8_avx2_product.h"
#include "kernels/table.h"

}  // namespace

const Kernels kAvx2Kernels = kernel_table("avx2");

}  // namespace octavo
