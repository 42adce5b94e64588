// Products of 16-bit values, a chunk of depth at a time, for int8_avx2_filters.h.
//
// Bytes are widened where they lie, so a chunk becomes a register of its even steps and one of its odd steps.
#pragma once

constexpr int64_t kWideRowBytes = 2 * kChunk;

struct WideWeights {
  __m256i steps[kChunk / 4][2][2];  // [four steps][even or odd][half of the panel]
};

OCTAVO_INLINE __m256i widen_codes(__m256i bytes, int parity) {
  return parity ? _mm256_srli_epi16(bytes, 8) : bytes & _mm256_set1_epi16(255);
}

OCTAVO_INLINE __m256i widen_weights(__m256i bytes, int parity, int factor) {
  return _mm256_maddubs_epi16(_mm256_set1_epi16(static_cast<int16_t>(factor << 8 * parity)), bytes);
}

template <int Height>
OCTAVO_INLINE void multiply_wide_tile(const uint8_t* rows, const WideWeights& weights, int64_t quads,
                                      bool adds, int32_t* tile) {
  Ints sums[Height];
  if (adds) {
    OCTAVO_UNROLL for (int r = 0; r < Height; ++r) sums[r] = load(tile + r * kPanelWidth);
  } else {
    OCTAVO_UNROLL for (int r = 0; r < Height; ++r) sums[r] = splat(0);
  }
  int64_t quad = 0;
  do {
    OCTAVO_UNROLL for (int parity = 0; parity < 2; ++parity) {
      const Ints step = {weights.steps[quad][parity][0], weights.steps[quad][parity][1]};
      OCTAVO_UNROLL for (int r = 0; r < Height; ++r) sums[r] =
          dot(sums[r], splat(read<int32_t>(rows + r * kWideRowBytes + parity * kChunk + 4 * quad)), step);
    }
  } while (++quad < quads);
  OCTAVO_UNROLL for (int r = 0; r < Height; ++r) store(tile + r * kPanelWidth, sums[r]);
}

// Sets a panel's sums, or with `adds` adds to them. They may wrap around.
OCTAVO_NOINLINE void multiply_wide_rows(const uint8_t* rows, int64_t count, const WideWeights& weights,
                                        int64_t quads, bool adds, int32_t* sums) {
  constexpr int kHeight = 4;
  for (; count >= kHeight + 2;
       count -= kHeight, rows += kHeight * kWideRowBytes, sums += kHeight * kPanelWidth)
    multiply_wide_tile<kHeight>(rows, weights, quads, adds, sums);
  with_count<kHeight + 1>(count, [&](auto height) OCTAVO_INLINE_LAMBDA {
    multiply_wide_tile<height.value>(rows, weights, quads, adds, sums);
  });
}
