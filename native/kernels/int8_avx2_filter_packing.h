// Packs weights for int8_avx2_filters.h, which explains blocks, lanes and limits.
#pragma once

// For a chunk of weights' magnitudes, a word for each halved lane, with the sum of its squares.
OCTAVO_INLINE __m256i halved_squares(__m256i magnitudes) {
  const __m256i first = _mm256_unpacklo_epi8(magnitudes, _mm256_setzero_si256()),
                second = _mm256_unpackhi_epi8(magnitudes, _mm256_setzero_si256());
  const __m256i a = _mm256_madd_epi16(first, first), b = _mm256_madd_epi16(second, second);
  return _mm256_add_epi32(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
}

OCTAVO_INLINE __m256i whole_lanes(__m256i halved) {
  return _mm256_add_epi32(halved, _mm256_shuffle_epi32(halved, 0x4E));
}

// For each way, the largest sums of squares that any column has in the lanes of one chunk.
struct LongestLanes {
  __m256i plain, halved, centred;
};

void write_limits(__m256i longest, uint16_t (&limits)[kChunk / 2]) {
  int32_t squares[8];
  store_register(squares, longest);
  for (int i = 0; i < kChunk / 2; ++i) {
    const int64_t limit = int64_t{32767} * 32767 / 4 / most(1, squares[i / 4 * 2 + i % 2]);
    limits[i] = static_cast<uint16_t>(least<int64_t>(limit, UINT16_MAX - 1));  // a saturated sum is past it
  }
}

// Takes a column into `longest`, and returns the larger of the sums of its weights of each sign.
int64_t measure_column(const int8_t* weights, int64_t chunks, LongestLanes* longest) {
  const __m256i zero = _mm256_setzero_si256();
  __m256i sums_above = zero, sums_below = zero;
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const __m256i values = load_register(weights + chunk * kChunk);
    const __m256i above = _mm256_max_epi8(values, zero), below = _mm256_sub_epi8(above, values);
    const __m256i squares_above = halved_squares(above), squares_below = halved_squares(below);
    LongestLanes& lanes = longest[chunk];
    lanes.plain = _mm256_max_epi32(lanes.plain,
                                   _mm256_max_epi32(whole_lanes(squares_above), whole_lanes(squares_below)));
    lanes.halved = _mm256_max_epi32(lanes.halved, _mm256_max_epi32(squares_above, squares_below));
    lanes.centred =
        _mm256_max_epi32(lanes.centred, whole_lanes(_mm256_add_epi32(squares_above, squares_below)));
    sums_above += _mm256_sad_epu8(above, zero), sums_below += _mm256_sad_epu8(below, zero);
  }
  const auto total = [](__m256i sums) { return sums[0] + sums[1] + sums[2] + sums[3]; };
  return most(total(sums_above), total(sums_below));
}

size_t pack(const Matrix& matrix, Buffer& packed) {
  const int64_t columns = matrix.columns, depth = matrix.depth;
  const int64_t chunks = divide_up(depth, kChunk), padded = chunks * kChunk;
  const size_t bytes = panel_offset(depth, divide_up(columns, kPanelWidth));
  std::byte* base = packed.reserve(bytes);
  Buffer work;
  const size_t work_bytes = chunks * sizeof(LongestLanes) + kPanelWidth * padded;
  auto* longest = static_cast<LongestLanes*>(std::memset(work.reserve(work_bytes), 0, work_bytes));
  auto* panel = reinterpret_cast<int8_t*>(longest + chunks);

  int64_t largest_sum = 0;
  std::byte* to = base + panel_offset(depth, 0);
  for (int64_t first = 0; first < columns; first += kPanelWidth) {
    for (int64_t i = 0; i < kPanelWidth; ++i) {
      int8_t* column = panel + i * padded;
      first + i < columns
          ? std::memcpy(column, static_cast<const int8_t*>(matrix.values) + (first + i) * depth, depth)
          : std::memset(column, 0, depth);
      largest_sum = most(largest_sum, 255 * measure_column(column, chunks, longest));
    }
    for (int64_t k = 0; k < round_up(depth, kBlock); k += 4) {
      OCTAVO_UNROLL for (int i = 0; i < kPanelWidth; ++i, to += 4) std::memcpy(to, panel + i * padded + k, 4);
    }
  }
  std::memset(base, 0, panel_offset(depth, 0));
  reinterpret_cast<Header*>(base)->largest_sum = largest_sum;
  auto* limits = reinterpret_cast<Limits*>(base + sizeof(Header));
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    write_limits(longest[chunk].plain, limits[chunk].plain);
    write_limits(longest[chunk].halved, limits[chunk].halved);
    write_limits(longest[chunk].centred, limits[chunk].centred);
  }
  return bytes;
}
