// The int8 product for instruction sets whose `dot` takes four bytes a lane.
//
// A packed panel is its columns' weight sums, then for each four steps of depth one word for each column.
#pragma once

static_assert(kWordCodes == 4 && kDotCentre == 0);

constexpr int64_t int8_panel_bytes(int64_t depth) { return (1 + divide_up(depth, 4)) * kPanelWidth * 4; }

size_t pack_int8(const int8_t* weights, int64_t columns, int64_t depth, Buffer& packed) {
  const int64_t panel_bytes = int8_panel_bytes(depth);
  const size_t bytes = divide_up(columns, kPanelWidth) * panel_bytes;
  std::byte* base = packed.reserve(bytes);
  std::memset(base, 0, bytes);
  for (int64_t column = 0; column < columns; ++column) {
    const int8_t* source = weights + column * depth;
    std::byte* word = base + column / kPanelWidth * panel_bytes + column % kPanelWidth * 4;
    int32_t sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum += source[k];
    std::memcpy(word, &sum, 4);
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4) std::memcpy(word += kPanelWidth * 4, source + k, 4);
    if (k < depth) std::memcpy(word + kPanelWidth * 4, source + k, depth - k);
  }
  return bytes;
}

constexpr int kFetchesPerStep = 2;

// Adds a tile's products with the first vectors of a panel. `weights` starts at the panel's sums.
template <int Height, int Vectors>
OCTAVO_INLINE void add_products(Ints (&sums)[Height][Vectors], const uint8_t* codes, int64_t stride,
                                int64_t depth, const int32_t* weights, Lookahead& lookahead) {
  const uint8_t* end = codes + depth;
  do {
    weights += kPanelWidth;
    OCTAVO_UNROLL for (int fetch = 0; fetch < kFetchesPerStep; ++fetch) lookahead.step();
    Ints panel[Vectors];
    OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) panel[v] = load(weights + v * kLanes);
    OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
      const Ints word = splat(read<int32_t>(codes + r * stride));
      OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = dot(sums[r][v], word, panel[v]);
    }
    codes += 4;
  } while (codes < end);
}

template <int Height>
OCTAVO_NOINLINE void int8_tile(const Product& product, int64_t first_row, const int32_t* weights,
                               Lookahead& shared, int32_t* tile) {
  Lookahead lookahead = shared;
  Ints sums[Height][kPanelVectors];
  OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = splat(0);
    // After a ReLU there is none, and a shallow product would feel these multiplications.
    if (const int32_t zero_point = row_scale(product, first_row + r).zero_point) {
      OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] =
          splat(-zero_point) * load(weights + v * kLanes);
    }
  }
  add_products(sums, row_codes(product, first_row), product.rows.stride, product.depth, weights, lookahead);
  OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v)
        store(tile + r * kPanelWidth + v * kLanes, sums[r][v]);
  }
  shared = lookahead;
}

void multiply_int8(const Product& product, int64_t panel) {
  const int64_t panel_bytes = int8_panel_bytes(product.depth);
  const std::byte* weights = product.weights + panel * panel_bytes;
  const int64_t tiles = divide_up(product.row_count, kTileRows);
  Lookahead lookahead(weights, panel_bytes, tiles * divide_up(product.depth, 4) * kFetchesPerStep);
  for (int64_t index = 0, row = 0; index < tiles; ++index) {
    // Even tiles: one of a row or two would wait on its loads.
    const int64_t count = divide_up(product.row_count - row, tiles - index);
    alignas(64) int32_t tile[kTileRows * kPanelWidth];
    with_count<kTileRows>(count, [&](auto rows) {
      int8_tile<rows.value>(product, row, reinterpret_cast<const int32_t*>(weights), lookahead, tile);
    });
    finish<true>(product, panel, row, count, tile);
    row += count;
  }
}

constexpr ProductKernel kInt8Product = {kPanelWidth, 1, 24 * kTileRows, no_scratch, nullptr, multiply_int8};
