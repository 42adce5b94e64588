// Chooses the way for a block of rows, and lays them out for it. int8_avx2_filters.h explains the ways.
#pragma once

enum class Way { plain, halved, centred, wide, short_runs, long_runs };

// The bytes that a chunk of a row takes: its codes, and then its lanes' starts or the rest of its wide codes.
constexpr int64_t record_bytes(Way way) { return way < Way::centred ? kChunk : 2 * kChunk; }

// An odd number of cache lines, so that a row's chunks do not fight over one set.
constexpr int64_t chunk_stride(Way way, int64_t rows) {
  return (divide_up(rows * record_bytes(way), 64) | 1) * 64;
}

struct Spill {
  uint8_t codes[kBlock];
  int32_t starts, block, row;
};

// A chunk of a row with a block that is too long.
struct Fault {
  uint16_t row, chunk;
  uint32_t fits;  // a bit for each byte
};

struct PreparedRows {
  struct Summary {
    Way way;
    int64_t spill_count;
  }* summary;
  uint8_t* records;  // [chunk][row]
  Fault* faults;
  Spill* spills;
  SpanEntries* spans;  // in place of the last three
  size_t bytes;

  PreparedRows(std::byte* base, int64_t depth) {
    constexpr int64_t kMostParts = 32;  // of one chunk
    const int64_t chunks = divide_up(depth, kChunk);
    Carver carver{base};
    summary = carver.take<Summary>(1);
    Carver other = carver;
    spans = other.take<SpanEntries>(divide_up(depth, kSpan));
    records = carver.take<uint8_t>(chunks * chunk_stride(Way::wide, kMostRows));
    faults = carver.take<Fault>(chunks * kMostRows);
    spills =
        carver.take<Spill>(2 * chunks * kMostRows + kMostParts);  // one for each block is past any budget
    bytes = most(carver.used, other.used);
  }
};

// A row is only sure to be readable to the end of its last block. Anything past the depth meets zero weights.
OCTAVO_INLINE __m256i load_chunk(const uint8_t* row, int64_t chunk, int64_t depth, __m256i zero_point) {
  const uint8_t* from = row + chunk * kChunk;
  if (chunk * kChunk + kBlock < depth) return load_register(from);
  return _mm256_inserti128_si256(zero_point, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)), 0);
}

// Codes as their distances from the zero point, and bytes with the signs of those.
template <Way kWay>
struct Distances {
  __m256i magnitudes, signs;

  OCTAVO_INLINE Distances(__m256i codes, __m256i zero_point) : magnitudes(codes), signs(codes) {
    if constexpr (kWay == Way::centred) {
      const __m256i top = _mm256_set1_epi8(-128);
      magnitudes = _mm256_subs_epu8(codes, zero_point) | _mm256_subs_epu8(zero_point, codes);
      signs = _mm256_subs_epi8(codes ^ top, zero_point ^ top);
    }
  }
};

// Two blocks as the product reads them. `excess` is not zero in the half of one that does not fit.
struct Checked {
  __m256i codes, starts, excess;
};

template <Way kWay>
OCTAVO_INLINE Checked check(__m256i magnitudes, __m256i signs, const Limits& limits) {
  const __m256i zero = _mm256_setzero_si256();
  const __m256i quarters = _mm256_avg_epu8(_mm256_avg_epu8(magnitudes, zero), zero);  // rounded up
  __m256i squares = _mm256_maddubs_epi16(magnitudes, quarters);
  squares = _mm256_adds_epu16(squares, _mm256_shuffle_epi32(squares, 0xB1));
  if constexpr (kWay != Way::halved)
    squares = _mm256_adds_epu16(squares, _mm256_shuffle_epi32(squares, 0x4E));
  const uint16_t* limit = kWay == Way::plain    ? limits.plain
                          : kWay == Way::halved ? limits.halved
                                                : limits.centred;
  const __m256i too_long = _mm256_subs_epu16(squares, load_register(limit));
  if constexpr (kWay != Way::centred) return {magnitudes, zero, too_long};

  const __m256i codes = _mm256_sign_epi8(magnitudes, signs);
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), codes);
  const __m256i too_large = _mm256_subs_epu16(_mm256_abs_epi16(pairs), _mm256_set1_epi16(128)) |
                            (magnitudes & _mm256_set1_epi8(-128));
  __m256i sums = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0x4E));
  sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xB1));
  return {codes, _mm256_mullo_epi16(sums, _mm256_set1_epi16(-128)), too_long | too_large};
}

template <Way kWay>
OCTAVO_INLINE void store_record(uint8_t* record, const Checked& checked) {
  store_register(record, checked.codes);
  if constexpr (kWay == Way::centred) store_register(record + kChunk, checked.starts);
}

OCTAVO_INLINE uint32_t zero_bytes(__m256i a) {
  return static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_cmpeq_epi8(a, _mm256_setzero_si256())));
}

OCTAVO_INLINE __m256i zero_point_of(const Product& product, int64_t row) {
  return _mm256_set1_epi8(static_cast<char>(row_scale(product, row).zero_point));
}

// Halves one block of a chunk until it fits. That part stays in the record, and the rest become spills.
template <Way kWay, int kHalf>
OCTAVO_INLINE Spill* cut_block(const Distances<kWay>& distances, const Limits& limits, Fault fault,
                               uint8_t* record, Spill* next) {
  const auto half_of = [](__m256i a) OCTAVO_INLINE_LAMBDA { return _mm256_extracti128_si256(a, kHalf); };
  const auto is_zero = [&](__m256i a)
                           OCTAVO_INLINE_LAMBDA { return _mm_testz_si128(half_of(a), half_of(a)); };
  const auto put = [&](const Checked& part, uint8_t* codes, void* starts) OCTAVO_INLINE_LAMBDA {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(codes), half_of(part.codes));
    const int32_t word = _mm_cvtsi128_si32(half_of(part.starts));
    if constexpr (kWay == Way::centred) std::memcpy(starts, &word, sizeof word);
  };
  __m256i piece = distances.magnitudes;
  Checked first;
  do {
    piece = _mm256_avg_epu8(piece, _mm256_setzero_si256());
    first = check<kWay>(piece, distances.signs, limits);
  } while (!is_zero(first.excess));
  put(first, record + kHalf * kBlock, record + kChunk + kHalf * kBlock);
  for (__m256i rest = _mm256_sub_epi8(distances.magnitudes, piece); !is_zero(rest);
       rest = _mm256_subs_epu8(rest, piece), ++next) {
    put(check<kWay>(_mm256_min_epu8(rest, piece), distances.signs, limits), next->codes, &next->starts);
    next->block = 2 * fault.chunk + kHalf, next->row = fault.row;
  }
  return next;
}

// The number of spills at which the next way becomes the faster, from counts of vector instructions.
int64_t spill_budget(Way way, const Product& product) {
  const int64_t panels = divide_up(product.columns, kPanelWidth), blocks = divide_up(product.depth, kBlock);
  const int64_t plain = blocks * (4 + panels * 20), halved = blocks * (4 + panels * 23),
                centred = blocks * (10 + panels * 22), wide = divide_up(product.depth, 4) * panels * 9;
  const int64_t saved =
      way == Way::plain ? least(halved, wide) - plain : wide - (way == Way::halved ? halved : centred);
  return product.row_count * saved / (80 + panels * 26);
}

// False if there would be too many spills.
template <Way kWay>
bool prepare_bytes(const Product& product, const PreparedRows& prepared) {
  const int64_t rows = product.row_count, depth = product.depth, chunks = divide_up(depth, kChunk);
  const int64_t stride = chunk_stride(kWay, rows), budget = spill_budget(kWay, product);
  const auto* limits = reinterpret_cast<const Limits*>(product.weights + sizeof(Header));
  if (budget <= 0) return false;
  // Faults are listed with no branch, since none could be predicted.
  Fault* end = prepared.faults;
  for (int64_t row = 0; row < rows; ++row) {
    const uint8_t* codes = row_codes(product, row);
    const __m256i zero_point = kWay == Way::centred ? zero_point_of(product, row) : _mm256_setzero_si256();
    uint8_t* record = prepared.records + row * record_bytes(kWay);
    for (int64_t chunk = 0; chunk < chunks; ++chunk, record += stride) {
      const Distances<kWay> distances(load_chunk(codes, chunk, depth, zero_point), zero_point);
      const Checked checked = check<kWay>(distances.magnitudes, distances.signs, limits[chunk]);
      store_record<kWay>(record, checked);
      const uint32_t fits = zero_bytes(checked.excess);
      *end = {static_cast<uint16_t>(row), static_cast<uint16_t>(chunk), fits};
      end += fits != UINT32_MAX;
    }
    constexpr int64_t kRowsOfGrace = 8;
    if ((end - prepared.faults) * rows > budget * (row + kRowsOfGrace)) return false;
  }
  Spill* next = prepared.spills;
  for (const Fault* fault = prepared.faults; fault < end; ++fault) {
    const __m256i zero_point = zero_point_of(product, fault->row);
    const Distances<kWay> distances(
        load_chunk(row_codes(product, fault->row), fault->chunk, depth, zero_point), zero_point);
    uint8_t* record = prepared.records + fault->chunk * stride + fault->row * record_bytes(kWay);
    if (~fault->fits & 0xFFFF)
      next = cut_block<kWay, 0>(distances, limits[fault->chunk], *fault, record, next);
    if (~fault->fits >> 16) next = cut_block<kWay, 1>(distances, limits[fault->chunk], *fault, record, next);
    if (next - prepared.spills > budget) return false;
  }
  *prepared.summary = {kWay, next - prepared.spills};
  return true;
}

void prepare_wide(const Product& product, const PreparedRows& prepared) {
  const int64_t rows = product.row_count, depth = product.depth, chunks = divide_up(depth, kChunk);
  const int64_t stride = chunk_stride(Way::wide, rows);
  for (int64_t row = 0; row < rows; ++row) {
    const uint8_t* codes = row_codes(product, row);
    const __m256i zero_point = _mm256_set1_epi16(static_cast<int16_t>(row_scale(product, row).zero_point));
    uint8_t* record = prepared.records + row * kWideRowBytes;
    for (int64_t chunk = 0; chunk < chunks; ++chunk, record += stride) {
      const __m256i bytes = load_chunk(codes, chunk, depth, zero_point);
      store_register(record, _mm256_sub_epi16(widen_codes(bytes, 0), zero_point));
      store_register(record + kChunk, _mm256_sub_epi16(widen_codes(bytes, 1), zero_point));
    }
  }
  *prepared.summary = {Way::wide, 0};
}

void prepare(const Product& product) {
  const PreparedRows prepared(product.scratch, product.depth);
  bool has_zero_points = false;
  for (int64_t row = 0; row < (product.rows.scale_stride ? product.row_count : 1); ++row)
    has_zero_points |= row_scale(product, row).zero_point != 0;
  if (has_zero_points) {
    if (!prepare_bytes<Way::centred>(product, prepared)) prepare_wide(product, prepared);
    return;
  }
  const NonzeroEstimate nonzero = estimate_nonzero(row_codes(product, 0), product.rows.stride,
                                                   product.row_count, product.depth, product.columns);
  if (nonzero.cost < kPlainCost &&
      (nonzero.takes_long_runs ? list_entries<kLongRun> : list_entries<kShortRun>)(product, prepared.spans)) {
    *prepared.summary = {nonzero.takes_long_runs ? Way::long_runs : Way::short_runs, 0};
  } else if (!prepare_bytes<Way::plain>(product, prepared) &&
             !prepare_bytes<Way::halved>(product, prepared)) {
    prepare_wide(product, prepared);
  }
}
