// Functions of elements at the same place, with broadcasting. Each is one exactly rounded IEEE operation or a
// kernel, so none needs a version for each instruction set.
#include <cmath>

#include "steps/scalar_math.h"
#include "steps/steps.h"
#include "steps/walk.h"

namespace octavo {
namespace {

using Inputs = std::vector<TensorId>;
using Flag = uint8_t;

int64_t broadcast_stride(const Tensor& input, const Tensor& output, int output_axis) {
  const int axis = output_axis - (output.rank - input.rank);
  if (axis < 0 || input.shape[axis] == 1) return 0;
  require(input.shape[axis] == output.shape[output_axis], "the operands' shapes do not broadcast");
  return input.count(axis + 1, input.rank);
}

// An operand that either advances along a run or stands still, known to the compiler so that it vectorizes.
template <class T, bool Advances>
struct Run {
  const T* data;
  T operator[](int64_t i) const { return data[Advances ? i : 0]; }
};

template <class Work>
void with_runs(const Work& work) {
  work();
}

template <class Work, class T, class... Rest>
void with_runs(const Work& work, std::pair<const T*, int64_t> first, Rest... rest) {
  if (first.second) {
    with_runs([&](auto... runs) { work(Run<T, true>{first.first}, runs...); }, rest...);
  } else {
    with_runs([&](auto... runs) { work(Run<T, false>{first.first}, runs...); }, rest...);
  }
}

template <class... In, class Function, size_t... I>
void apply(Call& call, const Inputs& ids, TensorId output_id, Function function, std::index_sequence<I...>) {
  const Tensor output = call.tensor(output_id), inputs[] = {call.tensor(ids[I])...};
  require(((inputs[I].rank <= output.rank) && ...), "an operand has more axes than the result");
  Walk<sizeof...(In) + 1> walk;
  for (int axis = 0; axis < output.rank; ++axis) {
    walk.add_axis(output.shape[axis],
                  {broadcast_stride(inputs[I], output, axis)..., output.count(axis + 1, output.rank)});
  }
  auto* results = output.as<decltype(function(In{}...))>();
  const std::tuple<const In*...> data{inputs[I].template as<In>()...};
  walk.for_runs(call.team(), [&](const auto& at, int64_t count) {
    auto* to = results + at.back();
    with_runs(
        [=](auto... runs) {
          for (int64_t i = 0; i < count; ++i) to[i] = function(runs[i]...);
        },
        std::pair(std::get<I>(data) + at[I], walk.inner_strides()[I])...);
  });
}

template <class... In, class Function>
Step map(const Inputs& inputs, TensorId output, Function function) {
  require(inputs.size() == sizeof...(In), "a function has the wrong number of operands");
  return {
      [=](Call& call) { apply<In...>(call, inputs, output, function, std::index_sequence_for<In...>{}); }};
}

// Calls (kernels.*kernel)(option, from, to, count) on parts of a tensor.
template <class Kernel, class Option>
Step kernel_step(Kernel Kernels::* kernel, Option option, TensorId input_id, TensorId output_id) {
  return {[=](Call& call) {
    const Tensor input = call.tensor(input_id), output = call.tensor(output_id);
    require(input.size == output.size, "the result does not fit the operand");
    const float* from = input.as<float>();
    float* to = output.as<float>();
    call.team().for_ranges(input.size, 1, [&](int64_t begin, int64_t end, int) {
      (call.kernels().*kernel)(option, from + begin, to + begin, end - begin);
    });
  }};
}

// Integers are computed unsigned, so that overflow wraps as in NumPy.
template <class T, class Wrapping>
std::optional<Step> arithmetic(const std::string& name, const Inputs& in, TensorId out) {
  using W = Wrapping;
  if (name == "add") return map<T, T>(in, out, [](T a, T b) { return T(W(a) + W(b)); });
  if (name == "sub") return map<T, T>(in, out, [](T a, T b) { return T(W(a) - W(b)); });
  if (name == "mul") return map<T, T>(in, out, [](T a, T b) { return T(W(a) * W(b)); });
  if (name == "neg") return map<T>(in, out, [](T a) { return T(-W(a)); });
  if (name == "abs") return map<T>(in, out, [](T a) { return a <= 0 ? T(W(0) - W(a)) : a; });
  if (name == "minimum") return map<T, T>(in, out, [](T a, T b) { return a < b || a != a ? a : b; });
  if (name == "maximum") return map<T, T>(in, out, [](T a, T b) { return a > b || a != a ? a : b; });
  if (name == "less") return map<T, T>(in, out, [](T a, T b) { return Flag(a < b); });
  if (name == "less_equal") return map<T, T>(in, out, [](T a, T b) { return Flag(a <= b); });
  if (name == "equal") return map<T, T>(in, out, [](T a, T b) { return Flag(a == b); });
  return std::nullopt;
}

std::optional<Step> float_function(const std::string& name, const Inputs& in, TensorId out) {
  for (size_t at = 1; at < std::size(kActivationNames); ++at) {
    if (name == kActivationNames[at]) return kernel_step(&Kernels::activate, Activation(at), in.at(0), out);
  }
  if (name == "div") return map<float, float>(in, out, [](float a, float b) { return a / b; });
  if (name == "sqrt") return map<float>(in, out, [](float a) { return std::sqrt(a); });
  if (name == "floor") return map<float>(in, out, [](float a) { return std::floor(a); });
  if (name == "round") return map<float>(in, out, [](float a) { return nearest_integer(a); });
  if (name == "round_float16") return round_step({10, 0x1p-14f, 65504, false}, in.at(0), out);
  if (name == "round_bfloat16") return round_step({7, 0x1p-126f, 0x1.FEp127f, false}, in.at(0), out);
  if (name == "log") return map<float>(in, out, [](float a) { return logarithm(a); });
  if (name == "sin") return map<float>(in, out, [](float a) { return sine(a); });
  if (name == "cos") return map<float>(in, out, [](float a) { return cosine(a); });
  if (name == "pow") return map<float, float>(in, out, [](float a, float b) { return power(a, b); });
  return arithmetic<float, float>(name, in, out);
}

std::optional<Step> integer_function(const std::string& name, const Inputs& in, TensorId out) {
  if (name == "floor_div") {
    // Tasks must not throw, so these two cases follow NumPy.
    return map<int64_t, int64_t>(in, out, [](int64_t a, int64_t b) {
      return b == 0 ? 0 : b == -1 ? static_cast<int64_t>(-static_cast<uint64_t>(a)) : floor_divide(a, b);
    });
  }
  return arithmetic<int64_t, uint64_t>(name, in, out);
}

std::optional<Step> boolean_function(const std::string& name, const Inputs& in, TensorId out) {
  if (name == "and") return map<Flag, Flag>(in, out, [](Flag a, Flag b) { return Flag(a && b); });
  if (name == "or") return map<Flag, Flag>(in, out, [](Flag a, Flag b) { return Flag(a || b); });
  if (name == "not") return map<Flag>(in, out, [](Flag a) { return Flag(!a); });
  if (name == "equal") return map<Flag, Flag>(in, out, [](Flag a, Flag b) { return Flag(!a == !b); });
  return std::nullopt;
}

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, Flag> || std::is_same_v<From, Flag>) {
    return value != 0;
  } else if constexpr (std::is_same_v<To, int64_t> && std::is_same_v<From, float>) {
    return std::fabs(value) < 0x1p63f ? static_cast<int64_t>(value)
                                      : INT64_MIN;  // what x86 gives, everywhere
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace

std::optional<Step> elementwise_step(const std::string& function, DType dtype, Inputs inputs,
                                     TensorId output) {
  if (function == "where") {
    return with_type(dtype, [&](auto element) {
      using T = decltype(element);
      return map<Flag, T, T>(inputs, output, [](Flag condition, T a, T b) { return condition ? a : b; });
    });
  }
  return (dtype == DType::float32 ? float_function
          : dtype == DType::int64 ? integer_function
                                  : boolean_function)(function, inputs, output);
}

Step round_to_codes_step(RowScale codes, TensorId input, TensorId output) {
  const float inverse = 1.0f / codes.scale, lowest = static_cast<float>(-codes.zero_point),
              highest = lowest + 255;
  return map<float>({input}, output, [=](float a) {
    constexpr float kRounder = 12582912.0f;  // adding it leaves the nearest integer
    const float steps = a * inverse, above = steps < lowest ? lowest : steps;
    return ((above > highest ? highest : above) + kRounder - kRounder) * codes.scale;
  });
}

Step round_step(FloatGrid grid, TensorId input, TensorId output) {
  require(grid.mantissa_bits >= 1 && grid.mantissa_bits <= 22, "a float format has no kernel");
  return kernel_step(&Kernels::round_floats, grid, input, output);
}

Step convert_step(TensorId input, TensorId output) {
  return {[inputs = Inputs{input}, output](Call& call) {
    with_type(call.tensor(inputs[0]).dtype, [&](auto from) {
      with_type(call.tensor(output).dtype, [&](auto to) {
        using From = decltype(from);
        apply<From>(
            call, inputs, output, [](From value) { return convert<decltype(to)>(value); },
            std::index_sequence<0>{});
      });
    });
  }};
}

}  // namespace octavo
