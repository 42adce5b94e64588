// Reductions run along their axis in order, one accumulator to a result. Trailing zeros from padding, and the
// way that results are shared among threads, then change no bit. Floats add up in double.
#include <limits>
#include <numeric>

#include "steps/steps.h"
#include "steps/walk.h"

namespace octavo {
namespace {

constexpr int64_t kStrip = 128;  // results that one task carries along the axis together

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, float>, double, T>;

template <class A>
A add(A a, A b) {
  if constexpr (std::is_integral_v<A>)
    return static_cast<A>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
  return a + b;
}

// With `Running`, every partial result is written, and otherwise only the last.
template <class T, bool Running, class Combine>
void scan(Call& call, const Tensor& input, int axis, const Tensor& output, Accumulator<T> start,
          Combine combine) {
  const int64_t outer = input.count(0, axis), length = input.count(axis, axis + 1);
  const int64_t inner = input.count(axis + 1, input.rank), strips = divide_up(inner, kStrip);
  require(output.size == (Running ? input.size : outer * inner), "the result does not fit the operand");
  const T* from = input.as<T>();
  T* to = output.as<T>();
  call.team().for_ranges(outer * strips, length * std::min(inner, kStrip),
                         [&](int64_t begin, int64_t end, int) {
                           for (int64_t task = begin; task < end; ++task) {
                             const int64_t row = task / strips, first = task % strips * kStrip,
                                           count = std::min(kStrip, inner - first);
                             Accumulator<T> totals[kStrip];
                             std::fill_n(totals, count, start);
                             for (int64_t step = 0; step < length; ++step) {
                               const int64_t at = (row * length + step) * inner + first;
                               for (int64_t i = 0; i < count; ++i)
                                 totals[i] = combine(totals[i], from[at + i]);
                               if (Running) std::copy_n(totals, count, to + at);
                             }
                             if (!Running) std::copy_n(totals, count, to + row * inner + first);
                           }
                         });
}

}  // namespace

Step reduce_step(Reduction reduction, TensorId input_id, int axis, TensorId output_id) {
  return {[=](Call& call) {
    const Tensor input = call.tensor(input_id), output = call.tensor(output_id);
    with_type(input.dtype, [&](auto element) {
      using T = decltype(element);
      using A = Accumulator<T>;
      using Limits = std::numeric_limits<A>;
      if (reduction == Reduction::sum) {
        return scan<T, false>(call, input, axis, output, 0, [](A a, A b) { return add(a, b); });
      }
      require(input.count(axis, axis + 1) > 0, "an empty axis has no largest or smallest value");
      if (reduction == Reduction::max) {
        const A lowest = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
        return scan<T, false>(call, input, axis, output, lowest,
                              [](A a, A b) { return a > b || a != a ? a : b; });
      }
      const A highest = Limits::has_infinity ? Limits::infinity() : Limits::max();
      return scan<T, false>(call, input, axis, output, highest,
                            [](A a, A b) { return a < b || a != a ? a : b; });
    });
  }};
}

Step cumsum_step(TensorId input_id, int axis, TensorId output_id) {
  return {[=](Call& call) {
    const Tensor input = call.tensor(input_id);
    with_type(input.dtype, [&](auto element) {
      using A = Accumulator<decltype(element)>;
      scan<decltype(element), true>(call, input, axis, call.tensor(output_id), 0,
                                    [](A a, A b) { return add(a, b); });
    });
  }};
}

Step argsort_step(TensorId input_id, bool descending, TensorId output_id) {
  return {[=](Call& call) {
    const Tensor input = call.tensor(input_id), output = call.tensor(output_id);
    require(output.size == input.size, "the result does not fit the operand");
    const int64_t width = input.width();
    int64_t* orders = output.as<int64_t>();
    with_type(input.dtype, [&](auto element) {
      using T = decltype(element);
      const T* all = input.as<T>();
      const auto sort_rows = [&](int64_t begin, int64_t end, int) {
        for (int64_t row = begin; row < end; ++row) {
          const T* values = all + row * width;
          int64_t* order = orders + row * width;
          std::iota(order, order + width, 0);
          const auto is_below = [](T a, T b) { return a < b || (a == a && b != b); };
          // Ties go by place, since std::stable_sort would allocate, and tasks must not throw.
          std::sort(order, order + width, [&](int64_t a, int64_t b) {
            const T first = values[descending ? b : a], second = values[descending ? a : b];
            return is_below(first, second) || (a < b && !is_below(second, first));
          });
        }
      };
      call.team().for_ranges(input.rows(), width, sort_rows);
    });
  }};
}

}  // namespace octavo
