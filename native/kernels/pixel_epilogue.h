// The epilogue of a convolution. Its products can be as shallow as 64, so this is a large part of their time:
// it takes a whole row of the tile at once, and keeps its constants in registers.
#pragma once

OCTAVO_INLINE Floats load_sums(const int32_t* sums) { return to_floats(load(sums)); }
OCTAVO_INLINE Floats load_sums(const float* sums) { return load(sums); }

// Calls visit(v, lanes) for the vectors of a panel in which `left` columns are real.
template <bool kWhole, class Visit>
OCTAVO_INLINE void for_panel_vectors(int64_t left, const Visit& visit) {
  OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    if (kWhole || left >= (v + 1) * kLanes) {
      visit(v, AllLanes{});
    } else if (left > v * kLanes) {
      visit(v, FirstLanes{left - v * kLanes});
    }
  }
}

template <bool kScaled, bool kWhole, class Sum, class Function>
OCTAVO_NOINLINE void finish_pixel_rows(const Product& product, int64_t first_column, int64_t first_row,
                                       int64_t row_count, const Sum* sums, Function function) {
  const Epilogue& epilogue = product.epilogue;
  const PixelWork work = epilogue.pixels;
  const float* residual = epilogue.residual;
  float* output = epilogue.output;
  const Rows rows = product.rows;
  Floats biases[kPanelVectors] = {}, column_scales[kPanelVectors] = {};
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
      for_panel_vectors<kWhole>(left, [&](int v, auto lanes) OCTAVO_INLINE_LAMBDA {
        const Ints codes = lanes.get(work.residual_codes + place + v * kLanes);
        part[v] = part[v] + to_floats(codes - residual_zero) * residual_scale;
      });
    } else if (residual) {
      for_panel_vectors<kWhole>(left, [&](int v, auto lanes) OCTAVO_INLINE_LAMBDA {
        part[v] = part[v] + lanes.get(residual + place + v * kLanes);
      });
    }
    if (output) {
      for_panel_vectors<kWhole>(left, [&](int v, auto lanes) OCTAVO_INLINE_LAMBDA {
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
      for_panel_vectors<kWhole>(left, [&](int v, auto lanes) OCTAVO_INLINE_LAMBDA {
        lanes.put(work.codes + place + v * kLanes, codes[v]);
      });
    }
  }
}

// An instruction set may have an overload that packs several rows together.
template <int Height>
OCTAVO_INLINE void store_rows(uint8_t* to, int64_t stride, const Ints (&codes)[Height][kPanelVectors]) {
  OCTAVO_UNROLL for (int row = 0; row < Height; ++row) store_bytes(to + row * stride, codes[row]);
}

// The epilogue of one panel in the usual case, `only_rounds`, which has half the operations.
struct PixelRounding {
  PixelWork work;
  int64_t count;  // of real columns
  Floats biases[kPanelVectors], scales[kPanelVectors], residual_scale, inverse;
  Ints residual_zero, zero_point;

  OCTAVO_INLINE PixelRounding(const Product& product, int64_t first_column)
      : work(product.epilogue.pixels), count(least(product.columns - first_column, kPanelWidth)) {
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      biases[v] = load(product.epilogue.bias + first_column + v * kLanes);
      scales[v] = load(product.epilogue.column_scale + first_column + v * kLanes) *
                  splat(read<float>(product.rows.scales));
    }
    residual_scale = splat(work.residual_scale.scale), inverse = splat(1.0f / work.scale.scale);
    residual_zero = splat(work.residual_scale.zero_point), zero_point = splat(work.scale.zero_point);
  }

  // Writes one pixel's codes from sums in registers. Only the last vector may be partly real.
  template <bool kResidual, int Vectors>
  OCTAVO_INLINE void put(int64_t place, const Ints (&sums)[Vectors]) const {
    Ints codes[Vectors];
    OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) {
      Floats value = fma(to_floats(sums[v]), scales[v], biases[v]);
      if constexpr (kResidual) {
        const uint8_t* from = work.residual_codes + place + v * kLanes;
        const Ints residual = v + 1 < Vectors ? load_bytes(from) : load_first_bytes(from, count - v * kLanes);
        value = value + to_floats(residual - residual_zero) * residual_scale;
      }
      codes[v] = round_to_ints(value * inverse) + zero_point;
    }
    store_first_bytes(work.codes + place, codes, count);
  }
};

// The same for a tile of sums in memory. Zero points are often 0, after a ReLU.
template <bool kResidual, bool kZeroPoints, bool kWhole>
OCTAVO_NOINLINE void round_pixel_rows(const Product& product, int64_t first_column, int64_t first_row,
                                      int64_t row_count, const int32_t* sums) {
  const PixelRounding with(product, first_column);
  const PixelWork& work = with.work;
  const auto round_rows = [&](auto rows, int64_t place, const int32_t* from) OCTAVO_INLINE_LAMBDA {
    constexpr int kCount = rows.value * kPanelVectors;
    const auto place_of = [&](int part) OCTAVO_INLINE_LAMBDA {
      return place + part / kPanelVectors * work.channels + part % kPanelVectors * kLanes;
    };
    const auto for_parts = [&](const auto& visit) OCTAVO_INLINE_LAMBDA {
      OCTAVO_UNROLL for (int row = 0; row < rows.value; ++row) {
        for_panel_vectors<kWhole>(with.count, [&](int v, auto lanes) OCTAVO_INLINE_LAMBDA {
          visit(row * kPanelVectors + v, lanes);
        });
      }
    };
    auto values = bundle_of<kCount>([&](int part) OCTAVO_INLINE_LAMBDA {
      return fma(load_sums(from + part * kLanes), with.scales[part % kPanelVectors],
                 with.biases[part % kPanelVectors]);
    });
    if constexpr (kResidual) {
      for_parts([&](int part, auto lanes) OCTAVO_INLINE_LAMBDA {
        const Ints residual = lanes.get(work.residual_codes + place_of(part));
        values.part[part] =
            values.part[part] +
            to_floats(kZeroPoints ? residual - with.residual_zero : residual) * with.residual_scale;
      });
    }
    values = values * with.inverse;
    Ints codes[rows.value][kPanelVectors];
    OCTAVO_UNROLL for (int part = 0; part < kCount; ++part) {
      const Ints steps = round_to_ints(values.part[part]);
      codes[part / kPanelVectors][part % kPanelVectors] = kZeroPoints ? steps + with.zero_point : steps;
    }
    if constexpr (kWhole) {
      store_rows(work.codes + place, work.channels, codes);
    } else {
      for_parts([&](int part, auto lanes) OCTAVO_INLINE_LAMBDA {
        lanes.put(work.codes + place_of(part), codes[part / kPanelVectors][part % kPanelVectors]);
      });
    }
  };
  // Four vectors go side by side, as in a bundle.
  constexpr int kRows = kWhole ? divide_up(4, kPanelVectors) : 1;
  int64_t row = 0, place = first_row * work.channels + first_column;
  for (; row + kRows <= row_count; row += kRows, place += kRows * work.channels)
    round_rows(Count<kRows>{}, place, sums + row * kPanelWidth);
  for (; kRows > 1 && row < row_count; ++row, place += work.channels)
    round_rows(Count<1>{}, place, sums + row * kPanelWidth);
}

template <bool kResidual>
OCTAVO_INLINE void round_pixels(const Product& product, int64_t first_column, int64_t first_row,
                                int64_t row_count, const int32_t* sums) {
  const PixelWork& work = product.epilogue.pixels;
  const auto round_rows =
      product.columns - first_column < kPanelWidth              ? round_pixel_rows<kResidual, true, false>
      : work.scale.zero_point || work.residual_scale.zero_point ? round_pixel_rows<kResidual, true, true>
                                                                : round_pixel_rows<kResidual, false, true>;
  round_rows(product, first_column, first_row, row_count, sums);
}

template <bool kScaled, class Sum>
void finish_pixels(const Product& product, int64_t first_column, int64_t first_row, int64_t row_count,
                   const Sum* sums) {
  if constexpr (std::is_same_v<Sum, int32_t>) {
    if (const PixelWork& work = product.epilogue.pixels; work.only_rounds) {
      return work.residual_codes ? round_pixels<true>(product, first_column, first_row, row_count, sums)
                                 : round_pixels<false>(product, first_column, first_row, row_count, sums);
    }
  }
  with_activation(product.epilogue.activation, [&](auto function) OCTAVO_INLINE_LAMBDA {
    if (product.columns - first_column >= kPanelWidth) {
      finish_pixel_rows<kScaled, true>(product, first_column, first_row, row_count, sums, function);
    } else {
      finish_pixel_rows<kScaled, false>(product, first_column, first_row, row_count, sums, function);
    }
  });
}

// What `finish_pixels` needs for one sample of an image kernel's results. Its rows are all samples' pixels.
OCTAVO_INLINE Product sample_product(const ImageProduct& images, int64_t sample) {
  Product product{};
  product.rows.scales = reinterpret_cast<const std::byte*>(images.scales + sample * images.scale_step);
  product.columns = images.columns;
  product.epilogue = images.epilogue;
  return product;
}
