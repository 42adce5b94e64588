// The kernels that are written once over the vector layer. Each header builds on those before it.
#pragma once

// clang-format off
#include "kernels/lanes.h"
#include "kernels/bundles.h"
#include "kernels/functions.h"
#include "kernels/rows.h"
#include "kernels/pixel_epilogue.h"
#include "kernels/product.h"
#include "kernels/depthwise.h"
#include "kernels/int4_layout.h"
#include "kernels/attention.h"
#include "kernels/int8_attention.h"
#include "kernels/sparse_product.h"
// clang-format on

int64_t spin_at_limit(int64_t rounds) {
  constexpr int kChains = 12;  // enough to hide the instruction's latency
  Ints operand = splat(1);
  Ints sums[kChains / kLimitRegisters];
  OCTAVO_UNROLL for (Ints& sum : sums) sum = splat(static_cast<int32_t>(rounds));
  for (int64_t round = 0; round < rounds; ++round) {
    OCTAVO_UNROLL for (Ints& sum : sums) sum = limiting_instruction(sum, operand);
  }
  volatile float kept = 0;
  OCTAVO_UNROLL for (Ints& sum : sums) kept = kept + first_lane(to_floats(sum));
  return rounds * (kChains / kLimitRegisters) * kLanes * kWordCodes;
}
