// AVX2 with the 256-bit VNNI of Intel's CPUs from Alder Lake on.
#include <immintrin.h>

#include "isa/isa.h"

namespace octavo {
namespace {

// A tile of 6 rows by one vector takes 12 of the 16 registers.
constexpr int kWordCodes = 4, kPanelVectors = 1, kTileRows = 6, kEpilogueRows = 2, kAttentionTile = 4,
              kLimitRegisters = 2;
constexpr bool kPairsSaturate = false;
constexpr int32_t kDotCentre = 0;
constexpr int kWideStrip = 1, kSparseBlockRows = 32;
constexpr int kDensestSparsePercent = 45, kSparseGroupCost = 16;

#include "isa/avx2_vectors.h"

OCTAVO_INLINE __m256i dot_register(__m256i sums, __m256i unsigned_words, __m256i signed_words) {
#ifdef OCTAVO_EMULATE_AVXVNNI
  const __m256i even = _mm256_madd_epi16(_mm256_and_si256(unsigned_words, _mm256_set1_epi16(255)),
                                         _mm256_srai_epi16(_mm256_slli_epi16(signed_words, 8), 8));
  const __m256i odd =
      _mm256_madd_epi16(_mm256_srli_epi16(unsigned_words, 8), _mm256_srai_epi16(signed_words, 8));
  return _mm256_add_epi32(sums, _mm256_add_epi32(even, odd));
#else
  // Given the intrinsic, GCC copies the accumulators. Without the prefix, this would be AVX-512's encoding.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_words), "x"(signed_words));
  return sums;
#endif
}

OCTAVO_INLINE Ints dot(Ints sums, Ints unsigned_words, Ints signed_words) {
  return {dot_register(sums.low, unsigned_words.low, signed_words.low),
          dot_register(sums.high, unsigned_words.high, signed_words.high)};
}

OCTAVO_INLINE void stack_lines(const uint8_t* const (&lines)[3], Ints (&words)[1]) {
  interleave({lines[0], lines[1], lines[2], lines[2]}, words);
  const Ints mixed = words[0];  // with its middle quarters swapped
  words[0] = {_mm256_permute2x128_si256(mixed.low, mixed.high, 0x20),
              _mm256_permute2x128_si256(mixed.low, mixed.high, 0x31)};
}

OCTAVO_INLINE Ints dot_bytes(Ints sums, Ints unsigned_words, Ints signed_words) {
  return dot(sums, unsigned_words, signed_words);
}

OCTAVO_INLINE Ints limiting_instruction(Ints sums, Ints operand) { return dot(sums, operand, operand); }

#include "kernels/common.h"
#include "kernels/int8_dot_product.h"
#include "kernels/runs_dot_product.h"
#include "kernels/stacked_depthwise.h"
#include "kernels/table.h"

}  // namespace

const Kernels kAvxVnniKernels = kernel_table("avxvnni");

}  // namespace octavo
