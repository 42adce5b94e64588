// The kernels that are written once over the vector layer. Each header builds on those before it.
#pragma once

// clang-format off
#include "kernels/lanes.h"
#include "kernels/bundles.h"
#include "kernels/functions.h"
#include "kernels/hadamard.h"
#include "kernels/rows.h"
#include "kernels/rotation.h"
#include "kernels/pixel_epilogue.h"
#include "kernels/product.h"
#include "kernels/depthwise.h"
#include "kernels/sliding_depthwise.h"
#include "kernels/runs_layout.h"
#include "kernels/int6_product.h"
#include "kernels/attention_blocks.h"
#include "kernels/attention_positions.h"
#include "kernels/attention.h"
#include "kernels/float_attention.h"
#include "kernels/cached_attention.h"
#include "kernels/int8_attention.h"
#include "kernels/sparse_product.h"
// clang-format on

// An instruction set's `limiting_instruction` is the fastest way it has to do four multiplications of bytes
// for each lane, in kLimitRegisters registers. Every kernel needs at least that, so none can outrun this.
int64_t spin_at_limit(int64_t rounds) {
  constexpr int kChains = 12 / kLimitRegisters;  // enough registers to hide the instruction's latency
  const Ints operand = splat(1);
  // Each lane starts differently and is read at the end, so that the compiler can merge or drop none.
  Ints sums[kChains];
  OCTAVO_UNROLL for (int chain = 0; chain < kChains; ++chain) sums[chain] =
      round_to_ints(lane_numbers()) + splat(static_cast<int32_t>(rounds + chain * kLanes));
  for (int64_t round = 0; round < rounds; ++round) {
    OCTAVO_UNROLL for (Ints& sum : sums) sum = limiting_instruction(sum, operand);
  }
  volatile float kept = 0;
  OCTAVO_UNROLL for (Ints& sum : sums) kept = kept + sum_lanes(to_floats(sum));
  return rounds * kChains * kLanes * 4;
}
