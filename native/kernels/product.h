// The epilogue that every product shares, and the float product.
//
// A kernel fills a tile of sums, kPanelWidth to a row, and hands it to `finish`. Int8 sums are exact and have
// the row's zero point taken off already, so the way they were computed cannot show in the result.
#pragma once

OCTAVO_INLINE const uint8_t* row_codes(const Product& product, int64_t row) {
  return reinterpret_cast<const uint8_t*>(product.rows.data) + row * product.rows.stride;
}

OCTAVO_INLINE RowScale row_scale(const Product& product, int64_t row) {
  return read<RowScale>(product.rows.scales + row * product.rows.scale_stride);
}

// With fixed scales on both sides, a result is NaN exactly if its input row had one.
void pass_on_scales(const Product& product, int64_t first_row, int64_t row_count) {
  const Quantizing& quantizing = product.epilogue.quantizing;
  for (int64_t row = first_row; row < first_row + row_count; ++row) {
    const float before = row_scale(product, row).scale;
    std::memcpy(
        quantizing.codes + row * quantized_row_bytes(product.columns) + row_scale_offset(product.columns),
        before == before ? quantizing.fixed : &kSpoiledRow, sizeof(RowScale));
  }
}

// Calls put(row, column, values, lanes) with each vector of a tile's results. `lanes_at(v)` says how much of
// the panel's vector v is real. Out of line, so that each kind of epilogue keeps its values in registers.
template <bool kScaled, class Sum, class Function, class LanesAt, class Put>
OCTAVO_NOINLINE void finish_rows(const Product& product, int64_t first_column, int64_t first_row,
                                 int64_t row_count, const Sum* sums, Function function, LanesAt lanes_at,
                                 Put put) {
  const Epilogue& epilogue = product.epilogue;
  Floats biases[kPanelVectors], column_scales[kPanelVectors];
  OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    biases[v] = epilogue.bias ? load(epilogue.bias + first_column + v * kLanes) : splat(0.0f);
    column_scales[v] = kScaled ? load(epilogue.column_scale + first_column + v * kLanes) : splat(1.0f);
  }
  const int64_t stride = product.rows.scale_stride;
  const std::byte* row_scales = kScaled ? product.rows.scales + first_row * stride : nullptr;
  for (int64_t first = 0; first < row_count; first += kEpilogueRows) {
    // A last bundle that is short repeats its last row, which stores the same values again.
    const auto row_of = [&](int part) OCTAVO_INLINE_LAMBDA {
      return part < kPanelVectors ? first : least(first + part / kPanelVectors, row_count - 1);
    };
    const auto values = function(bundle_of<kEpilogueRows * kPanelVectors>([&](int part) OCTAVO_INLINE_LAMBDA {
      const int v = part % kPanelVectors;
      Floats scale = column_scales[v];
      if constexpr (kScaled) scale = scale * splat(read<float>(row_scales + row_of(part) * stride));
      return fma(load_sums(sums + row_of(part) * kPanelWidth + v * kLanes), scale, biases[v]);
    }));
    OCTAVO_UNROLL for (int part = 0; part < kEpilogueRows * kPanelVectors; ++part) {
      const int v = part % kPanelVectors;
      if (const auto lanes = lanes_at(v); lanes.count > 0)
        put(first_row + row_of(part), first_column + v * kLanes, values.part[part], lanes);
    }
  }
}

// With `kScaled`, the rows are quantized, and the sums are still to be multiplied by their scales.
template <bool kScaled, class Sum>
void finish(const Product& product, int64_t panel, int64_t first_row, int64_t row_count, const Sum* sums) {
  const Epilogue& epilogue = product.epilogue;
  const int64_t columns = product.columns, first_column = panel * kPanelWidth, left = columns - first_column;
  if (epilogue.pixels.channels)
    return finish_pixels<kScaled>(product, first_column, first_row, row_count, sums);
  const auto finish_with = [&](auto put) OCTAVO_INLINE_LAMBDA {
    with_activation(epilogue.activation, [&](auto function) OCTAVO_INLINE_LAMBDA {
      const auto all = [](int) { return AllLanes{}; };
      const auto some = [left](int v) { return FirstLanes{least(kLanes, left - v * kLanes)}; };
      if (left >= kPanelWidth) {
        finish_rows<kScaled>(product, first_column, first_row, row_count, sums, function, all, put);
      } else {
        finish_rows<kScaled>(product, first_column, first_row, row_count, sums, function, some, put);
      }
    });
  };
  if constexpr (kScaled) {
    if (const Quantizing quantizing = epilogue.quantizing; quantizing.codes) {
      if (panel == 0) pass_on_scales(product, first_row, row_count);
      const FixedScale fixed(*quantizing.fixed);
      const int64_t stride = quantized_row_bytes(columns);
      return finish_with([=](int64_t row, int64_t column, Floats value, auto lanes) OCTAVO_INLINE_LAMBDA {
        store_bytes(quantizing.codes + row * stride + column,
                    fixed.codes(smooth(quantizing, value, column, lanes)));
      });
    }
  }
  const int64_t stride = epilogue.is_tile ? kPanelWidth : columns,
                origin = epilogue.is_tile ? first_column : 0;
  finish_with([stride, origin, output = epilogue.output, residual = epilogue.residual](
                  int64_t row, int64_t column, Floats value, auto lanes) OCTAVO_INLINE_LAMBDA {
    const int64_t place = row * stride + (column - origin);
    lanes.put(output + place, residual ? value + lanes.get(residual + place) : value);
  });
}

// How far ahead a product fetches weights that it streams through. With a third of this, one row of int4 was
// 4% to 20% slower on a Zen 4.
constexpr int64_t kStreamingBytes = 12288;

// Fetches the next panel, which follows this one in memory, a little at each step of the current one's tiles.
// Weights come from main memory at every call, and without this each panel's first tile would wait for them.
struct Lookahead {
  const std::byte* next;
  int64_t stride;

  Lookahead(const std::byte* panel, int64_t panel_bytes, int64_t steps)
      : next(panel + panel_bytes),
        stride(least<int64_t>(64, divide_up(panel_bytes, most<int64_t>(steps, 1)))) {}

  OCTAVO_INLINE void step() {
    __builtin_prefetch(next, 0, 2);
    next += stride;
  }
};

void pack_strided(const float* weights, int64_t columns, int64_t depth, int64_t column_stride,
                  int64_t depth_stride, float* packed) {
  for (int64_t first = 0; first < columns; first += kPanelWidth) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t column = first; column < first + kPanelWidth; ++column) {
        *packed++ = column < columns ? weights[column * column_stride + k * depth_stride] : 0.0f;
      }
    }
  }
}

size_t pack_float(const Matrix& matrix, Buffer& packed) {
  const size_t bytes = round_up(matrix.columns, kPanelWidth) * matrix.depth * sizeof(float);
  pack_strided(static_cast<const float*>(matrix.values), matrix.columns, matrix.depth, matrix.depth, 1,
               reinterpret_cast<float*>(packed.reserve(bytes)));
  return bytes;
}

template <int Height>
OCTAVO_NOINLINE void float_tile(const float* rows, int64_t stride, int64_t depth, const float* weights,
                                Lookahead& shared, float* tile) {
  Lookahead lookahead = shared;
  Floats sums[Height][kPanelVectors];
  OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = splat(0.0f);
  }
  for (int64_t k = 0; k < depth; ++k, weights += kPanelWidth) {
    lookahead.step();
    Floats panel[kPanelVectors];
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) panel[v] = load(weights + v * kLanes);
    OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
      const Floats value = splat(rows[r * stride + k]);
      OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = fma(value, panel[v], sums[r][v]);
    }
  }
  OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v)
        store(tile + r * kPanelWidth + v * kLanes, sums[r][v]);
  }
  shared = lookahead;
}

void multiply_float(const Product& product, int64_t panel) {
  const int64_t depth = product.depth, panel_bytes = depth * kPanelWidth * sizeof(float);
  const std::byte* weights = product.weights + panel * panel_bytes;
  Lookahead lookahead(weights, panel_bytes, divide_up(product.row_count, kTileRows) * depth);
  for (int64_t row = 0; row < product.row_count; row += kTileRows) {
    const int64_t count = least<int64_t>(kTileRows, product.row_count - row);
    alignas(64) float tile[kTileRows * kPanelWidth];
    with_count<kTileRows>(count, [&](auto rows) {
      float_tile<rows.value>(reinterpret_cast<const float*>(row_codes(product, row)),
                             product.rows.stride / sizeof(float), depth,
                             reinterpret_cast<const float*>(weights), lookahead, tile);
    });
    finish<false>(product, panel, row, count, tile);
  }
}

template <size_t pack(const int8_t* weights, int64_t columns, int64_t depth, Buffer& packed)>
size_t pack_bytes(const Matrix& matrix, Buffer& packed) {
  return pack(static_cast<const int8_t*>(matrix.values), matrix.columns, matrix.depth, packed);
}

size_t no_scratch(int64_t) { return 0; }

constexpr ProductKernel kFloatProduct = {kPanelWidth, kTileRows, 16 * kTileRows,
                                         no_scratch,  nullptr,   multiply_float};
