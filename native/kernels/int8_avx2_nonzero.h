// The way of int8_avx2_filters.h that skips zeros, of which the deep layers after a ReLU have 60% to 90%.
//
// An *entry* is two neighbouring codes of a row that are not both zero. One vpmaddubsw multiplies it by 16
// columns, for which the weights are laid out by pairs in the first cache, a *span* of depth at a time. A
// *run* is four or eight entries whose codes add up to at most 256, so that its sums fit 16 bits with any
// weights. One that has more is cut into parts, as blocks are.
#pragma once

constexpr int64_t kSpan = 256, kSpanPairs = kSpan / 2;
constexpr int kShortRun = 4, kLongRun = 8, kMostRunSum = 256;
constexpr int64_t kSumsStride = (kMostRows + 1) * kPanelWidth;  // between panels, and no multiple of 4 KB

struct PairedWeights {
  __m256i pairs[kSpanPairs][kPanelsAtOnce];  // a word has column i of a panel, and then column i + 8
};

// Runs of one row that follow each other.
struct Stretch {
  uint16_t end, row;
};

// One span of a block of rows: a stretch for each row, filled up with zeros, and then for each cut run.
struct SpanEntries {
  static constexpr int64_t kMostCut = kMostRows * kSpanPairs / 4, kMost = kMostRows * kSpanPairs + kMostCut;

  int64_t stretch_count;
  Stretch stretches[kMostRows + kMostCut / kShortRun];
  alignas(64) uint16_t offsets[kMost];  // in PairedWeights
  uint32_t codes[kMost];                // each twice, to be broadcast
};

// For each set of eight pairs, the shuffle that moves them to the front.
struct Gatherings {
  uint16_t of[256][8] = {};

  constexpr Gatherings() {
    for (int set = 0; set < 256; ++set) {
      int count = 0;
      for (int pair = 0; pair < 8; ++pair) {
        if (set >> pair & 1) of[set][count++] = static_cast<uint16_t>(0x0100 + 0x0202 * pair);
      }
      while (count < 8) of[set][count++] = 0x8080;
    }
  }
};
alignas(64) constexpr Gatherings kGatherings;

OCTAVO_INLINE int nonzero_pairs(__m128i codes) {
  const __m128i zero = _mm_setzero_si128();
  return _mm_movemask_epi8(_mm_packs_epi16(_mm_cmpeq_epi16(codes, zero), zero)) ^ 0xFF;
}

OCTAVO_INLINE int sum_codes(__m128i codes) {
  const __m128i halves = _mm_sad_epu8(codes, _mm_setzero_si128());
  return _mm_cvtsi128_si32(_mm_add_epi32(halves, _mm_unpackhi_epi64(halves, halves)));
}

struct NonzeroEstimate {
  int64_t cost;  // as kPlainCost
  bool takes_long_runs;
};

// Judges by a few of the rows. The numbers of cycles were fitted on Zen 3.
NonzeroEstimate estimate_nonzero(const uint8_t* codes, int64_t stride, int64_t rows, int64_t depth,
                                 int64_t columns) {
  constexpr int64_t kSamples = 5, kLeastSide = 128;
  if (depth < kLeastSide || columns < kLeastSide) return {INT64_MAX, false};  // listing would not pay
  int64_t entries = 0, total = 0;
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    const uint8_t* row = codes + (2 * sample + 1) * rows / (2 * kSamples + 1) * stride;
    for (int64_t k = 0; k < depth; k += kBlock)
      entries += __builtin_popcount(nonzero_pairs(load_half(row + k))),
          total += sum_codes(load_half(row + k));
  }
  // Long runs are cut too often once an entry's codes average 19, and short ones begin to be at 25.
  const bool takes_long_runs = total < entries * 19;
  const int64_t cut = most<int64_t>(0, total - 25 * entries) / 300;
  const int64_t spans = kSamples * divide_up(depth, kSpan),
                parts = divide_up(columns, kPanelsAtOnce * kPanelWidth);
  const int64_t multiplying = entries * (takes_long_runs ? 36 : 40) / 10 + spans * 25 + cut * 30 +
                              kSamples * depth * 3 / least(rows, kMostRows);
  const int64_t listing = kSamples * depth / 4 + spans * 10 + entries / 3 + cut * 40;
  return {(parts * multiplying + listing) * 10000 / (kSamples * depth * columns), takes_long_runs};
}

template <int kRun>
OCTAVO_INLINE __m128i load_run(const uint16_t* entries) {
  return kRun == kLongRun ? load_half(entries) : _mm_loadl_epi64(reinterpret_cast<const __m128i*>(entries));
}

template <int kRun>
OCTAVO_INLINE void store_run(uint32_t* codes, __m128i entries) {
  store_half(codes, _mm_unpacklo_epi16(entries, entries));
  if constexpr (kRun == kLongRun) store_half(codes + 4, _mm_unpackhi_epi16(entries, entries));
}

// Halves the run at `first` until it fits, and makes a stretch of what is left. False if there is no room.
template <int kRun>
OCTAVO_INLINE bool cut_run(__m128i entries, int64_t first, uint16_t row, int64_t cut_start,
                           SpanEntries& span) {
  constexpr int64_t kMostParts = 16;
  int64_t end = span.stretches[span.stretch_count - 1].end;
  if (end - cut_start + kMostParts * kRun > SpanEntries::kMostCut) return false;
  __m128i piece = entries;
  do piece = _mm_avg_epu8(piece, _mm_setzero_si128());
  while (sum_codes(piece) > kMostRunSum);
  store_run<kRun>(span.codes + first, piece);
  for (__m128i rest = _mm_sub_epi8(entries, piece); !_mm_testz_si128(rest, rest);
       rest = _mm_subs_epu8(rest, piece), end += kRun) {
    store_run<kRun>(span.codes + end, _mm_min_epu8(rest, piece));
    std::memcpy(span.offsets + end, span.offsets + first, kRun * sizeof(uint16_t));
  }
  span.stretches[span.stretch_count++] = {static_cast<uint16_t>(end), row};
  return true;
}

// False if too many runs have to be cut.
template <int kRun>
bool list_span(const uint8_t* codes, int64_t stride, int64_t rows, int64_t depth, SpanEntries& span) {
  constexpr int16_t kPairBytes = sizeof(PairedWeights) / kSpanPairs;
  uint16_t entries[kMostRows * kSpanPairs + 8];
  uint8_t row_of[kMostRows * kSpanPairs / kRun];
  int64_t count = 0;
  for (int64_t row = 0; row < rows; ++row, codes += stride) {
    std::memset(row_of + count / kRun, static_cast<int>(row), kSpanPairs / kRun);
    __m128i offsets = _mm_mullo_epi16(_mm_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7), _mm_set1_epi16(kPairBytes));
    for (int64_t k = 0; k < depth; k += kBlock) {
      const __m128i block = load_half(codes + k);
      const int kept = nonzero_pairs(block);
      const __m128i gathering = load_half(kGatherings.of[kept]);
      store_half(entries + count, _mm_shuffle_epi8(block, gathering));
      store_half(span.offsets + count, _mm_shuffle_epi8(offsets, gathering));
      offsets = _mm_add_epi16(offsets, _mm_set1_epi16(8 * kPairBytes));
      count += __builtin_popcount(kept);
    }
    store_half(entries + count, _mm_setzero_si128());
    store_half(span.offsets + count, _mm_setzero_si128());
    count = (count + kRun - 1) & -kRun;
    span.stretches[row] = {static_cast<uint16_t>(count), static_cast<uint16_t>(row)};
  }
  span.stretch_count = rows;

  uint16_t too_large[kMostRows * kSpanPairs / kRun];
  int64_t faults = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    const __m128i run = load_run<kRun>(entries + first);
    store_run<kRun>(span.codes + first, run);
    too_large[faults] = static_cast<uint16_t>(first);
    faults += (kRun == kLongRun ? sum_codes(run)
                                : _mm_cvtsi128_si32(_mm_sad_epu8(run, _mm_setzero_si128()))) > kMostRunSum;
  }
  for (const uint16_t* first = too_large; first < too_large + faults; ++first) {
    if (!cut_run<kRun>(load_run<kRun>(entries + *first), *first, row_of[*first / kRun], count, span))
      return false;
  }
  return true;
}

template <int kRun>
bool list_entries(const Product& product, SpanEntries* spans) {
  for (int64_t first = 0; first < product.depth; first += kSpan) {
    if (!list_span<kRun>(row_codes(product, 0) + first, product.rows.stride, product.row_count,
                         least(kSpan, product.depth - first), *spans++))
      return false;
  }
  return true;
}

OCTAVO_INLINE void pair_weights(const std::byte* packed, int64_t quads, int64_t panel,
                                PairedWeights& paired) {
  for (int64_t quad = 0; quad < quads; ++quad, packed += 64) {
    const __m256i low = load_register(packed), high = load_register(packed + 32);
    paired.pairs[2 * quad][panel] = _mm256_blend_epi16(low, _mm256_slli_epi32(high, 16), 0xAA);
    paired.pairs[2 * quad + 1][panel] = _mm256_blend_epi16(_mm256_srli_epi32(low, 16), high, 0xAA);
  }
}

// Meanwhile it fetches the next span's weights, of which each panel has its own `panel_stride` further on.
template <int kRun>
OCTAVO_NOINLINE void add_span(const SpanEntries& span, const PairedWeights& paired, const std::byte* next,
                              int64_t panel_stride, int64_t rows, int32_t* sums) {
  const std::byte* const next_end = next + kSpan * kPanelWidth;
  const int64_t lines_a_row = divide_up(kSpan * kPanelWidth / 64, rows);
  int64_t at = 0;
  for (const Stretch *stretch = span.stretches, *last = stretch + span.stretch_count; stretch < last;
       ++stretch) {
    for (int64_t line = 0; line < lines_a_row && next < next_end; ++line, next += 64) {
      OCTAVO_UNROLL for (int panel = 0; panel < kPanelsAtOnce; ++panel)
          __builtin_prefetch(next + panel * panel_stride, 0, 2);
    }
    int32_t* row = sums + stretch->row * kPanelWidth;
    Ints totals[kPanelsAtOnce];
    OCTAVO_UNROLL for (int panel = 0; panel < kPanelsAtOnce; ++panel) totals[panel] =
        load(row + panel * kSumsStride);
    for (const int64_t end = stretch->end; at < end; at += kRun) {
      __m256i lanes[kPanelsAtOnce] = {};
      OCTAVO_UNROLL for (int entry = 0; entry < kRun; ++entry) {
        const __m256i codes = _mm256_set1_epi32(static_cast<int32_t>(span.codes[at + entry]));
        const auto* weights = reinterpret_cast<const std::byte*>(&paired) + span.offsets[at + entry];
        asm("" : "+r"(weights));  // on Intel, an address with an index costs one more operation
        OCTAVO_UNROLL for (int panel = 0; panel < kPanelsAtOnce; ++panel) {
          lanes[panel] = _mm256_add_epi16(lanes[panel],
                                          _mm256_maddubs_epi16(codes, load_register(weights + 32 * panel)));
          asm volatile(
              ""
              : "+x"(lanes[panel]));  // keeps the order, which needs no more registers than there are
        }
      }
      OCTAVO_UNROLL for (int panel = 0; panel < kPanelsAtOnce; ++panel) {
        totals[panel].low = dot_register(totals[panel].low, lanes[panel], _mm256_set1_epi32(1));
        asm("vpaddd %1, %0, %0" : "+x"(totals[panel].high) : "x"(_mm256_srai_epi32(lanes[panel], 16)));
      }
    }
    OCTAVO_UNROLL for (int panel = 0; panel < kPanelsAtOnce; ++panel)
        store(row + panel * kSumsStride, totals[panel]);
  }
}

// The sums of up to kPanelsAtOnce panels, kSumsStride apart.
template <int kRun>
void multiply_nonzero(const std::byte* packed, int64_t depth, int64_t panels, const SpanEntries* span,
                      int64_t rows, int32_t* sums) {
  const int64_t stride = panel_bytes(depth);
  for (int64_t panel = 0; panel < kPanelsAtOnce; ++panel)
    std::memset(sums + panel * kSumsStride, 0, rows * kPanelWidth * sizeof(int32_t));
  for (int64_t first = 0; first < depth; first += kSpan, ++span) {
    alignas(64) PairedWeights paired;
    const int64_t quads = round_up(least(kSpan, depth - first), kBlock) / 4;
    for (int64_t panel = 0; panel < kPanelsAtOnce; ++panel)
      pair_weights(packed + least(panel, panels - 1) * stride + first * kPanelWidth, quads, panel, paired);
    const int64_t next = first + kSpan < depth ? (first + kSpan) * kPanelWidth : kPanelsAtOnce * stride;
    add_span<kRun>(*span, paired, packed + next, stride, rows, sums);
  }
}
