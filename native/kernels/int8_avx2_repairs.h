// Adds up the repairs of int8_avx2_product.h, with rows along the lanes, and starts a panel's sums with them.
#pragma once

constexpr int64_t kRepairRows = 32;  // one register of transposed codes

// Two repairs of one column: each adds or subtracts 64 times the code at one step of depth.
struct RepairPair {
  uint16_t depth[2];
  int8_t sign[2];  // zero where there is no repair
  uint16_t column;
};

// As many of a panel's repairs as 16 bits can add up, which is nearly always all. Its pairs follow it.
struct RepairRound {
  static constexpr int64_t kPairsOfColumn = 32767 / (2 * 255);

  int16_t sign_sums[kPanelWidth];
  int16_t kept_sums[kPanelWidth];  // over all rounds, these add up to each column's weights after the repairs
  int64_t pairs;

  const RepairPair* begin() const { return reinterpret_cast<const RepairPair*>(this + 1); }
  const RepairPair* end() const { return begin() + pairs; }
};

// What repairs need of a block of rows.
struct RepairRows {
  uint8_t* transposed;   // [depth][rows, filled up to kRepairRows]
  int16_t* zero_points;  // in the order of `place_of_row`
  int32_t* factors;      // for each row, two halves: 64, and its centre less its zero point
};

// Interleaving two registers of bytes leaves rows 0-7 and 16-23 in one, and 8-15 and 24-31 in the next.
constexpr int64_t place_of_row(int64_t row) { return (row & ~24) | (row & 8) << 1 | (row & 16) >> 1; }

void transpose_codes(const Product& product, uint8_t* transposed) {
  const int64_t depth = round_up(product.depth, kBlockDepth),
                stride = round_up(product.row_count, kRepairRows);
  for (int64_t first = 0; first < product.row_count; first += kRepairRows) {
    const uint8_t* rows[kRepairRows];
    for (int64_t i = 0; i < kRepairRows; ++i)
      rows[i] = row_codes(product, least(first + i, product.row_count - 1));
    uint8_t* to = transposed + first;
    for (int64_t k = 0; k < depth; k += kBlockDepth) {
      // Two 16 x 16 transposes side by side. Four interleavings of i with i + 8 make one.
      __m256i square[16];
      OCTAVO_UNROLL for (int i = 0; i < 16; ++i) square[i] =
          _mm256_set_m128i(load_half(rows[16 + i] + k), load_half(rows[i] + k));
      OCTAVO_UNROLL for (int round = 0; round < 4; ++round) {
        __m256i mixed[16];
        OCTAVO_UNROLL for (int i = 0; i < 8; ++i) {
          mixed[2 * i] = _mm256_unpacklo_epi8(square[i], square[i + 8]);
          mixed[2 * i + 1] = _mm256_unpackhi_epi8(square[i], square[i + 8]);
        }
        OCTAVO_UNROLL for (int i = 0; i < 16; ++i) square[i] = mixed[i];
      }
      OCTAVO_UNROLL for (int i = 0; i < 16; ++i, to += stride) store_register(to, square[i]);
    }
  }
}

// For each column and row, the signed sum of the codes that the repairs name, each less its zero point.
template <int64_t kRows>
OCTAVO_INLINE void add_repairs(const RepairRound& round, const RepairRows& rows,
                               int16_t (&repaired)[kPanelWidth][kRows]) {
  for (int64_t column = 0; column < kPanelWidth; ++column) {
    const __m256i signs = _mm256_set1_epi16(static_cast<int16_t>(-round.sign_sums[column]));
    OCTAVO_UNROLL for (int64_t at = 0; at < kRows; at += 16) store_register(
        repaired[column] + at, _mm256_mullo_epi16(signs, load_register(rows.zero_points + at)));
  }
  const uint8_t* transposed = rows.transposed;
  for (const RepairPair& pair : round) {
    const __m256i signs = _mm256_set1_epi16(read<int16_t>(pair.sign));
    const uint8_t *first = transposed + pair.depth[0] * kRows, *second = transposed + pair.depth[1] * kRows;
    int16_t* sums = repaired[pair.column];
    const auto add = [&](int64_t at, __m256i codes) OCTAVO_INLINE_LAMBDA {
      store_register(sums + at,
                     _mm256_add_epi16(_mm256_maddubs_epi16(codes, signs), load_register(sums + at)));
    };
    OCTAVO_UNROLL for (int64_t at = 0; at < kRows; at += kRepairRows) {
      const __m256i a = load_register(first + at), b = load_register(second + at);
      add(at, _mm256_unpacklo_epi8(a, b));
      add(at + 16, _mm256_unpackhi_epi8(a, b));
    }
  }
}

// Turns eight rows of `repaired` to have columns along the lanes, and widens them into sums.
template <bool kAdds, int64_t kRows>
OCTAVO_INLINE void widen_repairs(const int16_t (&repaired)[kPanelWidth][kRows], int64_t first_row,
                                 __m256i kept, const int32_t* factors, int32_t* sums) {
  const int64_t place = place_of_row(first_row);
  __m256i square[8];  // columns 0-3 and 8-11 in the low halves, as `kept` has them
  OCTAVO_UNROLL for (int i = 0; i < 8; ++i) {
    const int column = i % 4 + i / 4 * 8;
    square[i] =
        _mm256_set_m128i(load_half(repaired[column + 4] + place), load_half(repaired[column] + place));
  }
  OCTAVO_UNROLL for (int round = 0; round < 3; ++round) {
    __m256i mixed[8];
    OCTAVO_UNROLL for (int i = 0; i < 4; ++i) {
      mixed[2 * i] = _mm256_unpacklo_epi16(square[i], square[i + 4]);
      mixed[2 * i + 1] = _mm256_unpackhi_epi16(square[i], square[i + 4]);
    }
    OCTAVO_UNROLL for (int i = 0; i < 8; ++i) square[i] = mixed[i];
  }
  OCTAVO_UNROLL for (int i = 0; i < 8; ++i) {
    const __m256i factor = _mm256_set1_epi32(factors[first_row + i]);
    const Ints wide = {_mm256_madd_epi16(_mm256_unpacklo_epi16(square[i], kept), factor),
                       _mm256_madd_epi16(_mm256_unpackhi_epi16(square[i], kept), factor)};
    int32_t* row = sums + (first_row + i) * kPanelWidth;
    store(row, kAdds ? wide + load(row) : wide);
  }
}

// Starts the sums with all that the blocks leave out: the repairs, the centre and the zero point.
template <int64_t kRows>
OCTAVO_NOINLINE void start_sums(const RepairRound* round, int64_t rounds, const RepairRows& rows,
                                int64_t row_count, int32_t* sums) {
  alignas(64) int16_t repaired[kPanelWidth][kRows];
  const int32_t* factors = rows.factors;
  for (int64_t done = 0; done < rounds; ++done, round = reinterpret_cast<const RepairRound*>(round->end())) {
    add_repairs(*round, rows, repaired);
    const __m256i kept = _mm256_permute4x64_epi64(load_register(round->kept_sums), 0xD8);
    for (int64_t first = 0; first < row_count; first += 8) {
      done ? widen_repairs<true>(repaired, first, kept, factors, sums)
           : widen_repairs<false>(repaired, first, kept, factors, sums);
    }
  }
}
