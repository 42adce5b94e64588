// How the rows of a product are shared out.
#pragma once

#include <algorithm>

#include "engine/tuning.h"
#include "kernels/api.h"

namespace octavo {

// Below this many multiply-adds, handing work to another thread costs more than it saves.
constexpr int64_t kLeastSharedWork = 1 << 15;

// Splits rows into blocks of nearly equal size that a kernel can take, but none so small that it does too
// little with the weights that it fetches. Where it can, it gives each thread whole blocks: the thread then
// keeps its rows from step to step, and moving them between cores costs more than each core reading all the
// weights.
struct RowBlocks {
  int64_t rows, tile_rows, tiles, count;

  RowBlocks(int64_t row_count, const ProductKernel& kernel, int64_t tasks_per_block, int threads,
            const Tuning& tuning = {})
      : rows(row_count), tile_rows(kernel.tile_rows), tiles(divide_up(rows, tile_rows)) {
    // Blocks as small as the second are only better than threads with no task at all.
    constexpr int64_t kTasksPerThread = 3, kLeastRows = 24, kLeastRowsOfIdle = 4;
    const int64_t to_balance =
        std::min(divide_up(kTasksPerThread * threads, tasks_per_block), rows / kLeastRows);
    const int64_t to_employ = std::min(threads / tasks_per_block, rows / kLeastRowsOfIdle);
    count =
        std::max({divide_up(rows, std::min(kernel.block_rows, tuning.block_rows)), to_balance, to_employ});
    count = std::min(rows >= threads * tuning.least_own_rows ? round_up(count, threads) : count, tiles);
  }

  int64_t first(int64_t block) const { return std::min(rows, block * tiles / count * tile_rows); }
  int64_t size(int64_t block) const { return first(block + 1) - first(block); }
};

}  // namespace octavo
