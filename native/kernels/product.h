// The epilogue that every product shares, and the float product.
//
// A kernel fills a tile of sums, kPanelWidth to a row, and hands it to `finish`. Int8 sums are exact and have
// the row's zero point taken off already, so the way they were computed cannot show in the result.
#pragma once

constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

OCTAVO_INLINE const uint8_t* row_codes(const Product& product, int64_t row) {
  return reinterpret_cast<const uint8_t*>(product.rows) + row * quantized_row_bytes(product.depth);
}

OCTAVO_INLINE RowScale row_scale(const Product& product, int64_t row) {
  return read<RowScale>(row_codes(product, row) + row_scale_offset(product.depth));
}

OCTAVO_INLINE Floats load_sums(const int32_t* sums) { return to_floats(load(sums)); }
OCTAVO_INLINE Floats load_sums(const float* sums) { return load(sums); }

// With `kScaled`, the rows are quantized, and the sums are still to be multiplied by their scales.
template <bool kScaled, class Sum>
void finish(const Product& shared, int64_t panel, int64_t first_row, int64_t row_count, const Sum* sums) {
  const Product product = shared;  // a copy, which no store to the output can alias
  const Epilogue& epilogue = product.epilogue;
  const int64_t first_column = panel * kPanelWidth;
  const Quantizing& quantizing = epilogue.quantizing;
  const int64_t code_stride = quantized_row_bytes(product.columns);
  const FixedScale fixed(kScaled && quantizing.codes ? *quantizing.fixed : RowScale{1, 0});
  for (int64_t row = first_row; kScaled && quantizing.codes && panel == 0 && row < first_row + row_count;
       ++row) {
    // With fixed scales on both sides, a result is NaN exactly if its input row had one.
    const float before = row_scale(product, row).scale;
    const RowScale own = before == before ? *quantizing.fixed : kSpoiledRow;
    std::memcpy(quantizing.codes + row * code_stride + row_scale_offset(product.columns), &own, sizeof own);
  }
  const auto finish_columns = [&](auto function, int64_t at, auto lanes) OCTAVO_INLINE_LAMBDA {
    const int64_t column = first_column + at;
    const Floats bias = epilogue.bias ? load(epilogue.bias + column) : splat(0.0f);
    const Floats column_scale = kScaled ? load(epilogue.column_scale + column) : splat(1.0f);
    for (int64_t first = 0; first < row_count; first += kEpilogueRows) {
      // A last bundle that is short repeats its last row, which stores the same values again.
      const auto row_of = [&](int i) OCTAVO_INLINE_LAMBDA { return least(first + i, row_count - 1); };
      const auto values = function(bundle_of<kEpilogueRows>([&](int i) OCTAVO_INLINE_LAMBDA {
        const Floats scale =
            kScaled ? column_scale * splat(row_scale(product, first_row + row_of(i)).scale) : column_scale;
        return fma(load_sums(sums + row_of(i) * kPanelWidth + at), scale, bias);
      }));
      if (kScaled && quantizing.codes) {
        OCTAVO_UNROLL for (int i = 0; i < kEpilogueRows; ++i) {
          store_bytes(quantizing.codes + (first_row + row_of(i)) * code_stride + column,
                      fixed.codes(smooth(quantizing, values.part[i], column, lanes)));
        }
        continue;
      }
      OCTAVO_UNROLL for (int i = 0; i < kEpilogueRows; ++i) {
        const int64_t place = (first_row + row_of(i)) * product.columns + column;
        const Floats value = values.part[i];
        lanes.put(epilogue.output + place,
                  epilogue.residual ? value + lanes.get(epilogue.residual + place) : value);
      }
    }
  };
  with_activation(epilogue.activation, [&](auto function) OCTAVO_INLINE_LAMBDA {
    for_each_vector(least(kPanelWidth, product.columns - first_column),
                    [&](int64_t at, auto lanes)
                        OCTAVO_INLINE_LAMBDA { finish_columns(function, at, lanes); });
  });
}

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

void pack_float(const float* weights, int64_t columns, int64_t depth, int64_t column_stride,
                int64_t depth_stride, float* packed) {
  for (int64_t first = 0; first < columns; first += kPanelWidth) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t column = first; column < first + kPanelWidth; ++column) {
        *packed++ = column < columns ? weights[column * column_stride + k * depth_stride] : 0.0f;
      }
    }
  }
}

template <int Rows>
OCTAVO_NOINLINE void float_tile(const float* rows, int64_t depth, const float* weights, Lookahead& shared,
                                float* tile) {
  Lookahead lookahead = shared;
  Floats sums[Rows][kPanelVectors];
  OCTAVO_UNROLL for (int r = 0; r < Rows; ++r) {
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = splat(0.0f);
  }
  for (int64_t k = 0; k < depth; ++k, weights += kPanelWidth) {
    lookahead.step();
    Floats panel[kPanelVectors];
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) panel[v] = load(weights + v * kLanes);
    OCTAVO_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats value = splat(rows[r * depth + k]);
      OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = fma(value, panel[v], sums[r][v]);
    }
  }
  OCTAVO_UNROLL for (int r = 0; r < Rows; ++r) {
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
      float_tile<rows.value>(reinterpret_cast<const float*>(product.rows) + row * depth, depth,
                             reinterpret_cast<const float*>(weights), lookahead, tile);
    });
    finish<false>(product, panel, row, count, tile);
  }
}

size_t no_scratch(int64_t) { return 0; }

constexpr ProductKernel kFloatProduct = {kPanelWidth, kTileRows, 16 * kTileRows,
                                         no_scratch,  nullptr,   multiply_float};
