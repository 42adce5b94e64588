// A convolution's int8 weights for AVX2, and their product with rows of pixels.
//
// vpmaddubsw does twice the work of vpmaddwd, but its sums have 16 bits. int8_avx2_product.h makes room in
// them by changing the weights, which costs something for each row and panel. Convolutions are often too
// shallow to bear that, so here the weights stay as they are, and all of the care goes to the rows.
//
// A *block* is 16 steps of depth, and a *lane* the 8 of them that meet in one 16-bit sum (steps 0, 1, 4, 5,
// ... or the rest). By Cauchy-Schwarz that sum fits if the lengths of the codes and of the weights multiply
// to at most 32767, so packing notes how long each lane of codes may be. A block that is longer is cut into
// parts, and the extra ones, the *spills*, run as further rows. Each block of rows takes one of three ways:
//
//   - *plain*, if its zero points are 0, as after a ReLU. Only weights of one sign can then add up.
//   - *centred*: codes less their zero point are the signed bytes, and weights plus 128 the unsigned ones. A
//     lane starts at -128 * (its codes' sum), and two neighbouring codes must sum to at most 128.
//   - *wide*, in 16 bits with vpmaddwd, where spills would cost more.
//
// All give the exact sum for any input.
#pragma once

namespace filters {

constexpr int64_t kBlock = 16, kBlockBytes = kBlock * kPanelWidth;
constexpr int64_t kChunk = 32;  // steps of depth in one register of codes
constexpr int64_t kMostRows = 64;
constexpr int64_t kPanelsAtOnce = 4;  // so that a task fills whole cache lines of the result

// For each 16-bit element of a chunk, the most that a quarter of its lane's squares may add up to.
struct Limits {
  uint16_t plain[kChunk / 2], centred[kChunk / 2];
};

// The packed matrix is this, Limits for each chunk, and then panels of 16 words for each four steps of depth.
struct alignas(64) Header {
  int64_t largest_sum;  // in magnitude, of any column with any codes
};

constexpr int64_t panel_bytes(int64_t depth) { return round_up(depth, kBlock) * kPanelWidth; }
constexpr int64_t panel_offset(int64_t depth, int64_t panel) {
  return sizeof(Header) + divide_up(depth, kChunk) * sizeof(Limits) + panel * panel_bytes(depth);
}

#include "kernels/int8_avx2_filter_packing.h"
#include "kernels/int8_avx2_wide.h"

enum class Way { plain, centred, wide };

// The bytes that a chunk of a row takes: its codes, and then its lanes' starts or the rest of its wide codes.
constexpr int64_t record_bytes(Way way) { return way == Way::plain ? kChunk : 2 * kChunk; }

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
  size_t bytes;

  PreparedRows(std::byte* base, int64_t depth) {
    constexpr int64_t kMostParts = 32;  // of one chunk
    const int64_t chunks = divide_up(depth, kChunk);
    Carver carver{base};
    summary = carver.take<Summary>(1);
    records = carver.take<uint8_t>(chunks * chunk_stride(Way::wide, kMostRows));
    faults = carver.take<Fault>(chunks * kMostRows);
    spills =
        carver.take<Spill>(2 * chunks * kMostRows + kMostParts);  // one for each block is past any budget
    bytes = carver.used;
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
  squares = _mm256_adds_epu16(squares, _mm256_shuffle_epi32(squares, 0x4E));
  squares = _mm256_adds_epu16(squares, _mm256_shuffle_epi32(squares, 0xB1));
  const __m256i too_long =
      _mm256_subs_epu16(squares, load_register(kWay == Way::plain ? limits.plain : limits.centred));
  if constexpr (kWay == Way::plain) return {magnitudes, zero, too_long};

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

// The number of spills at which the wide way becomes the faster, from counts of vector instructions.
int64_t spill_budget(Way way, const Product& product) {
  const int64_t panels = divide_up(product.columns, kPanelWidth);
  const int64_t checking = way == Way::plain ? 4 : 10, multiplying = way == Way::plain ? 20 : 22;
  const int64_t wide = divide_up(product.depth, 4) * panels * 9,
                narrow = divide_up(product.depth, kBlock) * (checking + panels * multiplying);
  return product.row_count * (wide - narrow) / (80 + panels * 24);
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
    const __m256i zero_point = kWay == Way::plain ? _mm256_setzero_si256() : zero_point_of(product, row);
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
  bool is_plain = true;
  for (int64_t row = 0; row < (product.rows.scale_stride ? product.row_count : 1); ++row)
    is_plain &= row_scale(product, row).zero_point == 0;
  if (!(is_plain ? prepare_bytes<Way::plain> : prepare_bytes<Way::centred>)(product, prepared))
    prepare_wide(product, prepared);
}

// One block of a panel, held in registers while the rows stream past.
template <Way kWay>
struct BlockWeights {
  __m256i quads[4][2];

  OCTAVO_INLINE explicit BlockWeights(const std::byte* packed) {
    OCTAVO_UNROLL for (int i = 0; i < 8; ++i) {
      const __m256i weights = load_register(packed + i * 32);
      quads[i / 2][i % 2] = kWay == Way::plain ? weights : weights ^ _mm256_set1_epi8(-128);
    }
  }

  template <bool kAdds>
  OCTAVO_INLINE void multiply(const uint8_t* codes, const void* starts, __m256i ones, int32_t* sums) const {
    __m256i lanes[2] = {};
    if constexpr (kWay == Way::centred) lanes[0] = lanes[1] = _mm256_set1_epi32(read<int32_t>(starts));
    OCTAVO_UNROLL for (int quad = 0; quad < 4; ++quad) {
      const __m256i word = _mm256_set1_epi32(read<int32_t>(codes + 4 * quad));
      OCTAVO_UNROLL for (int half = 0; half < 2; ++half) {
        const __m256i pairs = kWay == Way::plain ? _mm256_maddubs_epi16(word, quads[quad][half])
                                                 : _mm256_maddubs_epi16(quads[quad][half], word);
        lanes[half] = _mm256_add_epi16(lanes[half], pairs);
        asm("" : "+x"(lanes[half]));  // keeps the order, which needs no more registers than there are
      }
    }
    OCTAVO_UNROLL for (int half = 0; half < 2; ++half) {
      const __m256i wide = _mm256_madd_epi16(lanes[half], ones);
      store_register(sums + 8 * half, kAdds ? _mm256_add_epi32(wide, load_register(sums + 8 * half)) : wide);
    }
  }
};

OCTAVO_INLINE void fetch_later_weights(const std::byte* packed, int64_t bytes) {
  constexpr int64_t kFetchAhead = 4096;
  OCTAVO_UNROLL for (int64_t line = 0; line < bytes; line += 64)
      __builtin_prefetch(packed + kFetchAhead + line, 0, 2);
}

template <Way kWay>
OCTAVO_NOINLINE void multiply_bytes(const std::byte* packed, int64_t depth, const PreparedRows& prepared,
                                    int64_t rows, int32_t* sums) {
  const __m256i ones = _mm256_set1_epi16(1);
  const int64_t stride = chunk_stride(kWay, rows), blocks = divide_up(depth, kBlock);
  const uint8_t* records = prepared.records;
  const auto multiply_block = [&](int64_t block, auto adds) OCTAVO_INLINE_LAMBDA {
    fetch_later_weights(packed + block * kBlockBytes, kBlockBytes);
    const BlockWeights<kWay> weights(packed + block * kBlockBytes);
    const uint8_t* codes = records + (block >> 1) * stride + (block & 1) * kBlock;
    _Pragma("GCC unroll 4") for (int64_t row = 0; row < rows; ++row, codes += record_bytes(kWay)) {
      weights.template multiply<adds.value>(codes, codes + kChunk, ones, sums + row * kPanelWidth);
    }
  };
  multiply_block(0, std::false_type{});
  for (int64_t block = 1; block < blocks; ++block) multiply_block(block, std::true_type{});
  for (const Spill *spill = prepared.spills, *end = spill + prepared.summary->spill_count; spill < end;
       ++spill) {
    BlockWeights<kWay>(packed + spill->block * kBlockBytes)
        .template multiply<true>(spill->codes, &spill->starts, ones, sums + spill->row * kPanelWidth);
  }
}

void multiply_wide(const std::byte* packed, int64_t depth, const PreparedRows& prepared, int64_t rows,
                   int32_t* sums) {
  for (int64_t chunk = 0; chunk * kChunk < depth; ++chunk, packed += 2 * kBlockBytes) {
    const int64_t quads = divide_up(least(kChunk, depth - chunk * kChunk), 4);
    fetch_later_weights(packed, 2 * kBlockBytes);
    WideWeights wide;
    for (int64_t quad = 0; quad < quads; ++quad) {
      OCTAVO_UNROLL for (int i = 0; i < 4; ++i) wide.steps[quad][i / 2][i % 2] =
          widen_weights(load_register(packed + (2 * quad + i % 2) * 32), i / 2, 1);
    }
    multiply_wide_rows(prepared.records + chunk * chunk_stride(Way::wide, rows), rows, wide, quads, chunk > 0,
                       sums);
  }
}

void multiply(const Product& product, int64_t part) {
  const PreparedRows prepared(product.scratch, product.depth);
  const Way way = prepared.summary->way;
  const auto multiply_panel = way == Way::plain     ? multiply_bytes<Way::plain>
                              : way == Way::centred ? multiply_bytes<Way::centred>
                                                    : multiply_wide;
  const int64_t rows = product.row_count, first = part * kPanelsAtOnce;
  const int64_t panels = least(kPanelsAtOnce, divide_up(product.columns, kPanelWidth) - first);
  alignas(64) int32_t sums[kMostRows * kPanelWidth];
  for (int64_t panel = first; panel < first + panels; ++panel) {
    multiply_panel(product.weights + panel_offset(product.depth, panel), product.depth, prepared, rows, sums);
    finish_pixels<true>(product, panel * kPanelWidth, 0, rows, sums);
  }
}

size_t scratch_bytes(int64_t depth) { return PreparedRows(nullptr, depth).bytes; }

#include "kernels/int8_avx2_winograd.h"

}  // namespace filters

#define OCTAVO_OWN_FILTER_FORMAT
constexpr WeightFormat kFilterFormat = {
    "int8 filters",
    8,
    0,
    kMaxInt8Depth,
    filters::pack,
    {filters::kPanelsAtOnce * kPanelWidth, 1, filters::kMostRows, filters::scratch_bytes, filters::prepare,
     filters::multiply},
    {filters::plan_tiles, filters::transform_tiles, filters::convolve_tiles}};
