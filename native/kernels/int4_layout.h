// How 4-bit weights and their rows are laid out, for every instruction set.
//
// A *run* is 32 steps of depth that share a scale. For one row and column, the result is this FMA chain:
//
//   sum over runs of (the run's scale) * (its exact sum of code * weight)  -  zero point * (the column's sum)
//
// A packed panel is its columns' scaled sums, and then an Int4Run for each run. Decoding waits for memory, so
// the scales are float16 if that holds all of a matrix's exactly. A cache line before the panels says whether
// they are.
#pragma once

template <class Scale>
struct Int4Run {
  // A scale is kept times this power of two, which brings the usual ones into float16's normal range.
  static constexpr float kGain = sizeof(Scale) == 2 ? 1024 : 1;

  // A word holds two quads of one column's weights, in its bytes' low halves and then their high halves.
  int32_t words[kPanelVectors][kInt4Run / 8][kLanes];
  Scale scales[kPanelWidth];

  static constexpr int64_t panel_bytes(int64_t depth) {
    return kPanelWidth * sizeof(float) + divide_up(depth, kInt4Run) * sizeof(Int4Run);
  }

  OCTAVO_INLINE void fetch_ahead(int first_vector, int vectors) const {
    const auto* ahead = reinterpret_cast<const std::byte*>(this) + kStreamingBytes;
    const size_t share = divide_up(sizeof(Int4Run), 64 * (kPanelVectors / vectors)) * 64;
    OCTAVO_UNROLL for (size_t line = 0; line < share; line += 64)
        __builtin_prefetch(ahead + first_vector / vectors * share + line, 0, 2);
  }
};

constexpr int64_t kInt4BlockRows = 64, kInt4HeaderBytes = 64;

bool has_half_scales(const Matrix& matrix) {
  bool is_exact = true;
  for_each_vector(matrix.columns * divide_up(matrix.depth, kInt4Run), [&](int64_t at, auto lanes) {
    const Floats scales = lanes.get(matrix.scales + at) * splat(Int4Run<uint16_t>::kGain);
    is_exact &= sum_lanes(abs(rounded_to_halves(scales) - scales)) == 0;
  });
  return is_exact;
}

template <class Scale>
size_t pack_int4_as(const Matrix& matrix, Buffer& packed) {
  using Run = Int4Run<Scale>;
  const auto* nibbles = static_cast<const uint8_t*>(matrix.values);
  const int64_t depth = matrix.depth, runs = divide_up(depth, kInt4Run), row_bytes = divide_up(depth, 2);
  const size_t bytes = kInt4HeaderBytes + divide_up(matrix.columns, kPanelWidth) * Run::panel_bytes(depth);
  std::byte* base = packed.reserve(bytes);
  std::memset(base, 0, bytes);
  *base = std::byte{sizeof(Scale)};
  for (int64_t column = 0; column < matrix.columns; ++column) {
    auto* sums =
        reinterpret_cast<float*>(base + kInt4HeaderBytes + column / kPanelWidth * Run::panel_bytes(depth));
    auto* run = reinterpret_cast<Run*>(sums + kPanelWidth);
    double total = 0;
    for (int64_t index = 0; index < runs; ++index, ++run) {
      int32_t sum = 0;
      for (int64_t word = 0, k = index * kInt4Run; word < kInt4Run / 8 && k < depth; ++word, k += 8) {
        uint32_t eight = 0;
        const uint8_t* source = nibbles + column * row_bytes + k / 2;
        if (depth - k >= 8) {
          eight = read<uint32_t>(source);
        } else {
          std::memcpy(&eight, source, divide_up(depth - k, 2));
          eight &= (1u << 4 * (depth - k)) - 1;
        }
        const auto spread = [](uint32_t four) {  // one nibble to each byte
          four = (four | four << 8) & 0x00FF00FF;
          return (four | four << 4) & 0x0F0F0F0F;
        };
        const uint32_t low = spread(eight & 0xFFFF), high = spread(eight >> 16);
        run->words[column % kPanelWidth / kLanes][word][column % kLanes] =
            static_cast<int32_t>(low | high << 4);
        // Flipping a nibble's sign bit adds 8, and the multiplication adds up the four bytes.
        sum += static_cast<int32_t>(((low ^ 0x08080808) + (high ^ 0x08080808)) * 0x01010101 >> 24) - 64;
      }
      Scale scale[kLanes];
      store_numbers(scale, splat(matrix.scales[column * runs + index] * Run::kGain));
      run->scales[column % kPanelWidth] = scale[0];
      total += static_cast<double>(matrix.scales[column * runs + index]) * sum;
    }
    sums[column % kPanelWidth] = static_cast<float>(total);
  }
  return bytes;
}

size_t pack_int4(const Matrix& matrix, Buffer& packed) {
  return has_half_scales(matrix) ? pack_int4_as<uint16_t>(matrix, packed)
                                 : pack_int4_as<float>(matrix, packed);
}

size_t int4_scratch_bytes(int64_t depth) { return round_up(depth, kInt4Run) * kInt4BlockRows; }

// To [run][row][32], so that a kernel reads straight through. What lies past a row's end meets zero weights.
void prepare_int4(const Product& product) {
  std::byte* to = product.scratch;
  for (int64_t k = 0; k < product.depth; k += kInt4Run) {
    for (int64_t row = 0; row < product.row_count; ++row, to += kInt4Run)
      std::memcpy(to, row_codes(product, row) + k, kInt4Run);
  }
}

// `Runs::add(run, codes, rows, sums)` adds one run of a panel to each row's sums, times Runs::kGain, which is
// a power of two.
template <class Runs, class Run>
void multiply_int4_as(const Product& product, int64_t panel) {
  const int64_t rows = product.row_count;
  const auto* column_sums = reinterpret_cast<const float*>(product.weights + kInt4HeaderBytes +
                                                           panel * Run::panel_bytes(product.depth));
  const auto* run = reinterpret_cast<const Run*>(column_sums + kPanelWidth);
  const auto* codes = reinterpret_cast<const uint8_t*>(product.scratch);
  alignas(64) float sums[kInt4BlockRows * kPanelWidth];
  std::memset(sums, 0, rows * kPanelWidth * sizeof(float));
  for (int64_t k = 0; k < product.depth; k += kInt4Run, ++run, codes += rows * kInt4Run)
    Runs::add(*run, codes, rows, sums);
  for (int64_t row = 0; row < rows; ++row) {
    const Floats minus_zero_point = splat(static_cast<float>(-row_scale(product, row).zero_point));
    for (int64_t at = 0; at < kPanelWidth; at += kLanes) {
      float* sum = sums + row * kPanelWidth + at;
      store(sum,
            fma(minus_zero_point, load(column_sums + at), load(sum) * splat(1 / (Runs::kGain * Run::kGain))));
    }
  }
  finish<true>(product, panel, 0, rows, sums);
}

template <class Runs>
void multiply_int4(const Product& product, int64_t panel) {
  const bool has_halves = *product.weights == std::byte{2};
  (has_halves ? multiply_int4_as<Runs, Int4Run<uint16_t>> : multiply_int4_as<Runs, Int4Run<float>>)(product,
                                                                                                    panel);
}

template <class Runs>
constexpr ProductKernel kInt4ProductWith = {
    kPanelWidth, 4, kInt4BlockRows, int4_scratch_bytes, prepare_int4, multiply_int4<Runs>};
