#include <cstring>

#include "steps/steps.h"
#include "steps/walk.h"

namespace octavo {
namespace {

void require_inside(const Call& call, const std::vector<SizeId>& shape, const Strided& view) {
  __int128_t last = call.size(view.offset);
  bool forward = last >= 0;
  for (size_t axis = 0; axis < shape.size() && forward && last < INT64_MAX; ++axis) {
    forward = call.size(view.strides[axis]) >= 0;
    last += static_cast<__int128_t>(call.size(shape[axis]) - 1) * call.size(view.strides[axis]);
  }
  require(forward && last < call.tensor(view.tensor).size, "a view reaches outside its tensor");
}

template <class T, class Combine>
void scatter(Call& call, const Tensor& input, const Tensor& index, const Tensor& updates, int axis,
             const Tensor& output, Combine combine) {
  constexpr int64_t kStrip = 128;  // columns that one task carries along the axis together
  const int64_t outer = input.count(0, axis), length = input.count(axis, axis + 1);
  const int64_t inner = input.count(axis + 1, input.rank), strips = divide_up(inner, kStrip);
  const int64_t picks = updates.count(axis, axis + 1);
  require(output.size == input.size && index.size == updates.size && updates.size == outer * picks * inner,
          "the updates do not fit the operand");
  const int64_t* places = index.as<int64_t>();
  for (int64_t i = 0; i < index.size; ++i) {
    if (places[i] < 0 || places[i] >= length) {
      throw RunError("index " + std::to_string(places[i]) + " is outside an axis of " +
                     std::to_string(length));
    }
  }
  const T *from = input.as<T>(), *values = updates.as<T>();
  T* to = output.as<T>();
  const auto scatter_strips = [&](int64_t begin, int64_t end, int) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task / strips, first = task % strips * kStrip;
      const int64_t count = std::min(kStrip, inner - first), start = row * length * inner + first;
      for (int64_t at = start; at < start + length * inner; at += inner)
        std::copy_n(from + at, count, to + at);
      for (int64_t pick = 0; pick < picks; ++pick) {
        const int64_t at = (row * picks + pick) * inner + first;
        for (int64_t i = 0; i < count; ++i) {
          T& target = to[start + places[at + i] * inner + i];
          target = combine(target, values[at + i]);
        }
      }
    }
  };
  call.team().for_ranges(outer * strips, (length + picks) * std::min(inner, kStrip), scatter_strips);
}

}  // namespace

Step copy_step(std::vector<SizeId> shape, Strided from, Strided to) {
  require(
      shape.size() <= kMaxRank && from.strides.size() == shape.size() && to.strides.size() == shape.size(),
      "a copy needs one stride for each of at most 8 axes");
  return {[=](Call& call) {
    if (std::any_of(shape.begin(), shape.end(), [&](SizeId id) { return call.size(id) <= 0; })) return;
    require_inside(call, shape, from);
    require_inside(call, shape, to);
    Walk<2> walk;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      walk.add_axis(call.size(shape[axis]), {call.size(from.strides[axis]), call.size(to.strides[axis])});
    }
    const Tensor input = call.tensor(from.tensor), output = call.tensor(to.tensor);
    with_type(input.dtype, [&](auto element) {
      using T = decltype(element);
      const T* source = input.as<T>() + call.size(from.offset);
      T* target = output.as<T>() + call.size(to.offset);
      const int64_t source_step = walk.inner_strides()[0], target_step = walk.inner_strides()[1];
      walk.for_runs(call.team(), [=](const auto& at, int64_t count) {
        if (source_step == 1 && target_step == 1) {
          std::memcpy(target + at[1], source + at[0], count * sizeof(T));
        } else {
          for (int64_t i = 0; i < count; ++i)
            target[at[1] + i * target_step] = source[at[0] + i * source_step];
        }
      });
    });
  }};
}

Step gather_step(TensorId input_id, std::vector<TensorId> index_ids, int axis, TensorId output_id) {
  return {[=](Call& call) {
    const Tensor input = call.tensor(input_id), output = call.tensor(output_id);
    const int end_axis = axis + static_cast<int>(index_ids.size());
    const int64_t outer = input.count(0, axis), choices = input.count(axis, end_axis);
    const int64_t inner = input.count(end_axis, input.rank), picks = call.tensor(index_ids.at(0)).size;
    require(output.size == outer * picks * inner, "the result does not fit the indices");

    std::vector<int64_t>& chosen = call.offsets;
    chosen.assign(picks, 0);
    for (int at = axis; at < end_axis; ++at) {
      const Tensor tensor = call.tensor(index_ids[at - axis]);
      require(tensor.size == picks, "the indices differ in shape");
      const int64_t *indices = tensor.as<int64_t>(), length = input.shape[at];
      for (int64_t i = 0; i < picks; ++i) {
        if (indices[i] < -length || indices[i] >= length) {
          throw RunError("index " + std::to_string(indices[i]) + " is outside an axis of " +
                         std::to_string(length));
        }
        chosen[i] = chosen[i] * length + indices[i] + (indices[i] < 0 ? length : 0);
      }
    }
    with_type(input.dtype, [&](auto element) {
      using T = decltype(element);
      const T* source = input.as<T>();
      T* target = output.as<T>();
      call.team().for_ranges(outer * picks, inner, [&](int64_t begin, int64_t end, int) {
        for (int64_t i = begin; i < end; ++i) {
          std::copy_n(source + (i / picks * choices + chosen[i % picks]) * inner, inner, target + i * inner);
        }
      });
    });
  }};
}

Step scatter_step(TensorId input_id, TensorId index, TensorId updates, int axis, const std::string& reduction,
                  TensorId output) {
  return {[=](Call& call) {
    const Tensor input = call.tensor(input_id);
    with_type(input.dtype, [&](auto element) {
      using T = decltype(element);
      using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
      const auto run = [&](auto combine) {
        scatter<T>(call, input, call.tensor(index), call.tensor(updates), axis, call.tensor(output), combine);
      };
      if (reduction == "sum") return run([](T a, T b) { return T(Wrapping(a) + Wrapping(b)); });
      if (reduction == "prod") return run([](T a, T b) { return T(Wrapping(a) * Wrapping(b)); });
      if (reduction == "max") return run([](T a, T b) { return a > b || a != a ? a : b; });
      if (reduction == "min") return run([](T a, T b) { return a < b || a != a ? a : b; });
      require(reduction == "replace", "a scatter has an unknown reduction");
      run([](T, T b) { return b; });
    });
  }};
}

Step range_step(SizeId start, int64_t step, TensorId output_id) {
  return {[=](Call& call) {
    const Tensor output = call.tensor(output_id);
    int64_t* values = output.as<int64_t>();
    uint64_t next = call.size(start);
    for (int64_t i = 0; i < output.size; ++i, next += step) values[i] = static_cast<int64_t>(next);
  }};
}

Step require_step(SizeId size, std::string otherwise) {
  return {[=](Call& call) { require(call.size(size) >= 0, otherwise.c_str()); }};
}

Step bounds_step(TensorId input_id, int64_t lowest, int64_t end) {
  return {[=](Call& call) {
    const Tensor input = call.tensor(input_id);
    const int64_t* values = input.as<int64_t>();
    require(std::all_of(values, values + input.size,
                        [=](int64_t value) { return value >= lowest && value < end; }),
            "a value is out of range");
  }};
}

}  // namespace octavo
