// The epilogue of a convolution. Its products can be as shallow as 64, so this is a large part of their time:
// it takes a whole row of the tile at once, and keeps its constants in registers.
#pragma once

OCTAVO_INLINE Floats load_sums(const int32_t* sums) { return to_floats(load(sums)); }
OCTAVO_INLINE Floats load_sums(const float* sums) { return load(sums); }

template <bool kScaled, bool kWhole, class Sum, class Function>
OCTAVO_NOINLINE void finish_pixel_rows(const Product& product, int64_t first_column, int64_t first_row,
                                       int64_t row_count, const Sum* sums, Function function) {
  const Epilogue& epilogue = product.epilogue;
  const PixelWork work = epilogue.pixels;
  const float* residual = epilogue.residual;
  float* output = epilogue.output;
  const Rows rows = product.rows;
  Floats biases[kPanelVectors], column_scales[kPanelVectors];
  OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    biases[v] = load(epilogue.bias + first_column + v * kLanes);
    column_scales[v] = kScaled ? load(epilogue.column_scale + first_column + v * kLanes) : splat(1.0f);
    if (kScaled && rows.scale_stride == 0)
      column_scales[v] = column_scales[v] * splat(read<float>(rows.scales));
  }
  const Floats lowest = splat(work.lowest), highest = splat(work.highest);
  const Floats residual_scale = splat(work.residual_scale.scale);
  const Ints residual_zero = splat(work.residual_scale.zero_point), zero_point = splat(work.scale.zero_point);
  // Multiplying keeps the order of values, so codes can take their bounds and their own range in one clamp.
  const Floats inverse = splat(1.0f / work.scale.scale), reach = splat(256.0f), zero = splat(0.0f);
  const Floats least_steps = min(max(lowest * inverse, zero - reach), reach);
  const Floats most_steps = min(max(highest * inverse, zero - reach), reach);

  const int64_t left = product.columns - first_column;
  const auto for_vectors = [&](const auto& visit) OCTAVO_INLINE_LAMBDA {
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      if (kWhole || left >= (v + 1) * kLanes) {
        visit(v, AllLanes{});
      } else if (left > v * kLanes) {
        visit(v, FirstLanes{left - v * kLanes});
      }
    }
  };
  for (int64_t row = first_row; row < first_row + row_count; ++row, sums += kPanelWidth) {
    const int64_t place = row * work.channels + first_column;
    Bundle<Floats, kPanelVectors> values;
    const bool has_own_scale = kScaled && rows.scale_stride;
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      Floats scale = column_scales[v];
      if (has_own_scale) scale = scale * splat(read<float>(rows.scales + row * rows.scale_stride));
      values.part[v] = fma(load_sums(sums + v * kLanes), scale, biases[v]);
    }
    values = function(values);
    Floats* part = values.part;
    if (work.residual_codes) {
      for_vectors([&](int v, auto lanes) OCTAVO_INLINE_LAMBDA {
        const Ints codes = lanes.get(work.residual_codes + place + v * kLanes);
        part[v] = part[v] + to_floats(codes - residual_zero) * residual_scale;
      });
    } else if (residual) {
      for_vectors([&](int v, auto lanes)
                      OCTAVO_INLINE_LAMBDA { part[v] = part[v] + lanes.get(residual + place + v * kLanes); });
    }
    if (output) {
      for_vectors([&](int v, auto lanes) OCTAVO_INLINE_LAMBDA {
        lanes.put(output + place + v * kLanes, min(highest, max(lowest, part[v])));
      });
    }
    if (!work.codes) continue;
    Ints codes[kPanelVectors];
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      codes[v] = round_to_ints(min(max(part[v] * inverse, least_steps), most_steps)) + zero_point;
    }
    if constexpr (kWhole) {
      store_bytes(work.codes + place, codes);
    } else {
      for_vectors([&](int v, auto lanes)
                      OCTAVO_INLINE_LAMBDA { lanes.put(work.codes + place + v * kLanes, codes[v]); });
    }
  }
}

template <bool kScaled, class Sum>
void finish_pixels(const Product& product, int64_t first_column, int64_t first_row, int64_t row_count,
                   const Sum* sums) {
  with_activation(product.epilogue.activation, [&](auto function) OCTAVO_INLINE_LAMBDA {
    if (product.columns - first_column >= kPanelWidth) {
      finish_pixel_rows<kScaled, true>(product, first_column, first_row, row_count, sums, function);
    } else {
      finish_pixel_rows<kScaled, false>(product, first_column, first_row, row_count, sums, function);
    }
  });
}
