// 3x3 convolution by Winograd's F(4x4, 3x3), in integers, on the weights of int8_avx2_filters.h.
//
// A *tile* of 4x4 results takes 36 products for each channel and not 144. Along each axis, the filter is
// evaluated as a polynomial at the six *points* 0, infinity, 1, -1, 2 and -2, and the pixels are transformed
// to match (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks"). The sums are the direct
// product's exactly:
//
//   - Transformed codes are within 100 * 255, and weights within 49 * 128, so both fit 16 bits.
//   - All divisions are left to the end, where a result comes out times 9 and times at most 64. Sums may wrap
//     around on the way, and 9 has an inverse modulo 2^32, so any result below 2^25 is recovered.
//
// Transformed weights would be eight times as large, and slower to fetch than to compute. So they are made
// as they are needed, a chunk of channels at a time, in three *passes* that each take two of the vertical
// points and fit the first cache.
#pragma once

constexpr int kTileSide = 4, kPoints = 6, kPasses = 3, kPassPoints = 2 * kPoints;
constexpr int64_t kMostTiles = 32;

using Words = int16_t __attribute__((vector_size(32)));
using Wrapping = uint32_t __attribute__((vector_size(32)));

OCTAVO_INLINE void transform_pixels(const Words (&d)[kPoints], Words (&points)[kPoints]) {
  const Words even = d[4] - d[2], odd = d[3] - d[1], twice_odd = odd + odd;
  const Words even_at_one = d[4] - (d[2] << 2), odd_at_one = d[3] - (d[1] << 2);
  points[0] = ((d[0] - d[2]) << 2) + even;
  points[1] = d[5] - d[3] - (odd << 2);
  points[2] = even_at_one + odd_at_one;
  points[3] = even_at_one - odd_at_one;
  points[4] = even + twice_odd;
  points[5] = even - twice_odd;
}

OCTAVO_INLINE void transform_taps(const Words (&g)[3], Words (&points)[kPoints]) {
  const Words even_at_one = g[0] + g[2], even_at_two = g[0] + (g[2] << 2), odd_at_two = g[1] + g[1];
  points[0] = g[0];
  points[1] = g[2];
  points[2] = even_at_one + g[1];
  points[3] = even_at_one - g[1];
  points[4] = even_at_two + odd_at_two;
  points[5] = even_at_two - odd_at_two;
}

// Result i comes out times 3 << kResultShifts[i].
constexpr int kResultShifts[kTileSide] = {3, 2, 1, 1};
OCTAVO_INLINE void transform_sums(const Wrapping (&m)[kPoints], Wrapping (&results)[kTileSide]) {
  const Wrapping even_at_one = m[2] + m[3], odd_at_one = m[2] - m[3];
  const Wrapping even_at_two = m[4] + m[5], odd_at_two = m[4] - m[5];
  results[0] = m[0] * 6 - (even_at_one << 2) + even_at_two;
  results[1] = odd_at_two - odd_at_one - odd_at_one;
  results[2] = even_at_two - even_at_one;
  results[3] = m[1] * 6 + odd_at_two + odd_at_two - odd_at_one;
}

// Tiles are numbered across lines, down, and through the samples. A block is a run of them.
struct Tiles {
  int64_t across, down, total;

  explicit Tiles(const ImageProduct& product)
      : across(divide_up(product.across.output, kTileSide)),
        down(divide_up(product.down.output, kTileSide)),
        total(across * down * product.samples) {}

  int64_t first_of(int64_t block, const ImagePlan& plan) const { return block * total / plan.blocks; }
};

struct TileScratch {
  uint8_t* pixels;   // [pass][chunk][point][tile], as wide rows
  uint8_t* padding;  // one pixel of it
  int32_t *sums, *results;
  size_t bytes;

  TileScratch(std::byte* base, int64_t channels) {
    Carver carver{base};
    pixels = carver.take<uint8_t>(kPoints * kPoints * kMostTiles * channels * 2);
    padding = carver.take<uint8_t>(channels);
    sums = carver.take<int32_t>(kPoints * kPoints * kMostTiles * kPanelWidth);
    results = carver.take<int32_t>(kTileSide * kTileSide * kMostTiles * kPanelWidth);
    bytes = carver.used;
  }
};

ImagePlan plan_tiles(const ImageProduct& product, int threads) {
  const auto fits = [](const Slide& slide) {
    return slide.kernel == 3 && slide.stride == 1 && slide.dilation == 1;
  };
  if (!fits(product.down) || !fits(product.across) || product.channels % kChunk ||
      reinterpret_cast<const Header*>(product.weights)->largest_sum >= 1 << 25)
    return {};
  constexpr int64_t kLeastOwnTiles = 16;  // fewer would spend too much on transforming the weights
  const Tiles tiles(product);
  int64_t blocks = divide_up(tiles.total, kMostTiles);
  if (tiles.total >= threads * kLeastOwnTiles) blocks = round_up(blocks, threads);
  // Small or thin images leave too much of their tiles unused, and skipping zeros can be the faster.
  constexpr int64_t kTileCost = 2100, kWeightsCost = 3500;  // for one pixel, as kPlainCost
  const int64_t results = product.samples * product.down.output * product.across.output;
  const int64_t cost = (tiles.total * kTileCost + blocks * kWeightsCost) / results;
  if (cost >= kPlainCost) return {};
  const int64_t pixels = product.samples * product.down.input * product.across.input;
  if (pixels && product.scales->zero_point == 0 &&
      estimate_nonzero(product.codes, product.channels, pixels, product.channels, product.columns).cost <=
          cost)
    return {};
  return {blocks, divide_up(product.columns, kPanelWidth), TileScratch(nullptr, product.channels).bytes,
          (results * 3 * 3 - tiles.total * kPoints * kPoints) * product.channels * product.columns};
}

void transform_tiles(const ImageProduct& product, const ImagePlan& plan, int64_t block) {
  const Tiles tiles(product);
  const TileScratch scratch(product.scratch, product.channels);
  const Slide down = product.down, across = product.across;
  const int64_t first = tiles.first_of(block, plan), count = tiles.first_of(block + 1, plan) - first;
  const int64_t channels = product.channels, chunks = channels / kChunk, point_bytes = count * kWideRowBytes;
  for (int64_t tile = 0; tile < count; ++tile) {
    const int64_t line = (first + tile) / tiles.across, sample = line / tiles.down;
    const int64_t top = line % tiles.down * kTileSide - down.before,
                  left = (first + tile) % tiles.across * kTileSide - across.before;
    const int32_t zero_point = product.scales[sample * product.scale_step].zero_point;
    if (tile == 0 || product.scale_step) std::memset(scratch.padding, zero_point, channels);
    const uint8_t* pixels[kPoints][kPoints];
    for (int64_t y = top; y < top + kPoints; ++y) {
      for (int64_t x = left; x < left + kPoints; ++x) {
        const bool is_inside = y >= 0 && y < down.input && x >= 0 && x < across.input;
        pixels[y - top][x - left] =
            is_inside ? product.codes + ((sample * down.input + y) * across.input + x) * channels
                      : scratch.padding;
      }
    }
    // A constant, such as the zero point, shows only at the point 1 of both axes.
    const Words offset = Words(_mm256_set1_epi16(static_cast<int16_t>(36 * zero_point)));
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      Words by_column[2][kPoints][kPoints];  // [parity][vertical point][x]
      for (int x = 0; x < kPoints; ++x) {
        OCTAVO_UNROLL for (int parity = 0; parity < 2; ++parity) {
          Words column[kPoints], points[kPoints];
          OCTAVO_UNROLL for (int y = 0; y < kPoints; ++y) column[y] =
              Words(widen_codes(load_register(pixels[y][x] + chunk * kChunk), parity));
          transform_pixels(column, points);
          OCTAVO_UNROLL for (int i = 0; i < kPoints; ++i) by_column[parity][i][x] = points[i];
        }
      }
      for (int i = 0; i < kPoints; ++i) {
        uint8_t* to = scratch.pixels + ((i / 2 * chunks + chunk) * 2 + i % 2) * kPoints * point_bytes +
                      tile * kWideRowBytes;
        Words points[2][kPoints];
        OCTAVO_UNROLL for (int parity = 0; parity < 2; ++parity) {
          transform_pixels(by_column[parity][i], points[parity]);
          if (i == 2) points[parity][2] -= offset;
        }
        OCTAVO_UNROLL for (int j = 0; j < 2 * kPoints; ++j)
            store_register(to + j / 2 * point_bytes + j % 2 * kChunk, __m256i(points[j % 2][j / 2]));
      }
    }
  }
}

// One chunk of a panel at a pass's points. The chunk's weights for each tap are `tap_bytes` apart.
template <int kPass>
OCTAVO_NOINLINE void transform_weights(const std::byte* packed, int64_t tap_bytes,
                                       WideWeights (&wide)[kPassPoints]) {
  for (int quad = 0; quad < kChunk / 4; ++quad) {
    OCTAVO_UNROLL for (int part = 0; part < 4; ++part) {
      const int half = part / 2, parity = part % 2;
      Words lines[2][3];
      OCTAVO_UNROLL for (int x = 0; x < 3; ++x) {
        // The power of the point 2 comes free with the widening.
        const auto tap = [&](int y) OCTAVO_INLINE_LAMBDA {
          const __m256i bytes = load_register(packed + (3 * y + x) * tap_bytes + (2 * quad + half) * 32);
          return Words(widen_weights(bytes, parity, kPass == 2 ? 1 << y : 1));
        };
        lines[0][x] = kPass == 0 ? tap(0) : tap(0) + tap(2) + tap(1);
        lines[1][x] = kPass == 0 ? tap(2) : tap(0) + tap(2) - tap(1);
      }
      OCTAVO_UNROLL for (int i = 0; i < 2; ++i) {
        Words points[kPoints];
        transform_taps(lines[i], points);
        OCTAVO_UNROLL for (int j = 0; j < kPoints; ++j) wide[i * kPoints + j].steps[quad][parity][half] =
            __m256i(points[j]);
      }
    }
  }
}

// From one tile's sums at each point, which are `point_stride` apart, to its results in their lines.
OCTAVO_INLINE void recover_tile(const int32_t* sums, int64_t point_stride, int32_t* results,
                                int64_t line_stride) {
  constexpr uint32_t kInverseOfNine = 0x38E38E39;
  for (int half = 0; half < kPanelWidth; half += 8) {
    Wrapping by_line[kTileSide][kPoints];  // [x][vertical point]
    OCTAVO_UNROLL for (int i = 0; i < kPoints; ++i) {
      Wrapping points[kPoints], line[kTileSide];
      OCTAVO_UNROLL for (int j = 0; j < kPoints; ++j) points[j] =
          Wrapping(load_register(sums + (i * kPoints + j) * point_stride + half));
      transform_sums(points, line);
      OCTAVO_UNROLL for (int x = 0; x < kTileSide; ++x) by_line[x][i] = line[x];
    }
    OCTAVO_UNROLL for (int x = 0; x < kTileSide; ++x) {
      Wrapping column[kTileSide];
      transform_sums(by_line[x], column);
      OCTAVO_UNROLL for (int y = 0; y < kTileSide; ++y) {
        store_register(
            results + y * line_stride + x * kPanelWidth + half,
            _mm256_srai_epi32(__m256i(column[y] * kInverseOfNine), kResultShifts[y] + kResultShifts[x]));
      }
    }
  }
}

void convolve_tiles(const ImageProduct& product, const ImagePlan& plan, int64_t block, int64_t panel) {
  const Tiles tiles(product);
  const TileScratch scratch(product.scratch, product.channels);
  const int64_t first = tiles.first_of(block, plan), count = tiles.first_of(block + 1, plan) - first;
  const int64_t chunks = product.channels / kChunk, depth = 9 * product.channels;
  const int64_t point_stride = count * kPanelWidth;
  const std::byte* packed = product.weights + panel_offset(depth, panel);
  const std::byte* next_panel = packed + panel_bytes(depth);
  const uint8_t* pixels = scratch.pixels;
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto transform = pass == 0   ? transform_weights<0>
                           : pass == 1 ? transform_weights<1>
                                       : transform_weights<2>;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      alignas(64) WideWeights wide[kPassPoints];
      transform(packed + chunk * 2 * kBlockBytes, panel_bytes(product.channels), wide);
      for (int point = 0; point < kPassPoints; ++point, pixels += count * kWideRowBytes, next_panel += 128) {
        __builtin_prefetch(next_panel, 0, 2), __builtin_prefetch(next_panel + 64, 0, 2);
        multiply_wide_rows(pixels, count, wide[point], kChunk / 4, chunk > 0,
                           scratch.sums + (pass * kPassPoints + point) * point_stride);
      }
    }
  }

  // The epilogue takes pixels that follow each other, so it gets the tiles of one line at a time.
  const int64_t height = product.down.output, width = product.across.output;
  for (int64_t tile = 0, run; tile < count; tile += run) {
    const int64_t line = (first + tile) / tiles.across, place = (first + tile) % tiles.across;
    const int64_t sample = line / tiles.down, top = line % tiles.down * kTileSide, left = place * kTileSide;
    run = least(count - tile, tiles.across - place);
    const int64_t line_stride = run * kTileSide * kPanelWidth;
    for (int64_t at = 0; at < run; ++at) {
      recover_tile(scratch.sums + (tile + at) * kPanelWidth, point_stride,
                   scratch.results + at * kTileSide * kPanelWidth, line_stride);
    }
    const Product pixels_of_sample = sample_product(product, sample);
    for (int64_t y = top; y < least(height, top + kTileSide); ++y) {
      finish_pixels<true>(pixels_of_sample, panel * kPanelWidth, (sample * height + y) * width + left,
                          least(run * kTileSide, width - left), scratch.results + (y - top) * line_stride);
    }
  }
}
