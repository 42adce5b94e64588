// Weights with a scale for each run, in 4 or 8 bits: their layout and their product, for every instruction
// set.
//
// A *run* is 32 steps of depth that share a scale, and perhaps a zero point. For one quantized row and one
// column, the result is this FMA chain:
//
//   sum over runs of (the run's scale) * (its exact sum of code * weight)  -  zero point * (the column's sum)
//
// A run's zero point adds one more link: minus it, times the scale, times the sum of the row's values there.
// Rows that come as floats are rounded here, to int8 with a scale for each run, which goes into each link.
//
// A packed panel is its columns' scaled sums, and then each Run, followed by its zero points if there are
// any. Decoding waits for memory, so scales and zero points are float16 if that holds all of a matrix's
// exactly.
#pragma once

template <int Bits, class ScaleType>
struct Run {
  using Scale = ScaleType;
  static constexpr int kBits = Bits;
  // A scale is kept times this power of two, which brings the usual ones into float16's normal range.
  static constexpr float kScaleGain = sizeof(Scale) == 2 ? 1024 : 1;
  // A kernel's exact sums are this multiple of the true ones, since it puts a nibble at the top of a byte.
  static constexpr int kSumGain = Bits == 4 ? 16 : 1;

  // A word holds a quad of one column's weights. With 4 bits it holds two, in its bytes' low and high halves.
  int32_t words[kPanelVectors][kScaleRun * Bits / 32][kLanes];
  Scale scales[kPanelWidth];

  static constexpr int64_t stride(bool has_zero_points) {
    return sizeof(Run) + has_zero_points * sizeof scales;
  }

  static constexpr int64_t panel_bytes(int64_t depth, bool has_zero_points) {
    return kPanelWidth * sizeof(float) + divide_up(depth, kScaleRun) * stride(has_zero_points);
  }

  OCTAVO_INLINE void fetch_ahead(int first_vector, int vectors) const {
    const auto* ahead = reinterpret_cast<const std::byte*>(this) + kStreamingBytes;
    const size_t share = divide_up(sizeof(Run), 64 * (kPanelVectors / vectors)) * 64;
    OCTAVO_UNROLL for (size_t line = 0; line < share; line += 64)
        __builtin_prefetch(ahead + first_vector / vectors * share + line, 0, 2);
  }
};

// The cache line before the panels.
struct RunsHeader {
  bool has_halves, has_zero_points;
  char unused[62];
};

constexpr int64_t kRunsBlockRows = 64;

bool fit_halves(const float* numbers, int64_t count, float gain) {
  bool is_exact = true;
  for_each_vector(numbers ? count : 0, [&](int64_t at, auto lanes) {
    const Floats values = lanes.get(numbers + at) * splat(gain);
    is_exact &= sum_lanes(abs(rounded_to_halves(values) - values)) == 0;
  });
  return is_exact;
}

// The word that holds a column's next weights, of which only `count` may be left. It adds them to `sum`.
template <int Bits>
OCTAVO_INLINE int32_t packed_word(const uint8_t* source, int64_t count, int32_t& sum) {
  uint32_t word = 0;
  if (count * Bits >= 32) {
    word = read<uint32_t>(source);
  } else {
    std::memcpy(&word, source, divide_up(count * Bits, 8));
    word &= (1u << Bits * count) - 1;
  }
  if constexpr (Bits == 8) {
    for (int byte = 0; byte < 4; ++byte) sum += static_cast<int8_t>(word >> 8 * byte);
    return static_cast<int32_t>(word);
  } else {
    const auto spread = [](uint32_t four) {  // one nibble to each byte
      four = (four | four << 8) & 0x00FF00FF;
      return (four | four << 4) & 0x0F0F0F0F;
    };
    const uint32_t low = spread(word & 0xFFFF), high = spread(word >> 16);
    // Flipping a nibble's sign bit adds 8, and the multiplication adds up the four bytes.
    sum += static_cast<int32_t>(((low ^ 0x08080808) + (high ^ 0x08080808)) * 0x01010101 >> 24) - 64;
    return static_cast<int32_t>(low | high << 4);
  }
}

template <class Run>
size_t pack_runs_as(const Matrix& matrix, Buffer& packed) {
  using Scale = typename Run::Scale;
  constexpr int64_t kWordWeights = 32 / Run::kBits;
  const RunsHeader header{sizeof(Scale) == 2, matrix.zero_points != nullptr, {}};
  const int64_t depth = matrix.depth, runs = divide_up(depth, kScaleRun);
  const int64_t panel_bytes = Run::panel_bytes(depth, header.has_zero_points);
  const size_t bytes = sizeof header + divide_up(matrix.columns, kPanelWidth) * panel_bytes;
  std::byte* base = packed.reserve(bytes);
  std::memset(base, 0, bytes);
  std::memcpy(base, &header, sizeof header);
  const auto narrowed = [](float number) {
    Scale lanes[kLanes];
    store_numbers(lanes, splat(number));
    return lanes[0];
  };
  for (int64_t column = 0; column < matrix.columns; ++column) {
    const auto* values =
        static_cast<const uint8_t*>(matrix.values) + column * divide_up(depth * Run::kBits, 8);
    auto* sums = reinterpret_cast<float*>(base + sizeof header + column / kPanelWidth * panel_bytes);
    const int64_t lane = column % kPanelWidth;
    double total = 0;
    for (int64_t index = 0; index < runs; ++index) {
      auto* run = reinterpret_cast<Run*>(reinterpret_cast<std::byte*>(sums + kPanelWidth) +
                                         index * Run::stride(header.has_zero_points));
      int32_t sum = 0;
      for (int64_t word = 0, k = index * kScaleRun; word < kScaleRun / kWordWeights && k < depth;
           ++word, k += kWordWeights) {
        run->words[lane / kLanes][word][lane % kLanes] =
            packed_word<Run::kBits>(values + k * Run::kBits / 8, depth - k, sum);
      }
      const float scale = matrix.scales[column * runs + index];
      run->scales[lane] = narrowed(scale * Run::kScaleGain);
      if (matrix.zero_points)
        reinterpret_cast<Scale*>(run + 1)[lane] = narrowed(matrix.zero_points[column * runs + index]);
      total += static_cast<double>(scale) * sum;
    }
    sums[lane] = static_cast<float>(total);
  }
  return bytes;
}

template <int Bits>
size_t pack_runs(const Matrix& matrix, Buffer& packed) {
  using Short = Run<Bits, uint16_t>;
  const int64_t count = matrix.columns * divide_up(matrix.depth, kScaleRun);
  const bool has_halves =
      fit_halves(matrix.scales, count, Short::kScaleGain) && fit_halves(matrix.zero_points, count, 1);
  return has_halves ? pack_runs_as<Short>(matrix, packed) : pack_runs_as<Run<Bits, float>>(matrix, packed);
}

// A block's rows in scratch, by run and then by row, so that a kernel reads straight through.
struct RunRows {
  uint8_t* codes;  // 32 each. What lies past a row's end meets zero weights
  float* scales;   // of rows that came as floats, whose codes have 128 added
  float* sums;     // of the values, for weights with zero points; in steps of the row's scale, if it has one
  size_t bytes;

  RunRows(std::byte* scratch, int64_t depth) {
    const int64_t count = divide_up(depth, kScaleRun) * kRunsBlockRows;
    Carver carver{scratch};
    codes = carver.take<uint8_t>(count * kScaleRun);
    scales = carver.take<float>(count), sums = carver.take<float>(count), bytes = carver.used;
  }
};

size_t runs_scratch_bytes(int64_t depth) { return RunRows(nullptr, depth).bytes; }

void copy_runs(const Product& product) {
  const RunRows to(product.scratch, product.depth);
  const bool has_zero_points = read<RunsHeader>(product.weights).has_zero_points;
  for (int64_t k = 0, at = 0; k < product.depth; k += kScaleRun) {
    for (int64_t row = 0; row < product.row_count; ++row, ++at) {
      const uint8_t* codes = row_codes(product, row) + k;
      std::memcpy(to.codes + at * kScaleRun, codes, kScaleRun);
      if (!has_zero_points) continue;
      // A row is filled up to whole vectors with its zero point.
      const Ints zero_point = splat(row_scale(product, row).zero_point);
      const Ints second = product.depth - k > kLanes ? load_bytes(codes + kLanes) - zero_point : splat(0);
      to.sums[at] = sum_lanes(to_floats(load_bytes(codes) - zero_point + second));
    }
  }
}

void round_runs(const Product& product) {
  const RunRows to(product.scratch, product.depth);
  for (int64_t k = 0, at = 0; k < product.depth; k += kScaleRun) {
    const int64_t count = least(kScaleRun, product.depth - k);
    for (int64_t row = 0; row < product.row_count; ++row, ++at) {
      Floats halves[2] = {splat(0.0f), splat(0.0f)};
      const auto* values = reinterpret_cast<const float*>(row_codes(product, row)) + k;
      for_each_vector(count,
                      [&](int64_t first, auto lanes) { halves[first / kLanes] = lanes.get(values + first); });
      const bool is_finite = sum_lanes((halves[0] - halves[0]) + (halves[1] - halves[1])) == 0;
      const float scale = most(max_lane(max(abs(halves[0]), abs(halves[1]))) / 127.0f, kSmallestScale);
      Ints total = splat(0);
      for (int half = 0; half < 2; ++half) {
        const Ints steps = is_finite ? round_to_ints(halves[half] * splat(1.0f / scale)) : splat(0);
        store_bytes(to.codes + at * kScaleRun + half * kLanes, steps + splat(128));
        total = total + steps;
      }
      to.scales[at] = is_finite ? scale : kSpoiledRow.scale;
      to.sums[at] = sum_lanes(to_floats(total)) * to.scales[at];
    }
  }
}

template <class Run>
OCTAVO_INLINE void take_off_zero_points(const Run& run, const float* row_sums, int64_t rows, float* sums) {
  const auto* zero_points = reinterpret_cast<const typename Run::Scale*>(&run + 1);
  OCTAVO_UNROLL for (size_t line = 0; line < sizeof run.scales; line += 64)
      __builtin_prefetch(reinterpret_cast<const std::byte*>(zero_points) + kStreamingBytes + line, 0, 2);
  Floats offsets[kPanelVectors];
  OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) offsets[v] = load_numbers(zero_points + v * kLanes) *
                                                                     load_numbers(run.scales + v * kLanes) *
                                                                     splat(-1.0f * Run::kSumGain);
  for (int64_t row = 0; row < rows; ++row, sums += kPanelWidth) {
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v)
        store(sums + v * kLanes, fma(splat(row_sums[row]), offsets[v], load(sums + v * kLanes)));
  }
}

// `Runs::add<kFromFloats>(run, codes, row_scales, rows, sums)` adds one run of a panel to each row's sums.
template <class Runs, class Run, bool kFromFloats>
void multiply_runs_as(const Product& product, int64_t panel) {
  const int64_t rows = product.row_count;
  const bool has_zero_points = read<RunsHeader>(product.weights).has_zero_points;
  const auto* column_sums = reinterpret_cast<const float*>(
      product.weights + sizeof(RunsHeader) + panel * Run::panel_bytes(product.depth, has_zero_points));
  const auto* next = reinterpret_cast<const std::byte*>(column_sums + kPanelWidth);
  const RunRows from(product.scratch, product.depth);

  alignas(64) float sums[kRunsBlockRows * kPanelWidth];
  std::memset(sums, 0, rows * kPanelWidth * sizeof(float));
  for (int64_t k = 0, at = 0; k < product.depth;
       k += kScaleRun, at += rows, next += Run::stride(has_zero_points)) {
    const Run& run = *reinterpret_cast<const Run*>(next);
    Runs::template add<kFromFloats>(run, from.codes + at * kScaleRun, from.scales + at, rows, sums);
    if (has_zero_points) take_off_zero_points(run, from.sums + at, rows, sums);
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = 0; at < kPanelWidth; at += kLanes) {
      float* sum = sums + row * kPanelWidth + at;
      Floats value = load(sum) * splat(1 / (Run::kSumGain * Run::kScaleGain));
      if constexpr (!kFromFloats)
        value = fma(splat(static_cast<float>(-row_scale(product, row).zero_point)), load(column_sums + at),
                    value);
      store(sum, value);
    }
  }
  finish<!kFromFloats>(product, panel, 0, rows, sums);
}

template <class Runs, int Bits, bool kFromFloats>
void multiply_runs(const Product& product, int64_t panel) {
  if (read<RunsHeader>(product.weights).has_halves)
    return multiply_runs_as<Runs, Run<Bits, uint16_t>, kFromFloats>(product, panel);
  multiply_runs_as<Runs, Run<Bits, float>, kFromFloats>(product, panel);
}

template <class Runs, int Bits, bool kFromFloats>
constexpr WeightFormat runs_format(const char* name) {
  const ProductKernel product = {kPanelWidth,
                                 4,
                                 kRunsBlockRows,
                                 runs_scratch_bytes,
                                 kFromFloats ? round_runs : copy_runs,
                                 multiply_runs<Runs, Bits, kFromFloats>};
  return {name, Bits, kScaleRun, INT64_MAX, pack_runs<Bits>, product, {}, kFromFloats};
}
