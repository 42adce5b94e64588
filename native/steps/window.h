// How a convolution or a pool slides over [batch, ..., channels]. Fewer than three axes get leading ones of
// size 1.
#pragma once

#include <array>

#include "steps/steps.h"

namespace octavo {

class Geometry {
 public:
  static constexpr int kAxes = 3;

  // A place in the result, which steps through them in order.
  struct Pixel {
    int64_t sample, at[kAxes];
  };

  // The tensors' channels may differ.
  Geometry(const Window& window, const Tensor& input, const Tensor& output) : channels(input.width()) {
    const int axes = static_cast<int>(window.kernel.size());
    require(input.rank == axes + 2 && output.rank == input.rank && input.shape[0] == output.shape[0],
            "the operands do not fit the window");
    for (int axis = 0; axis < axes; ++axis) {
      Axis& along = axes_[kAxes - axes + axis];
      along = {{input.shape[axis + 1], output.shape[axis + 1], window.kernel[axis], window.stride[axis],
                window.dilation[axis], window.before[axis]}};
      require(along.output > 0, "the input is smaller than the window");
      taps *= along.kernel;
      keeps_places &=
          along.kernel == 1 && along.stride == 1 && along.before == 0 && along.input == along.output;
    }
  }

  Pixel pixel(int64_t index) const {
    Pixel found;
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      found.at[axis] = index % axes_[axis].output;
      index /= axes_[axis].output;
    }
    found.sample = index;
    return found;
  }

  // By no more than to the end of its line.
  void advance(Pixel& pixel, int64_t count = 1) const {
    pixel.at[kAxes - 1] += count - 1;
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      if (++pixel.at[axis] < axes_[axis].output) return;
      pixel.at[axis] = 0;
    }
    ++pixel.sample;
  }

  // Pixels of the result that follow each other in a line, and whose windows are flat and have no padding.
  // The first window starts at the input pixel `first`, and the others are counted in input pixels too.
  struct Stretch {
    int64_t count, first, between_windows, lines, between_lines, line_length;
  };

  // The longest that starts at this pixel, which may be empty.
  Stretch stretch_from(const Pixel& pixel) const {
    const auto& [planes, lines, columns] = axes_;
    const int64_t z = planes.place(pixel.at[0], 0), y = lines.place(pixel.at[1], 0),
                  x = columns.place(pixel.at[2], 0);
    const int64_t spare = columns.input - columns.kernel - x;
    if (planes.kernel > 1 || columns.dilation > 1 || !planes.holds(z) || y < 0 || x < 0 || spare < 0 ||
        !lines.holds(lines.place(pixel.at[1], lines.kernel - 1)))
      return {};
    return {std::min(spare / columns.stride + 1, columns.output - pixel.at[2]),
            ((pixel.sample * planes.input + z) * lines.input + y) * columns.input + x,
            columns.stride,
            lines.kernel,
            lines.dilation * columns.input,
            columns.kernel};
  }

  // Calls visit(first, count) for the window's taps in order: `count` neighbouring input pixels from `first`,
  // or as much padding if that is negative.
  template <class Visit>
  void for_taps(const Pixel& pixel, const Visit& visit) const {
    const auto& [planes, lines, columns] = axes_;
    const int64_t left = columns.place(pixel.at[2], 0), end = left + columns.kernel;
    const bool is_one_run = columns.dilation == 1 && left >= 0 && end <= columns.input;
    for (int64_t deep = 0; deep < planes.kernel; ++deep) {
      const int64_t z = planes.place(pixel.at[0], deep);
      for (int64_t down = 0; down < lines.kernel; ++down) {
        const int64_t y = lines.place(pixel.at[1], down);
        if (!planes.holds(z) || !lines.holds(y)) {
          visit(int64_t{-1}, columns.kernel);
          continue;
        }
        const int64_t line = ((pixel.sample * planes.input + z) * lines.input + y) * columns.input;
        if (is_one_run) visit(line + left, columns.kernel);
        for (int64_t across = 0; !is_one_run && across < columns.kernel; ++across) {
          const int64_t x = left + across * columns.dilation;
          visit(columns.holds(x) ? line + x : -1, int64_t{1});
        }
      }
    }
  }

  // Whether the window slides only down and across.
  bool is_flat() const {
    const Axis& planes = axes_[0];
    return planes.input == 1 && planes.output == 1 && planes.kernel == 1 && planes.before == 0;
  }
  Slide down() const { return axes_[1]; }
  Slide across() const { return axes_[2]; }

  int64_t channels, taps = 1;
  bool keeps_places = true;  // each result reads only the input pixel at its own place

 private:
  struct Axis : Slide {
    int64_t place(int64_t at, int64_t tap) const { return at * stride - before + tap * dilation; }
    bool holds(int64_t place) const { return place >= 0 && place < input; }
  };

  static constexpr Slide kStill = {1, 1, 1, 1, 1, 0};
  std::array<Axis, kAxes> axes_ = {Axis{kStill}, Axis{kStill}, Axis{kStill}};
};

inline void check_window(const Window& window) {
  constexpr int64_t kLargest = 1 << 20;  // so that no product of them overflows
  const size_t axes = window.kernel.size();
  require(axes >= 1 && axes <= Geometry::kAxes, "a window has one to three axes");
  for (const auto* list : {&window.kernel, &window.stride, &window.dilation, &window.before}) {
    require(list->size() == axes, "a window needs each setting for each axis");
    for (const int64_t value : *list) {
      require(value >= (list != &window.before) && value <= kLargest, "a window's setting is out of range");
    }
  }
}

}  // namespace octavo
