// The int8 product for AVX2: exact sums from 16-bit arithmetic.
//
// vpmaddubsw does 32 multiply-adds where vpmaddwd does 16, but it saturates, and widening each of its results
// costs another multiplication. This kernel adds four of them in 16 bits before it widens. A *block* is 16
// steps of depth, and a *lane* the 8 of them that meet in one 16-bit sum (steps 0, 1, 4, 5, ... or the rest).
//
//   - Nothing saturates if each two neighbouring weights sum to at most 128 in magnitude.
//   - Let codes be centred on 128. A lane starts at -128 * (its weights' sum) and may wrap around on the way;
//     it ends as the sum of (code - 128) * weight, which by Cauchy-Schwarz fits 16 bits if the lengths of
//     the two 8-vectors multiply to at most 32767.
//
// Real data nearly always meets those limits, and the rest is made to:
//
//   - Packing takes 64 off a weight until its block is within limits, and notes a *repair* for each time:
//     about one weight in a hundred. Repairs are added up across rows, from a transposed copy of the codes.
//   - Preparing rows halves a block that is too long, and lists the other half as a *spill*, which runs
//     through the same code as one more row.
//
// So any input gives the exact sum, and unusual input is only slower.
#pragma once

constexpr int64_t kBlockDepth = 16, kBlockBytes = kBlockDepth * kPanelWidth;
constexpr int64_t kBlockRows = 64;

constexpr int kWeightSquares = 160 * 160, kCodeSquares = 204 * 204;
static_assert(int64_t{kWeightSquares} * kCodeSquares <= int64_t{32767} * 32767);

// For 32 signed bytes, which are two blocks: non-zero in the half of each that may be past `Squares`.
template <int Squares>
OCTAVO_INLINE __m256i too_long(__m256i values) {
  // -128 is squared as 128 * 127. Three of them are past either limit, so the shortfall is at most 2 * 128.
  const __m256i magnitudes = _mm256_abs_epi8(values);
  __m256i squares = _mm256_maddubs_epi16(magnitudes, _mm256_min_epu8(magnitudes, _mm256_set1_epi8(127)));
  squares = _mm256_adds_epu16(squares, _mm256_shuffle_epi32(squares, 0x4E));
  squares = _mm256_adds_epu16(squares, _mm256_shuffle_epi32(squares, 0xB1));
  return _mm256_subs_epu16(squares, _mm256_set1_epi16(static_cast<int16_t>(Squares - 256)));
}

// Two bits for each 16-bit element that is not zero.
OCTAVO_INLINE uint32_t nonzero_bits(__m256i a) {
  return ~static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_cmpeq_epi16(a, _mm256_setzero_si256())));
}

#include "kernels/int8_avx2_repairs.h"

// The packed matrix is one of these for each panel, and then the panels. Each is its rounds of repairs, and
// then for each block 4 x 16 words of weights.
struct PanelPlace {
  int64_t repairs, rounds, blocks;
};

#include "kernels/int8_avx2_packing.h"

// Half of a block that was too long.
struct Spill {
  uint8_t codes[kBlockDepth];
  int32_t block, row;
};

struct PreparedRows {
  uint8_t* blocks;  // [block][row][16], centred on 128
  int32_t* centres;
  RepairRows repairs;
  Spill* spills;  // in block order, and ended by one with no block
  size_t bytes;

  PreparedRows(std::byte* base, int64_t depth) {
    const int64_t padded = round_up(depth, 2 * kBlockDepth);
    Carver carver{base};
    blocks = carver.take<uint8_t>(padded * kBlockRows);
    repairs.transposed = carver.take<uint8_t>(padded * kBlockRows);
    centres = carver.take<int32_t>(kBlockRows);
    repairs.zero_points = carver.take<int16_t>(kBlockRows);
    repairs.factors = carver.take<int32_t>(kBlockRows);
    // Halving twice brings any code within 64 of the centre, and such a block is short enough.
    spills = carver.take<Spill>(3 * padded / kBlockDepth * kBlockRows + 1);
    bytes = carver.used;
  }
};

// Appends spills that add up to 16 centred values of 16 bits.
Spill* spill(__m256i values, int32_t block, int32_t row, Spill* next) {
  const __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1));
  const __m256i clipped = _mm256_xor_si256(_mm256_cvtepi8_epi16(bytes), values);
  if (nonzero_bits(_mm256_or_si256(clipped, too_long<kCodeSquares>(_mm256_broadcastsi128_si256(bytes))))) {
    const __m256i half = _mm256_srai_epi16(values, 1);
    return spill(_mm256_sub_epi16(values, half), block, row, spill(half, block, row, next));
  }
  store_half(next->codes, _mm_xor_si128(bytes, _mm_set1_epi8(-128)));
  next->block = block;
  next->row = row;
  return next + 1;
}

void centre_blocks(const Product& product, const PreparedRows& prepared) {
  const int64_t rows = product.row_count, blocks = divide_up(product.depth, kBlockDepth);
  const int64_t stride = product.rows.stride;
  const uint8_t* codes = row_codes(product, 0);
  // Two rows to a register. An odd last row is paired with itself.
  __m256i raise[kBlockRows / 2], lower[kBlockRows / 2];
  for (int64_t row = 0; row < rows; row += 2) {
    const auto shift = [&](int64_t of) {
      return _mm_set1_epi8(static_cast<int8_t>(128 - prepared.centres[of]));
    };
    const __m256i shifts = _mm256_set_m128i(shift(least(row + 1, rows - 1)), shift(row));
    raise[row / 2] = _mm256_max_epi8(shifts, _mm256_setzero_si256());
    lower[row / 2] = _mm256_sub_epi8(raise[row / 2], shifts);
  }
  Spill* next = prepared.spills;
  uint8_t* to = prepared.blocks;
  for (int32_t block = 0; block < blocks; ++block, codes += kBlockDepth, to += rows * kBlockDepth) {
    for (int32_t row = 0; row < rows; row += 2) {
      const int64_t second = least<int64_t>(row + 1, rows - 1);
      const __m256i raw =
          _mm256_set_m128i(load_half(codes + second * stride), load_half(codes + row * stride));
      const __m256i centred = _mm256_subs_epu8(_mm256_adds_epu8(raw, raise[row / 2]), lower[row / 2]);
      const __m256i wrapped = _mm256_sub_epi8(_mm256_add_epi8(raw, raise[row / 2]), lower[row / 2]);
      store_register(to + row * kBlockDepth, centred);
      const __m256i excess = too_long<kCodeSquares>(_mm256_xor_si256(centred, _mm256_set1_epi8(-128)));
      const uint32_t faults = nonzero_bits(_mm256_or_si256(excess, _mm256_xor_si256(centred, wrapped)));
      if (__builtin_expect(faults == 0, 1)) continue;
      for (int32_t at = row; at <= second; ++at) {
        if (!(faults >> 16 * (at - row) & 0xFFFF)) continue;
        const __m256i centre = _mm256_set1_epi16(static_cast<int16_t>(prepared.centres[at]));
        const __m256i values = _mm256_sub_epi16(_mm256_cvtepu8_epi16(load_half(codes + at * stride)), centre);
        next = spill(values, block, at, next) - 1;  // the last part takes the block's own place
        store_half(to + at * kBlockDepth, load_half(next->codes));
      }
    }
  }
  next->block = -1;
}

void prepare_int8(const Product& product) {
  // Moving a row to 128 pushes its extremes out of the byte, and they spill. Leaving it off centre lengthens
  // all its blocks. So a row moves only as far as brings its zero point within this distance.
  constexpr int32_t kOffCentre = 24;
  const PreparedRows prepared(product.scratch, product.depth);
  for (int64_t row = 0; row < round_up(product.row_count, kRepairRows); ++row) {
    const int32_t zero_point = row_scale(product, least(row, product.row_count - 1)).zero_point;
    const int32_t centre = least(most(128, zero_point - kOffCentre), zero_point + kOffCentre);
    prepared.centres[row] = centre;
    prepared.repairs.zero_points[place_of_row(row)] = static_cast<int16_t>(zero_point);
    prepared.repairs.factors[row] = 64 + (centre - zero_point) * 65536;
  }
  centre_blocks(product, prepared);
  transpose_codes(product, prepared.repairs.transposed);
}

#include "kernels/int8_avx2_block.h"

// Fetches the lines that a panel's epilogue will touch, a few at each block. There is one in each row, which
// is too many far apart for the store queue or any hardware prefetcher to hide.
struct EpilogueLines {
  const float *output, *residual;
  int64_t stride, left, at_once;

  EpilogueLines(const Product& product, int64_t panel, int64_t blocks)
      : output(product.epilogue.is_tile ? nullptr : product.epilogue.output),
        residual(product.epilogue.residual ? product.epilogue.residual : output),
        stride(product.columns),
        left(output ? product.row_count : 0),
        at_once(divide_up(left, blocks)) {
    if (output) output += panel * kPanelWidth, residual += panel * kPanelWidth;
  }

  OCTAVO_INLINE void fetch_some() {
    for (const int64_t until = most<int64_t>(left - at_once, 0); left > until;) {
      --left;
      __builtin_prefetch(output + left * stride, 0, 2);
      __builtin_prefetch(residual + left * stride, 0, 2);
    }
  }
};

OCTAVO_NOINLINE void add_blocks(const std::byte* packed, int64_t blocks, int64_t ahead, const uint8_t* codes,
                                int64_t rows, const Spill* spill, EpilogueLines lines, int32_t* sums) {
  for (int32_t block = 0; block < blocks; ++block, packed += kBlockBytes) {
    OCTAVO_UNROLL for (int line = 0; line < kBlockBytes; line += 64)
        __builtin_prefetch(packed + ahead + line, 0, 2);
    lines.fetch_some();
    BlockWeights weights(packed);
    weights.add_to(sums, codes, rows);
    codes += rows * kBlockDepth;
    for (; spill->block == block; ++spill) weights.add_to(sums + spill->row * kPanelWidth, spill->codes, 1);
  }
}

void multiply_int8(const Product& product, int64_t panel) {
  constexpr int64_t kFetchAhead = 4096;
  const PreparedRows prepared(product.scratch, product.depth);
  const auto place = read<PanelPlace>(product.weights + panel * sizeof(PanelPlace));
  const int64_t rows = product.row_count, blocks = divide_up(product.depth, kBlockDepth);
  alignas(64) int32_t sums[kBlockRows * kPanelWidth];
  with_count<kBlockRows / kRepairRows>(divide_up(rows, kRepairRows), [&](auto registers) {
    start_sums<registers.value * kRepairRows>(
        reinterpret_cast<const RepairRound*>(product.weights + place.repairs), place.rounds, prepared.repairs,
        rows, sums);
  });
  add_blocks(product.weights + place.blocks, blocks, kFetchAhead, prepared.blocks, rows, prepared.spills,
             EpilogueLines(product, panel, blocks), sums);
  finish<true>(product, panel, 0, rows, sums);
}

size_t int8_scratch_bytes(int64_t depth) { return PreparedRows(nullptr, depth).bytes; }

constexpr ProductKernel kInt8Product = {kPanelWidth,  8, kBlockRows, int8_scratch_bytes, prepare_int8,
                                        multiply_int8};
