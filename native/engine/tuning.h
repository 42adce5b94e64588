// Choices that no result shows, and whose best values depend on the CPU's caches and interconnect.
#pragma once

#include <cstdint>

namespace octavo {

// These defaults suit Zen 3 and Zen 4. runtime/lowering/tuning.py times others on the user's CPU.
struct Tuning {
  // The most rows that a linear layer takes through its weights at once, and so those of a chain's tile.
  // The kernel's own limit holds too.
  int64_t block_rows = INT32_MAX;
  // With so many rows for each thread, a product is split by rows, and with fewer by columns.
  int64_t least_own_rows = 32;
  // With so many rows for each thread, a chain runs a tile at a time, and with fewer a step at a time.
  // Threads cannot share a tile, so unequal cores need more.
  int64_t least_chain_rows = 32;
  // Scales the kernels' own figure for the most blocks that a matrix may have to get the sparse product.
  int64_t sparse_percent = 100;
};

}  // namespace octavo
