// The product of weights that fit six bits, as the head of an "int4" model's do. Decoding waits for memory,
// and these are a quarter fewer bytes than int8.
//
// Each weight has 32 added, so it is never negative and no pair of products can overflow 16 bits. Three bytes
// hold a weight each in their low six bits, and a fourth in their top two. A packed panel is its columns'
// sums, and then for each strip of vectors and each 16 steps of depth, three words for each column.
#pragma once

constexpr int kInt6Vectors = least(kPanelVectors, 2),
              kInt6TileRows = kPanelVectors > 1 ? 8 : least(kTileRows, 4);
constexpr int64_t kInt6BlockRows = 144, kInt6Offset = 32, kInt6StepWords = 3 * kInt6Vectors * kLanes;

// `dot` of four bytes a lane, which need only be exact for these weights.
#ifndef OCTAVO_OWN_SMALL_DOT
OCTAVO_INLINE Ints dot_small(const Ints& sums, const Ints& codes, const Ints& weights) {
  return dot(sums, codes, weights);
}
#endif

constexpr int64_t int6_panel_bytes(int64_t depth) { return (1 + 3 * divide_up(depth, 16)) * kPanelWidth * 4; }

size_t pack_int6(const Matrix& matrix, Buffer& packed) {
  const int64_t depth = matrix.depth, steps = divide_up(depth, 16);
  const size_t bytes = divide_up(matrix.columns, kPanelWidth) * int6_panel_bytes(depth);
  std::byte* base = packed.reserve(bytes);
  std::memset(base, 0, bytes);
  for (int64_t column = 0; column < matrix.columns; ++column) {
    const int8_t* source = static_cast<const int8_t*>(matrix.values) + column * depth;
    auto* sums = reinterpret_cast<int32_t*>(base + column / kPanelWidth * int6_panel_bytes(depth));
    const int64_t place = column % kPanelWidth, vector = place / kLanes;
    int32_t* words = sums + kPanelWidth + vector / kInt6Vectors * steps * kInt6StepWords +
                     vector % kInt6Vectors * 3 * kLanes + place % kLanes;
    int32_t sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum += source[k];
    sums[place] = sum;
    for (int64_t first = 0; first < depth; first += 16, words += kInt6StepWords) {
      uint32_t quads[4] = {};
      std::memcpy(quads, source + first, least<int64_t>(16, depth - first));
      for (uint32_t& quad : quads) quad = (quad ^ 0x20202020) & 0x3F3F3F3F;
      for (int word = 0; word < 3; ++word)
        words[word * kLanes] = static_cast<int32_t>(quads[word] | (quads[3] << (6 - 2 * word) & 0xC0C0C0C0));
    }
  }
  return bytes;
}

size_t int6_scratch_bytes(int64_t) { return kInt6BlockRows * sizeof(int32_t); }

// What the offset adds to each of a row's sums.
void prepare_int6(const Product& product) {
  const int64_t depth = round_up(product.depth, 16);
  for (int64_t row = 0; row < product.row_count; ++row) {
    const uint8_t* codes = row_codes(product, row);
    int32_t sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum += codes[k] - kDotCentre;
    reinterpret_cast<int32_t*>(product.scratch)[row] = kInt6Offset * sum;
  }
}

template <int Height>
OCTAVO_NOINLINE void int6_tile(const Product& product, int64_t first_row, const int32_t* column_sums,
                               const int32_t* words, int32_t* tile) {
  const uint8_t* codes = row_codes(product, first_row);
  const int64_t stride = product.rows.stride;
  Ints sums[Height][kInt6Vectors];
  OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
    const Ints centre = splat(kDotCentre - row_scale(product, first_row + r).zero_point);
    const Ints added = splat(reinterpret_cast<const int32_t*>(product.scratch)[first_row + r]);
    OCTAVO_UNROLL for (int v = 0; v < kInt6Vectors; ++v) sums[r][v] =
        centre * load(column_sums + v * kLanes) - added;
  }
  for (const uint8_t* end = codes + product.depth; codes < end; codes += 16, words += kInt6StepWords) {
    Ints last[kInt6Vectors];
    OCTAVO_UNROLL for (int quad = 0; quad < 4; ++quad) {
      Ints weights[kInt6Vectors];
      OCTAVO_UNROLL for (int v = 0; v < kInt6Vectors; ++v) {
        if (quad == 3) {
          weights[v] = last[v];
          continue;
        }
        const int32_t* from = words + (3 * v + quad) * kLanes;
        __builtin_prefetch(from + kStreamingBytes / sizeof *from, 0, 2);
        const Ints both = load(from), top = shift_right(both, 6 - 2 * quad) & splat(0x03030303 << 2 * quad);
        weights[v] = both & splat(0x3F3F3F3F);
        last[v] = quad ? last[v] | top : top;
      }
      OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
        const Ints word = splat(read<int32_t>(codes + r * stride + 4 * quad));
        OCTAVO_UNROLL for (int v = 0; v < kInt6Vectors; ++v) sums[r][v] =
            dot_small(sums[r][v], word, weights[v]);
      }
    }
  }
  OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
    OCTAVO_UNROLL for (int v = 0; v < kInt6Vectors; ++v)
        store(tile + r * kPanelWidth + v * kLanes, sums[r][v]);
  }
}

void multiply_int6(const Product& product, int64_t panel) {
  const auto* sums =
      reinterpret_cast<const int32_t*>(product.weights + panel * int6_panel_bytes(product.depth));
  const int64_t strip_words = divide_up(product.depth, 16) * kInt6StepWords;
  for (int64_t tiles = divide_up(product.row_count, kInt6TileRows), row = 0; tiles; --tiles) {
    const int64_t count = divide_up(product.row_count - row, tiles);
    alignas(64) int32_t tile[kInt6TileRows * kPanelWidth];
    for (int v = 0; v < kPanelVectors; v += kInt6Vectors) {
      with_count<kInt6TileRows>(count, [&](auto rows) {
        int6_tile<rows.value>(product, row, sums + v * kLanes,
                              sums + kPanelWidth + v / kInt6Vectors * strip_words, tile + v * kLanes);
      });
    }
    finish<true>(product, panel, row, count, tile);
    row += count;
  }
}

constexpr ProductKernel kInt6Product = {kPanelWidth,  1, kInt6BlockRows, int6_scratch_bytes, prepare_int6,
                                        multiply_int6};
