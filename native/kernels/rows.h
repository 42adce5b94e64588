// Kernels over one row of features: norms, gates, quantization, softmax and table lookup.
#pragma once

constexpr float kSmallestScale = 1.17549435e-38f;  // the least normal float, whose reciprocal is finite

struct Moments {
  float mean, inverse_deviation;
};

// A row's sums are one chain each, which would leave the CPU waiting, so several rows go side by side.
constexpr int kNormedRows = 4;

template <int Rows>
OCTAVO_INLINE void find_moments(const RowWork& work, const float* input, Moments* found) {
  const int64_t width = work.width, stride = work.input_stride;
  const auto mean_of = [&](const auto& add) OCTAVO_INLINE_LAMBDA {
    auto sums = bundle_of<Rows>([](int) { return splat(0.0f); });
    for_each_vector(width, [&](int64_t at, auto lanes) OCTAVO_INLINE_LAMBDA {
      OCTAVO_UNROLL for (int r = 0; r < Rows; ++r) sums.part[r] =
          add(sums.part[r], lanes.get(input + r * stride + at), r, lanes);
    });
    return bundle_of<Rows>(
        [&](int r) OCTAVO_INLINE_LAMBDA { return sum_lanes(sums.part[r]) / static_cast<float>(width); });
  };
  Bundle<float, Rows> means = {};
  if (work.centre)
    means = mean_of([](Floats sum, Floats value, int, auto) OCTAVO_INLINE_LAMBDA { return sum + value; });
  const auto variances = mean_of([&](Floats sum, Floats value, int r, auto lanes) OCTAVO_INLINE_LAMBDA {
    const Floats centred = lanes.keep(value - splat(means.part[r]), 0.0f);
    return fma(centred, centred, sum);
  });
  OCTAVO_UNROLL for (int r = 0; r < Rows; ++r)
      found[r] = {means.part[r], 1.0f / __builtin_sqrtf(variances.part[r] + work.epsilon)};
}

OCTAVO_INLINE void normalize_row(const RowWork& work, Moments moments, const float* input, float* output) {
  const Floats mean = splat(moments.mean), inverse_deviation = splat(moments.inverse_deviation);
  const float *gain = work.gain, *shift = work.shift;
  for_each_vector(work.width, [&](int64_t at, auto lanes) {
    const Floats standard = (lanes.get(input + at) - mean) * inverse_deviation;
    lanes.put(output + at, fma(standard, lanes.get(gain + at), lanes.get(shift + at)));
  });
}

// Integers cannot hold NaN, so the scale carries it to every output of the row.
constexpr RowScale kSpoiledRow{__builtin_nanf(""), 0};

template <class Lanes>
OCTAVO_INLINE Floats smooth(const Quantizing& quantizing, Floats value, int64_t at, Lanes lanes) {
  if (!quantizing.offset) return value;
  return (value - lanes.get(quantizing.offset + at)) * lanes.get(quantizing.multiplier + at);
}

struct FixedScale {
  Floats inverse;
  Ints zero_point;

  OCTAVO_INLINE explicit FixedScale(RowScale row)
      : inverse(splat(1.0f / row.scale)), zero_point(splat(row.zero_point)) {}

  // Still to be clipped to a byte, which storing does.
  OCTAVO_INLINE Ints codes(Floats value) const {
    return round_to_ints(min(max(value * inverse, splat(-256.0f)), splat(256.0f))) + zero_point;
  }
};

OCTAVO_INLINE void quantize_row_at_fixed_scale(const RowWork& work, const float* input, uint8_t* codes) {
  const Quantizing quantizing = work.quantizing;
  const FixedScale fixed(*quantizing.fixed);
  Ints largest = splat(0);  // as bits, by which NaN is above infinity
  for_each_vector(work.width, [&](int64_t at, auto lanes) {
    const Floats value = smooth(quantizing, lanes.get(input + at), at, lanes);
    largest = max(largest, as_ints(abs(value)));
    store_bytes(codes + at, fixed.codes(value));
  });
  const float total = sum_lanes(as_floats(largest));
  std::memcpy(codes + row_scale_offset(work.width), total == total ? quantizing.fixed : &kSpoiledRow,
              sizeof(RowScale));
}

// Bytes over the row's range, widened to hold zero or to be symmetric. `smoothed` may be `input`.
OCTAVO_INLINE void quantize_row(const RowWork& work, const float* input, const float* next_row,
                                float* smoothed, uint8_t* codes) {
  const int64_t width = work.width;
  Floats lowest = splat(0.0f), highest = splat(0.0f), poison = splat(0.0f);
  const auto observe = [&](Floats value) {
    lowest = min(value, lowest);
    highest = max(value, highest);
    poison = as_floats(as_ints(poison) | as_ints(value - value));  // NaN unless every value is finite
  };
  if (const Quantizing quantizing = work.quantizing; quantizing.hadamard) {
    for_each_hadamard_vector(
        width,
        [&](int64_t at) OCTAVO_INLINE_LAMBDA {
          return (load(input + at) - load(quantizing.offset + at)) * load(quantizing.multiplier + at);
        },
        [&](int64_t at, Floats value) OCTAVO_INLINE_LAMBDA { store(smoothed + at, value), observe(value); });
    input = smoothed;
  } else if (quantizing.offset) {
    for_each_vector(width, [&](int64_t at, auto lanes) {
      const Floats value = smooth(quantizing, lanes.get(input + at), at, lanes);
      lanes.put(smoothed + at, value);
      observe(value);
    });
    input = smoothed;
  } else {
    for_each_vector(width, [&](int64_t at, auto lanes) { observe(lanes.get(input + at)); });
  }

  const bool symmetric = work.quantizing.symmetric;
  const float below = max_lane(splat(0.0f) - lowest), above = max_lane(highest), range = above + below;
  RowScale row{most(symmetric ? most(above, below) / 127.0f : range / 255.0f, kSmallestScale), 0};
  if (range + sum_lanes(poison) < kInfinity) {
    const Floats inverse = splat(1.0f / row.scale);
    const Ints zero_point = symmetric ? splat(128) : round_to_ints(splat(below) * inverse);
    row.zero_point = static_cast<int32_t>(first_lane(to_floats(zero_point)));
    const auto codes_at = [&](int64_t at, auto lanes) OCTAVO_INLINE_LAMBDA {
      __builtin_prefetch(next_row + at, 0, 2);  // this pass has its own row in cache, and leaves memory idle
      return round_to_ints(lanes.get(input + at) * inverse) + zero_point;
    };
    const int64_t whole = width - width % kPanelWidth;
    for (int64_t at = 0; at < whole; at += kPanelWidth) {
      store_bytes(codes + at, bundle_of<kPanelVectors>([&](int v) OCTAVO_INLINE_LAMBDA {
                                return codes_at(at + v * kLanes, AllLanes{});
                              }).part);
    }
    for_each_vector(width - whole, [&](int64_t at, auto lanes) {
      store_bytes(codes + whole + at, codes_at(whole + at, lanes));
    });
  } else {
    row = kSpoiledRow;  // also by infinity, which leaves no finite scale
    std::memset(codes, 0, row_scale_offset(width));
  }
  std::memcpy(codes + row_scale_offset(width), &row, sizeof row);
}

// Bundles hide the activation's latency, as they do in a product's epilogue.
OCTAVO_NOINLINE void gate_row(const RowWork& work, const float* gate, const float* input, float* output) {
  constexpr int kVectors = kEpilogueRows * kPanelVectors;
  const int64_t width = work.width, bundled = width - width % (kVectors * kLanes);
  with_activation(work.activation, [&](auto function) OCTAVO_INLINE_LAMBDA {
    for (int64_t at = 0; at < bundled; at += kVectors * kLanes) {
      const auto activated = function(
          bundle_of<kVectors>([&](int v) OCTAVO_INLINE_LAMBDA { return load(gate + at + v * kLanes); }));
      OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v)
          store(output + at + v * kLanes, activated.part[v] * load(input + at + v * kLanes));
    }
  });
  activate(work.activation, gate + bundled, output + bundled, width - bundled);
  for (int64_t at = bundled; at < width; ++at) output[at] *= input[at];
}

void rows(const RowWork& work, int64_t begin, int64_t end, float* scratch_row) {
  Moments moments[kNormedRows];
  for (int64_t row = begin; row < end; ++row) {
    const float* values = work.input + row * work.input_stride;
    float* output = work.output ? work.output + row * work.output_stride : scratch_row;
    if (work.gate) {
      gate_row(work, work.gate + row * work.input_stride, values, output);
      values = output;
    } else if (work.normalize) {
      const int64_t place = (row - begin) % kNormedRows;
      if (row - place + kNormedRows > end) {
        find_moments<1>(work, values, moments + place);
      } else if (place == 0) {
        find_moments<kNormedRows>(work, values, moments);
      }
      normalize_row(work, moments[place], values, output);
      values = output;
    }
    if (!work.quantizing.codes) continue;
    uint8_t* codes = work.quantizing.codes + row * quantized_row_bytes(work.width);
    if (work.quantizing.fixed) {
      quantize_row_at_fixed_scale(work, values, codes);
    } else {
      quantize_row(work, values, work.input + least(row + 1, end - 1) * work.input_stride, scratch_row,
                   codes);
    }
  }
}

bool quantize(const float* input, RowScale scale, uint8_t* codes, int64_t count) {
  const FixedScale fixed(scale);
  Ints largest = splat(0);
  for_each_vector(count, [&](int64_t at, auto lanes) {
    const Floats value = lanes.get(input + at);
    largest = max(largest, as_ints(abs(value)));
    lanes.put(codes + at, fixed.codes(value));
  });
  const float total = sum_lanes(as_floats(largest));
  return total == total;
}

Extremes extremes(const float* input, int64_t count) {
  Ints below = splat(0), above = splat(0);  // as signed integers, values of the other sign are negative
  for_each_vector(count, [&](int64_t at, auto lanes) {
    const Ints bits = as_ints(lanes.get(input + at));
    below = max(below, bits + splat(INT32_MIN)), above = max(above, bits);
  });
  int32_t lanes[2][kLanes], found[2] = {};
  store(lanes[0], below), store(lanes[1], above);
  for (int i = 0; i < 2 * kLanes; ++i)
    found[i / kLanes] = most(found[i / kLanes], lanes[i / kLanes][i % kLanes]);
  return {static_cast<uint32_t>(found[0]), static_cast<uint32_t>(found[1])};
}

void softmax(const float* input, float* output, int64_t width) {
  Floats highest = splat(-kInfinity);
  for_each_vector(width, [&](int64_t at, auto lanes) {
    highest = max(lanes.keep(lanes.get(input + at), -kInfinity), highest);
  });
  highest = splat(max_lane(highest));
  Floats sum = splat(0.0f);
  for_each_vector(width, [&](int64_t at, auto lanes) {
    const Floats weight = lanes.keep(decay(lanes.get(input + at) - highest), 0.0f);
    lanes.put(output + at, weight);
    sum = sum + weight;
  });
  sum = splat(sum_lanes(sum));
  for_each_vector(width,
                  [&](int64_t at, auto lanes) { lanes.put(output + at, lanes.get(output + at) / sum); });
}

void dequantize(const int8_t* codes, float scale, float* output, int64_t count) {
  for (int64_t at = 0; at < count; ++at) output[at] = static_cast<float>(codes[at]) * scale;
}

// To nearest, ties to even.
void round_floats(const FloatGrid& grid, const float* input, float* output, int64_t count) {
  const int32_t dropped = 1 << (23 - grid.mantissa_bits);
  // Adding this leaves a subnormal's last place as the sum's.
  const Floats carrier = splat(grid.least_normal * static_cast<float>(dropped));
  const Floats highest = splat(grid.highest), beyond = splat(grid.saturates ? grid.highest : kInfinity);
  for_each_vector(count, [&](int64_t at, auto lanes) {
    const Floats value = lanes.get(input + at), magnitude = abs(value);
    const Ints bits = as_ints(magnitude);
    const Ints is_even = max(splat(1) - (bits & splat(dropped)), splat(0));
    const Floats normal = as_floats((bits + splat(dropped / 2) - is_even) & splat(-dropped));
    const Floats rounded =
        select(magnitude < splat(grid.least_normal), magnitude + carrier - carrier, normal);
    const Floats limited = select(highest < rounded, beyond, rounded);
    lanes.put(output + at,
              with_sign_of(select(splat(-1.0f) < magnitude, limited, magnitude), value));  // keeps NaN
  });
}
