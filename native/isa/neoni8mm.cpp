// NEON with the int8 matrix instructions: Graviton 3 and later, and Apple's chips from the M2.
#include <arm_neon.h>

#include "isa/isa.h"

namespace octavo {
namespace {

// A tile of 6 rows by one vector takes 24 of the 32 registers.
constexpr int kWordCodes = 4, kPanelVectors = 1, kTileRows = 6, kEpilogueRows = 1, kAttentionTile = 4,
              kLimitRegisters = 2;
constexpr bool kPairsSaturate = false;
constexpr int32_t kDotCentre = 0;
constexpr int kWideStrip = 1, kSparseBlockRows = 32;
// Only the dense product has the matrix instruction, which does twice the work of `usdot`.
constexpr int kDensestSparsePercent = 28, kSparseGroupCost = 16;

#include "isa/neon_vectors.h"

OCTAVO_INLINE Ints dot(Ints sums, Ints unsigned_words, Ints signed_words) {
  OCTAVO_EACH(
      Ints, vusdotq_s32(sums.at[i], unsigned_bytes(unsigned_words.at[i]), signed_bytes(signed_words.at[i])));
}

OCTAVO_INLINE Ints dot_bytes(Ints sums, Ints unsigned_words, Ints signed_words) {
  return dot(sums, unsigned_words, signed_words);
}

// Two rows by a panel, for int8_paired_product.h. One instruction takes eight codes of both rows and of two
// columns, and its register holds that square of sums, row by row.
struct PairSums {
  static constexpr int kStep = 8;
  int32x4_t squares[kLanes / 2];

  OCTAVO_INLINE void add(int half, const uint8_t* codes, const int8_t* weights) {
    const uint8x16_t pair = vld1q_u8(codes);
    OCTAVO_UNROLL for (int i = 4 * half; i < 4 * half + 4; ++i) squares[i] =
        vusmmlaq_s32(squares[i], pair, vld1q_s8(weights + 16 * i));
  }

  OCTAVO_INLINE Ints row(int index) const {
    const auto half = [&](int i) OCTAVO_INLINE_LAMBDA {
      return index ? vget_high_s32(squares[i]) : vget_low_s32(squares[i]);
    };
    OCTAVO_EACH(Ints, vcombine_s32(half(2 * i), half(2 * i + 1)));
  }
};

// Two matrix instructions do the work of a whole vector's `dot`.
OCTAVO_INLINE Ints limiting_instruction(Ints sums, Ints operand) {
  OCTAVO_UNROLL for (int i = 0; i < 2; ++i) asm volatile("usmmla %0.4s, %1.16b, %1.16b" : "+w"(sums.at[i]) :
                                                         "w"(operand.at[0]));
  return sums;
}

#include "kernels/common.h"
#include "kernels/int8_paired_product.h"
#include "kernels/runs_dot_product.h"
#include "kernels/table.h"

}  // namespace

const Kernels kNeonI8mmKernels = kernel_table("neoni8mm");

}  // namespace octavo
