// NEON with the dot product: Graviton 2, Ampere Altra and Apple's M1.
#include <arm_neon.h>

#include "isa/isa.h"

namespace octavo {
namespace {

// A tile of 6 rows by one vector takes 24 of the 32 registers.
constexpr int kWordCodes = 4, kPanelVectors = 1, kTileRows = 6, kEpilogueRows = 1, kAttentionTile = 4,
              kLimitRegisters = 4;
constexpr bool kPairsSaturate = false;
constexpr int32_t kDotCentre = 128;  // `sdot` takes signed bytes on both sides
constexpr int kWideStrip = 1, kSparseBlockRows = 32;
constexpr int kDensestSparsePercent = 45, kSparseGroupCost = 16;

#include "isa/neon_vectors.h"

OCTAVO_INLINE Ints dot(Ints sums, Ints unsigned_words, Ints signed_words) {
  OCTAVO_EACH(Ints, vdotq_s32(sums.at[i], signed_bytes(unsigned_words.at[i]) ^ vdupq_n_s8(-kDotCentre),
                              signed_bytes(signed_words.at[i])));
}

OCTAVO_INLINE Ints dot_bytes(Ints sums, Ints unsigned_words, Ints signed_words) {
  return dot(sums, unsigned_words, signed_words);
}

// Two rows by a panel, for int8_paired_product.h. One instruction takes a word of a row and of four columns.
struct PairSums {
  static constexpr int kStep = 4;
  Ints rows[2];

  OCTAVO_INLINE void add(int half, const uint8_t* codes, const int8_t* weights) {
    const int8x8_t pair = vreinterpret_s8_u8(vld1_u8(codes));
    OCTAVO_UNROLL for (int i = 2 * half; i < 2 * half + 2; ++i) {
      const int8x16_t columns = vld1q_s8(weights + 16 * i);
      rows[0].at[i] = vdotq_lane_s32(rows[0].at[i], columns, pair, 0);
      rows[1].at[i] = vdotq_lane_s32(rows[1].at[i], columns, pair, 1);
    }
  }

  OCTAVO_INLINE Ints row(int index) const { return rows[index]; }
};

OCTAVO_INLINE Ints limiting_instruction(Ints sums, Ints operand) {
  OCTAVO_UNROLL for (int32x4_t& sum : sums.at) asm volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) :
                                                            "w"(operand.at[0]));
  return sums;
}

#include "kernels/common.h"
#include "kernels/int8_paired_product.h"
#include "kernels/runs_dot_product.h"
#include "kernels/table.h"

}  // namespace

const Kernels kNeonDotKernels = kernel_table("neondot");

}  // namespace octavo
