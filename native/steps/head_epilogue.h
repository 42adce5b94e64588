// The end of a product for attention, which needs whole heads: their norms and rotary positions.
#pragma once

#include <numeric>

#include "steps/steps.h"

namespace octavo {

// The fewest columns, in whole panels, whose runs never cut a head.
inline int64_t columns_for_whole_heads(const std::vector<HeadWork>& runs, int64_t columns,
                                       int64_t panel_width) {
  int64_t span = panel_width;
  for (const HeadWork& run : runs) {
    require(run.first_column >= 0 && run.heads >= 1 && run.depth >= 1 &&
                run.first_column + run.heads * run.depth <= columns &&
                (!run.rotary || (run.rotary->pairs >= 1 && 2 * run.rotary->pairs <= run.depth)),
            "the heads do not fit the product");
    span = run.first_column % run.depth ? columns : std::lcm(span, run.depth);
    if (span >= columns) span = round_up(columns, panel_width);
  }
  return span;
}

// Some HeadWork, bound to one call's tensors.
class HeadEpilogue {
 public:
  static constexpr size_t kMostRuns = 3;  // queries, keys and values

  HeadEpilogue(const Call& call, const std::vector<HeadWork>& runs, float* output, int64_t rows,
               int64_t columns)
      : kernels_(call.kernels()), runs_(runs), output_(output), columns_(columns) {
    for (size_t index = 0; index < runs.size(); ++index) {
      const HeadWork& run = runs[index];
      if (run.norm) norms_[index] = run.norm->bind(call, run.depth);
      if (const auto& rotary = run.rotary) {
        const int64_t pairs = rotary->pairs, entries = call.tensor(rotary->cosines).width();
        require(entries == pairs || entries == 2 * pairs, "a table of angles does not fit the heads");
        rotations_[index] = {0,
                             run.depth,
                             pairs,
                             rotary->interleaved,
                             entries,
                             floats_of_size(call, rotary->cosines, rows * entries),
                             floats_of_size(call, rotary->sines, rows * entries)};
      }
    }
  }

  // For a tile of the result that a task has just written, and so still has in cache.
  void finish(int64_t first_row, int64_t row_count, int64_t first_column, int64_t end_column) const {
    for (size_t index = 0; index < runs_.size(); ++index) {
      const HeadWork& run = runs_[index];
      const int64_t first = std::max(first_column, run.first_column);
      const int64_t heads =
          (std::min(end_column, run.first_column + run.heads * run.depth) - first) / run.depth;
      if (heads <= 0) continue;
      float* tile = output_ + first_row * columns_ + first;
      for (int64_t head = 0; run.norm && head < heads; ++head) {
        RowWork work = norms_[index];
        work.input = work.output = tile + head * run.depth;
        work.input_stride = work.output_stride = columns_;
        kernels_.rows(work, 0, row_count, nullptr);
      }
      if (run.rotary) {
        Rotation rotation = rotations_[index];
        rotation.heads = heads;
        rotation.cosines += first_row * rotation.entries, rotation.sines += first_row * rotation.entries;
        kernels_.rotate(rotation, tile, row_count, columns_);
      }
    }
  }

 private:
  const Kernels& kernels_;
  const std::vector<HeadWork>& runs_;
  float* output_;
  int64_t columns_;
  RowWork norms_[kMostRuns];
  Rotation rotations_[kMostRuns];
};

}  // namespace octavo
