// The int8 product of a convolution that `only_rounds`, on the panels of int8_dot_product.h.
//
// Such products are often shallow and narrow. So the sums become codes without leaving their registers, and a
// last panel multiplies only the vectors that it has. It needs 32 registers: with 16, it is half as fast.
#pragma once

// Tiles are of two heights, which between them make up any number of rows from this one on.
constexpr int64_t kLeastRoundedRows = (kTileRows - 1) * (kTileRows - 2);

// What a panel's tiles share. Each one moves it on to the next rows.
struct RoundedPanel {
  PixelRounding rounding;
  Ints starts[kPanelVectors];
  const int32_t* weights;
  const uint8_t* codes;
  int64_t stride, depth, place;
  Lookahead lookahead;
};

// Out of line, or GCC keeps the epilogue's constants in registers and spills the sums.
template <int Height, int Vectors, bool kResidual>
OCTAVO_NOINLINE void rounded_tile(RoundedPanel& __restrict panel) {
  Lookahead lookahead = panel.lookahead;
  Ints sums[Height][Vectors];
  OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
    OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = panel.starts[v];
  }
  add_products(sums, panel.codes, panel.stride, panel.depth, panel.weights, lookahead);
  const PixelRounding rounding = panel.rounding;  // a copy, which no store of bytes can change
  const int64_t channels = rounding.work.channels, place = panel.place;
  OCTAVO_UNROLL for (int r = 0; r < Height; ++r) rounding.put<kResidual>(place + r * channels, sums[r]);
  panel.codes += Height * panel.stride, panel.place += Height * channels, panel.lookahead = lookahead;
}

template <int Vectors, bool kResidual>
void multiply_and_round(const Product& product, int64_t index) {
  const int64_t panel_bytes = int8_panel_bytes(product.depth),
                tiles = divide_up(product.row_count, kTileRows);
  const std::byte* packed = product.weights + index * panel_bytes;
  RoundedPanel panel{{product, index * kPanelWidth},
                     {},
                     reinterpret_cast<const int32_t*>(packed),
                     row_codes(product, 0),
                     product.rows.stride,
                     product.depth,
                     index * kPanelWidth,
                     {packed, panel_bytes, tiles * divide_up(product.depth, 4) * kFetchesPerStep}};
  OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) panel.starts[v] =
      splat(-row_scale(product, 0).zero_point) * load(panel.weights + v * kLanes);
  const int64_t short_tiles = tiles * kTileRows - product.row_count;
  for (int64_t tile = 0; tile < short_tiles; ++tile) rounded_tile<kTileRows - 1, Vectors, kResidual>(panel);
  for (int64_t tile = short_tiles; tile < tiles; ++tile) rounded_tile<kTileRows, Vectors, kResidual>(panel);
}

void multiply_filters(const Product& product, int64_t panel) {
  const PixelWork& work = product.epilogue.pixels;
  if (!work.only_rounds || product.row_count < kLeastRoundedRows) return multiply_int8(product, panel);
  with_count<kPanelVectors>(divide_up(product.columns - panel * kPanelWidth, kLanes), [&](auto vectors) {
    work.residual_codes ? multiply_and_round<vectors.value, true>(product, panel)
                        : multiply_and_round<vectors.value, false>(product, panel);
  });
}

constexpr ProductKernel kFilterProduct = {
    kPanelWidth, 1, kInt8Product.block_rows, no_scratch, nullptr, multiply_filters, nullptr, kWordCodes};

#define OCTAVO_OWN_FILTER_FORMAT
constexpr WeightFormat kFilterFormat = {"int8 filters", 8, 0, kMaxInt8Depth, pack_bytes<pack_int8>,
                                        kFilterProduct};
