// Walks N strided operands through one shape, a run of the innermost axis at a time.
#pragma once

#include <array>

#include "engine/program.h"

namespace octavo {

template <size_t N>
class Walk {
 public:
  using Offsets = std::array<int64_t, N>;

  // Axes are given outermost first. One that continues the last in every operand is merged with it.
  void add_axis(int64_t length, const Offsets& strides) {
    size_ *= length;
    if (length == 1) return;
    bool continues = rank_ > 0;
    for (size_t i = 0; i < N && continues; ++i) continues = strides_[rank_ - 1][i] == strides[i] * length;
    if (!continues) shape_[rank_++] = 1;
    shape_[rank_ - 1] *= length;
    strides_[rank_ - 1] = strides;
  }

  const Offsets& inner_strides() const { return strides_[std::max(rank_, 1) - 1]; }

  // Calls run(offsets, count) for runs that cover the shape.
  template <class Run>
  void for_runs(Team& team, const Run& run) const {
    const int inner = std::max(rank_, 1) - 1;
    team.for_ranges(size_, 1, [&](int64_t begin, int64_t end, int) {
      int64_t index[kMaxRank] = {};
      Offsets offsets = {};
      int64_t rest = begin;
      for (int axis = inner; axis >= 0; --axis) {
        index[axis] = rest % shape_[axis];
        rest /= shape_[axis];
        move(offsets, axis, index[axis]);
      }
      while (begin < end) {
        int64_t count = std::min(end - begin, shape_[inner] - index[inner]);
        run(offsets, count);
        begin += count;
        for (int axis = inner; axis >= 0; --axis, count = 1) {
          index[axis] += count;
          move(offsets, axis, count);
          if (index[axis] < shape_[axis]) break;
          move(offsets, axis, -std::exchange(index[axis], 0));
        }
      }
    });
  }

 private:
  void move(Offsets& offsets, int axis, int64_t steps) const {
    for (size_t i = 0; i < N; ++i) offsets[i] += steps * strides_[axis][i];
  }

  int rank_ = 0;
  int64_t size_ = 1;
  int64_t shape_[kMaxRank] = {1};
  Offsets strides_[kMaxRank] = {};
};

// Calls work(T{}) with the C++ type of a tensor's elements.
template <class Work>
auto with_type(DType dtype, const Work& work) {
  return dtype == DType::float32 ? work(float{}) : dtype == DType::int64 ? work(int64_t{}) : work(uint8_t{});
}

}  // namespace octavo
