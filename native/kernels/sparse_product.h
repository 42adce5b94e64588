// The int8 product for weights in 4x1 blocks: four output columns at one step of depth, most of them zero.
//
// Tokens lie along the lanes, so a block is a broadcast. `prepare` turns the rows into *strips*, in which
// each step of depth is one *line* of codes, a byte for each token. A *step* of the product interleaves the
// lines of four blocks into words of four codes. The sums are then turned back for the shared epilogue.
//
// The instruction set defines kWideStrip, the most vectors of tokens in a strip, and for each power of two up
// to that
//   interleave(lines, words)   each lane of `words` gets one token's four codes, in any fixed order of tokens
//   dot_bytes(sums, u, s)      as `dot` on four bytes, unless it has an `add_steps` of its own
#pragma once

#include "kernels/sparse_packing.h"

// Calls take(Count<vectors>) for the narrowest strip that holds the rows, or else the widest.
template <int Vectors, class Take>
OCTAVO_INLINE void with_strip(int64_t rows, const Take& take) {
  if constexpr (Vectors > 1) {
    if (rows <= Vectors / 2 * kLanes) return with_strip<Vectors / 2>(rows, take);
  }
  take(Count<Vectors>{});
}

// Calls work(Count<vectors>, first row, rows, offsets, lines) for each strip of a block. A token's offset is
// what its codes lack, as `dot` sees them, to have their zero at zero.
template <class Work>
OCTAVO_INLINE void for_each_strip(const Product& product, const Work& work) {
  Carver carver{product.scratch};
  for (int64_t first = 0; first < product.row_count;) {
    const auto take = [&](auto vectors) OCTAVO_INLINE_LAMBDA {
      constexpr int64_t kTokens = vectors.value * kLanes;
      int32_t* offsets = carver.take<int32_t>(kTokens);
      work(vectors, first, least(kTokens, product.row_count - first), offsets,
           carver.take<uint8_t>(round_up(product.depth, kLanes) * kTokens));
      first += kTokens;
    };
    with_strip<kWideStrip>(product.row_count - first, take);
  }
}

size_t sparse_scratch_bytes(int64_t depth) { return kSparseBlockRows * (round_up(depth, kLanes) + 4); }

using Bytes = uint8_t __attribute__((vector_size(16)));

// As `transpose`, on sixteen rows of sixteen bytes.
OCTAVO_INLINE void transpose_bytes(Bytes (&rows)[16]) {
  OCTAVO_UNROLL for (int round = 0; round < 4; ++round) {
    Bytes mixed[16];
    OCTAVO_UNROLL for (int i = 0; i < 8; ++i) {
      const Bytes a = rows[i], b = rows[i + 8];
      mixed[2 * i] = OCTAVO_SHUFFLE(Bytes, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      mixed[2 * i + 1] =
          OCTAVO_SHUFFLE(Bytes, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    OCTAVO_UNROLL for (int i = 0; i < 16; ++i) rows[i] = mixed[i];
  }
}

// For each byte of a line, the token that must be there for `interleave` to leave the tokens in order.
template <int Vectors>
OCTAVO_INLINE void tokens_by_byte(int32_t (&tokens)[Vectors * kLanes]) {
  uint8_t counting[Vectors * kLanes];
  for (int i = 0; i < Vectors * kLanes; ++i) counting[i] = static_cast<uint8_t>(i);
  const uint8_t* lines[kStepBlocks];
  for (const uint8_t*& line : lines) line = counting;
  Ints words[Vectors];
  interleave(lines, words);
  int32_t bytes[Vectors * kLanes];
  for (int v = 0; v < Vectors; ++v) store(bytes + v * kLanes, words[v] & splat(255));
  for (int token = 0; token < Vectors * kLanes; ++token) tokens[bytes[token]] = token;
}

// A strip that is short repeats its last row.
template <int Vectors>
OCTAVO_INLINE void fill_strip(const Product& product, int64_t first, int64_t count, int32_t* offsets,
                              uint8_t* lines) {
  constexpr int64_t kTokens = Vectors * kLanes;
  int32_t tokens[kTokens];
  tokens_by_byte<Vectors>(tokens);
  const uint8_t* rows[kTokens];
  for (int64_t i = 0; i < kTokens; ++i) {
    rows[i] = row_codes(product, first + least<int64_t>(tokens[i], count - 1));
    offsets[i] = kDotCentre - row_scale(product, first + least(i, count - 1)).zero_point;
  }
  for (int64_t k = 0, depth = product.depth; k < depth; k += 16) {
    for (int64_t byte = 0; byte < kTokens; byte += 16) {
      Bytes square[16];
      OCTAVO_UNROLL for (int i = 0; i < 16; ++i) square[i] = read<Bytes>(rows[byte + i] + k);
      transpose_bytes(square);
      OCTAVO_UNROLL for (int i = 0; i < 16; ++i)
          std::memcpy(lines + (k + i) * kTokens + byte, &square[i], 16);
    }
  }
}

void prepare_sparse(const Product& product) {
  for_each_strip(product, [&](auto vectors, auto... strip) { fill_strip<vectors.value>(product, strip...); });
}

// The step's four lines as words of four codes.
template <int Vectors>
OCTAVO_INLINE void load_words(const SparseStep& step, const uint8_t* strip, Ints (&words)[Vectors]) {
  const uint8_t* lines[kStepBlocks];
  OCTAVO_UNROLL for (int i = 0; i < kStepBlocks; ++i) lines[i] =
      strip + size_t{step.lines[i]} * (Vectors * kLanes);
  interleave(lines, words);
}

OCTAVO_INLINE void prefetch_steps(const SparseStep* now) {
  __builtin_prefetch(reinterpret_cast<const char*>(now) + 2048);
}

#ifdef OCTAVO_OWN_SPARSE_STEPS
#include "kernels/sparse_avx2_steps.h"
#else
// Adds a group's steps to its sums, of which only so many tokens' are read.
template <int Vectors>
OCTAVO_INLINE void add_steps(const GroupHead& head, const uint8_t* strip, int64_t,
                             Ints (&sums)[kBlockColumns][Vectors]) {
  for (const SparseStep *step = head.first(), *end = step + head.steps; step < end; ++step) {
    prefetch_steps(step);
    Ints words[Vectors];
    load_words(*step, strip, words);
    OCTAVO_UNROLL for (int c = 0; c < kBlockColumns; ++c) {
      const Ints block = splat(read<int32_t>(step->weights[c]));
      OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) sums[c][v] = dot_bytes(sums[c][v], words[v], block);
    }
  }
}
#endif

// Sixteen columns, into sums[vector of tokens][column]. Returns the weights that follow theirs.
template <int Vectors>
OCTAVO_NOINLINE const std::byte* sparse_columns(const std::byte* weights, const uint8_t* strip,
                                                int64_t tokens, const int32_t* offsets,
                                                Floats (*tile)[kLanes]) {
  for (int column = 0; column < kLanes; column += kBlockColumns) {
    const GroupHead& head = *reinterpret_cast<const GroupHead*>(weights);

    Ints sums[kBlockColumns][Vectors];
    OCTAVO_UNROLL for (int c = 0; c < kBlockColumns; ++c) {
      OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) sums[c][v] =
          load(offsets + v * kLanes) * splat(head.weight_sums[c]);
    }
    add_steps(head, strip, tokens, sums);
    OCTAVO_UNROLL for (int c = 0; c < kBlockColumns; ++c) {
      OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) tile[v][column + c] = to_floats(sums[c][v]);
    }
    weights = reinterpret_cast<const std::byte*>(head.first() + head.steps);
  }
  return weights;
}

void multiply_sparse(const Product& product, int64_t panel) {
  const std::byte* panel_weights = product.weights + read<int64_t>(product.weights + panel * sizeof(int64_t));
  for_each_strip(product, [&](auto vectors, int64_t first, int64_t count, const int32_t* offsets,
                              const uint8_t* lines) {
    Floats by_column[kPanelVectors][vectors.value][kLanes];
    const std::byte* weights = panel_weights;
    for (auto& part : by_column)
      weights = sparse_columns<vectors.value>(weights, lines, count, offsets, part);
    for (int64_t row = 0; row < count; row += kLanes) {
      alignas(64) float tile[kLanes * kPanelWidth];
      for (int v = 0; v < kPanelVectors; ++v) {
        Floats square[kLanes];
        OCTAVO_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = by_column[v][row / kLanes][i];
        transpose(square);
        OCTAVO_UNROLL for (int i = 0; i < kLanes; ++i) store(tile + i * kPanelWidth + v * kLanes, square[i]);
      }
      finish<true>(product, panel, first + row, least(kLanes, count - row), tile);
    }
  });
}

constexpr ProductKernel kSparseProduct = {kPanelWidth,          kLanes,         kSparseBlockRows,
                                          sparse_scratch_bytes, prepare_sparse, multiply_sparse};
