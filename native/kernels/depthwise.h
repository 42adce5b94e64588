// Convolution in which each channel has one filter of its own. Channels lie along the lanes.
#pragma once

static_assert(kDepthwiseStep % kPanelWidth == 0);

// A code fills the lowest byte of its word, so a `dot` with no centre multiplies only that, and is the
// faster.
OCTAVO_INLINE Ints add_tap(Ints sums, Ints codes, Ints weights) {
  return kDotCentre ? sums + codes * weights : dot(sums, codes, weights);
}
OCTAVO_INLINE Floats add_tap(Floats sums, Floats values, Floats weights) {
  return fma(values, weights, sums);
}

template <class T, class Sum, class LanesAt>
OCTAVO_INLINE void depthwise_rows(const Product& product, int64_t first_column, int64_t first_row,
                                  int64_t count, LanesAt lanes_at, Sum* tile) {
  constexpr bool kScaled = sizeof(T) == 1;
  const int64_t taps = product.depth, stride = round_up(product.columns, kDepthwiseStep);
  const Sum* weights = reinterpret_cast<const Sum*>(product.weights) + first_column;
  using Vector = decltype(load(weights));
  Vector totals[kPanelVectors];
  OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    totals[v] = splat(Sum{0});
    for (int64_t tap = 0; kScaled && tap < taps; ++tap)
      totals[v] = totals[v] + load(weights + tap * stride + v * kLanes);
  }
  for (int64_t row = first_row; row < first_row + count; ++row, tile += kPanelWidth) {
    const auto* pixels = reinterpret_cast<const T* const*>(row_codes(product, row));
    const Vector padding = splat(static_cast<Sum>(kScaled ? row_scale(product, row).zero_point : 0));
    Vector sums[kPanelVectors];
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[v] = splat(Sum{0}) - padding * totals[v];
    for (int64_t tap = 0; tap < taps; ++tap) {
      const T* pixel = pixels[tap];
      OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const auto lanes = lanes_at(v);
        if (lanes.count <= 0) continue;
        const T* from = pixel ? pixel + first_column + v * kLanes : nullptr;
        const Vector values = !pixel                  ? padding
                              : lanes.count == kLanes ? AllLanes{}.get(from)
                                                      : lanes.get(from);
        sums[v] = add_tap(sums[v], values, load(weights + tap * stride + v * kLanes));
      }
    }
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(tile + v * kLanes, sums[v]);
  }
}

template <class T>
void multiply_depthwise(const Product& product, int64_t panel) {
  constexpr int64_t kRowsAtOnce = 32;
  using Sum = std::conditional_t<sizeof(T) == 1, int32_t, float>;
  const int64_t first_column = panel * kPanelWidth, left = product.columns - first_column;
  for (int64_t row = 0; row < product.row_count; row += kRowsAtOnce) {
    const int64_t count = least(kRowsAtOnce, product.row_count - row);
    alignas(64) Sum tile[kRowsAtOnce * kPanelWidth];
    if (left >= kPanelWidth) {
      depthwise_rows<T>(product, first_column, row, count, [](int) { return AllLanes{}; }, tile);
    } else {
      const auto some = [left](int v) { return FirstLanes{least(kLanes, left - v * kLanes)}; };
      depthwise_rows<T>(product, first_column, row, count, some, tile);
    }
    finish_pixels<sizeof(T) == 1>(product, first_column, row, count, tile);
  }
}

template <class T>
constexpr ProductKernel kDepthwise = {kPanelWidth, 1, 128, no_scratch, nullptr, multiply_depthwise<T>};
