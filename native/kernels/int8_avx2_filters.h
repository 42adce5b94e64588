// A convolution's int8 weights for AVX2, and their product with rows of pixels.
//
// vpmaddubsw does twice the work of vpmaddwd, but its sums have 16 bits. int8_avx2_product.h makes room in
// them by changing the weights, which costs something for each row and panel. Convolutions are often too
// shallow to bear that, so here the weights stay as they are, and all of the care goes to the rows.
//
// A *block* is 16 steps of depth, and a *lane* the 8 of them that meet in one 16-bit sum (steps 0, 1, 4, 5,
// ... or the rest). By Cauchy-Schwarz that sum fits if the lengths of the codes and of the weights multiply
// to at most 32767, so packing notes how long each lane of codes may be. A block that is longer is cut into
// parts, and the extra ones, the *spills*, run as further rows. Each block of rows takes one of these ways:
//
//   - *plain*, if its zero points are 0, as after a ReLU. Only weights of one sign can then add up.
//   - *halved*, the same with lanes of 4 steps, if the codes are large.
//   - *short runs* or *long runs* of the codes that are not zero, if those are few.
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
constexpr int64_t kPanelsAtOnce = 4;  // in one task, which then fills whole cache lines of the result

// Cycles for 10,000 multiply-adds in the plain way, against which the others are weighed.
constexpr int64_t kPlainCost = 250;

// For each 16-bit element of a chunk, the most that a quarter of its lane's squares may add up to.
struct alignas(32) Limits {
  uint16_t plain[kChunk / 2], halved[kChunk / 2], centred[kChunk / 2];
};

// The packed matrix is this, Limits for each chunk, and then panels of 16 words for each four steps of depth.
struct alignas(64) Header {
  int64_t largest_sum;  // in magnitude, of any column with any codes
};

constexpr int64_t panel_bytes(int64_t depth) { return round_up(depth, kBlock) * kPanelWidth; }
constexpr int64_t panel_offset(int64_t depth, int64_t panel) {
  return round_up(sizeof(Header) + divide_up(depth, kChunk) * sizeof(Limits), 64) +
         panel * panel_bytes(depth);
}

// clang-format off
#include "kernels/int8_avx2_filter_packing.h"
#include "kernels/int8_avx2_nonzero.h"
#include "kernels/int8_avx2_wide.h"
#include "kernels/int8_avx2_filter_rows.h"
// clang-format on

// One block of a panel, held in registers while the rows stream past.
template <Way kWay>
struct BlockWeights {
  __m256i quads[4][2];

  OCTAVO_INLINE explicit BlockWeights(const std::byte* packed) {
    OCTAVO_UNROLL for (int i = 0; i < 8; ++i) {
      const __m256i weights = load_register(packed + i * 32);
      quads[i / 2][i % 2] = kWay == Way::centred ? weights ^ _mm256_set1_epi8(-128) : weights;
    }
  }

  template <bool kAdds>
  OCTAVO_INLINE void multiply(const uint8_t* codes, const void* starts, __m256i ones, int32_t* sums) const {
    constexpr int kLaneQuads = kWay == Way::halved ? 2 : 4;
    Ints total = kAdds ? load(sums) : splat(0);
    OCTAVO_UNROLL for (int first = 0; first < 4; first += kLaneQuads) {
      __m256i lanes[2] = {};
      if constexpr (kWay == Way::centred) lanes[0] = lanes[1] = _mm256_set1_epi32(read<int32_t>(starts));
      OCTAVO_UNROLL for (int quad = first; quad < first + kLaneQuads; ++quad) {
        const __m256i word = _mm256_set1_epi32(read<int32_t>(codes + 4 * quad));
        OCTAVO_UNROLL for (int half = 0; half < 2; ++half) {
          const __m256i pairs = kWay == Way::centred ? _mm256_maddubs_epi16(quads[quad][half], word)
                                                     : _mm256_maddubs_epi16(word, quads[quad][half]);
          lanes[half] = _mm256_add_epi16(lanes[half], pairs);
          asm("" : "+x"(lanes[half]));  // keeps the order, which needs no more registers than there are
        }
      }
      total = total + Ints{_mm256_madd_epi16(lanes[0], ones), _mm256_madd_epi16(lanes[1], ones)};
    }
    store(sums, total);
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
  const int64_t rows = product.row_count, depth = product.depth, first = part * kPanelsAtOnce;
  const int64_t panels = least(kPanelsAtOnce, divide_up(product.columns, kPanelWidth) - first);
  const std::byte* packed = product.weights + panel_offset(depth, first);
  alignas(64) int32_t sums[kPanelsAtOnce * kSumsStride];
  if (way == Way::short_runs || way == Way::long_runs) {
    (way == Way::long_runs ? multiply_nonzero<kLongRun>
                           : multiply_nonzero<kShortRun>)(packed, depth, panels, prepared.spans, rows, sums);
    for (int64_t panel = 0; panel < panels; ++panel)
      finish_pixels<true>(product, (first + panel) * kPanelWidth, 0, rows, sums + panel * kSumsStride);
    return;
  }
  const auto multiply_panel = way == Way::plain     ? multiply_bytes<Way::plain>
                              : way == Way::halved  ? multiply_bytes<Way::halved>
                              : way == Way::centred ? multiply_bytes<Way::centred>
                                                    : multiply_wide;
  for (int64_t panel = 0; panel < panels; ++panel) {
    multiply_panel(packed + panel * panel_bytes(depth), depth, prepared, rows, sums);
    finish_pixels<true>(product, (first + panel) * kPanelWidth, 0, rows, sums);
  }
}

int64_t count_skipped_codes(const Product& product) {
  const Way way = PreparedRows(product.scratch, product.depth).summary->way;
  int64_t pairs = 0;
  for (int64_t row = 0; row < product.row_count && (way == Way::short_runs || way == Way::long_runs); ++row) {
    const uint8_t* codes = row_codes(product, row);
    for (int64_t k = 0; k + 1 < product.depth; k += 2) pairs += !codes[k] && !codes[k + 1];
  }
  return 2 * pairs;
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
     filters::multiply, filters::count_skipped_codes},
    {filters::plan_tiles, filters::transform_tiles, filters::convolve_tiles}};
