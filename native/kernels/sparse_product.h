// The int8 product for weights in 4x1 blocks: four output columns at one step of depth, most of them zero.
//
// Tokens lie along the lanes, so a block is a broadcast. `prepare` turns the rows into *strips*, in which
// each step of depth is one *line* of codes, a byte for each token. A *step* of the product interleaves the
// lines of four blocks into words of four codes. The sums are then turned back for the shared epilogue.
//
// The instruction set defines kWideStrip and kNarrowStrip, a strip's tokens in vectors, and
//   interleave(lines, words)   each lane of `words` gets one token's four codes, in any fixed order of tokens
//   dot_bytes(sums, u, s)      as `dot` on four bytes. With kPairsSaturate, each two neighbouring
//                              weights must sum to at most 128 in magnitude, and packing sees to that
//
// Packed weights are each panel's offset, and then for each four columns a GroupHead and its steps.
#pragma once

constexpr int kStepBlocks = 4;

struct GroupHead {
  int32_t steps, weight_sums[kBlockColumns];
};

struct SparseStep {
  int8_t weights[kBlockColumns][kStepBlocks];
  uint16_t lines[kStepBlocks];
};
static_assert(kMaxInt8Depth <= 1 << 16);

struct Block {
  int8_t weights[kBlockColumns];
  uint16_t line;
};

// Writes one group of four columns, a block at a time.
class GroupWriter {
 public:
  explicit GroupWriter(std::byte* to) : head_(reinterpret_cast<GroupHead*>(to)) { *head_ = {}; }

  void add(const Block& block) {
    if constexpr (!kPairsSaturate) return put(block);
    for (int i = 0; i < waiting_count_; ++i) {
      if (!may_pair(waiting_[i], block)) continue;
      put(waiting_[i]), put(block);
      waiting_[i] = waiting_[--waiting_count_];
      return;
    }
    if (waiting_count_ == kMostWaiting) put_alone();
    waiting_[waiting_count_++] = block;
  }

  // Returns the end of what it wrote.
  std::byte* finish() {
    while (waiting_count_) put_alone();
    return reinterpret_cast<std::byte*>(steps() + head_->steps);
  }

 private:
  static constexpr int kMostWaiting = 8;

  static bool may_pair(const Block& a, const Block& b) {
    bool fits = true;
    for (int c = 0; c < kBlockColumns; ++c) fits &= __builtin_abs(a.weights[c] + b.weights[c]) <= 128;
    return fits;
  }

  SparseStep* steps() const { return reinterpret_cast<SparseStep*>(head_ + 1); }

  void put(const Block& block) {
    const int place = blocks_++ % kStepBlocks;
    if (place == 0) steps()[head_->steps++] = {};
    SparseStep& step = steps()[head_->steps - 1];
    step.lines[place] = block.line;
    for (int c = 0; c < kBlockColumns; ++c) {
      step.weights[c][place] = block.weights[c];
      head_->weight_sums[c] += block.weights[c];
    }
  }

  void put_alone() { put(waiting_[--waiting_count_]), put({}); }

  GroupHead* head_;
  Block waiting_[kMostWaiting];
  int blocks_ = 0, waiting_count_ = 0;
};

// For up to four columns.
std::byte* pack_group(const int8_t* weights, int64_t columns, int64_t depth, std::byte* to) {
  constexpr int64_t kRun = 256;  // listed first without a branch, which would be a guess at every block
  GroupWriter writer(to);
  for (int64_t start = 0; start < depth; start += kRun) {
    const int64_t length = least(kRun, depth - start);
    int8_t any[kRun] = {};
    for (int64_t c = 0; c < columns; ++c) {
      for (int64_t k = 0; k < length; ++k) any[k] |= weights[c * depth + start + k];
    }
    uint16_t lines[kRun];
    int count = 0;
    for (int64_t k = 0; k < length; ++k)
      lines[count] = static_cast<uint16_t>(start + k), count += any[k] != 0;
    for (int i = 0; i < count; ++i) {
      Block block{{}, lines[i]};
      for (int64_t c = 0; c < columns; ++c) block.weights[c] = weights[c * depth + lines[i]];
      writer.add(block);
    }
  }
  return writer.finish();
}

size_t pack_sparse(const int8_t* weights, int64_t columns, int64_t depth, Buffer& packed) {
  const int64_t panels = divide_up(columns, kPanelWidth), most_steps = divide_up(2 * depth, kStepBlocks);
  const int64_t most_group_bytes = sizeof(GroupHead) + most_steps * sizeof(SparseStep);
  std::byte* base =
      packed.reserve(panels * (sizeof(int64_t) + kPanelWidth / kBlockColumns * most_group_bytes));
  std::byte* end = base + panels * sizeof(int64_t);
  for (int64_t column = 0; column < panels * kPanelWidth; column += kBlockColumns) {
    if (column % kPanelWidth == 0) reinterpret_cast<int64_t*>(base)[column / kPanelWidth] = end - base;
    end = pack_group(weights + least(column, columns) * depth,
                     least<int64_t>(kBlockColumns, columns - column), depth, end);
  }
  return end - base;
}

int64_t most_sparse_blocks(int64_t columns, int64_t depth) {
  return divide_up(columns, kBlockColumns) * (depth * kDensestSparsePercent / 100 - kSparseGroupCost);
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
    product.row_count - first > kNarrowStrip* kLanes ? take(Count<kWideStrip>{})
                                                     : take(Count<kNarrowStrip>{});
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

// Sixteen columns, into sums[vector of tokens][column]. Returns the weights that follow theirs.
template <int Vectors>
OCTAVO_NOINLINE const std::byte* sparse_columns(const std::byte* weights, const uint8_t* strip,
                                                const int32_t* offsets, Floats (*tile)[kLanes]) {
  constexpr int64_t kPrefetchedBytes = 2048;
  for (int column = 0; column < kLanes; column += kBlockColumns) {
    const GroupHead& head = *reinterpret_cast<const GroupHead*>(weights);

    Ints sums[kBlockColumns][Vectors];
    OCTAVO_UNROLL for (int c = 0; c < kBlockColumns; ++c) {
      OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) sums[c][v] =
          load(offsets + v * kLanes) * splat(head.weight_sums[c]);
    }
    const SparseStep *step = reinterpret_cast<const SparseStep*>(&head + 1), *end = step + head.steps;
    for (; step < end; ++step) {
      __builtin_prefetch(reinterpret_cast<const char*>(step) + kPrefetchedBytes);
      const uint8_t* lines[kStepBlocks];
      OCTAVO_UNROLL for (int i = 0; i < kStepBlocks; ++i) lines[i] =
          strip + size_t{step->lines[i]} * (Vectors * kLanes);
      Ints words[Vectors];
      interleave(lines, words);
      OCTAVO_UNROLL for (int c = 0; c < kBlockColumns; ++c) {
        const Ints block = splat(read<int32_t>(step->weights[c]));
        OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) sums[c][v] = dot_bytes(sums[c][v], words[v], block);
      }
    }
    OCTAVO_UNROLL for (int c = 0; c < kBlockColumns; ++c) {
      OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) tile[v][column + c] = to_floats(sums[c][v]);
    }
    weights = reinterpret_cast<const std::byte*>(end);
  }
  return weights;
}

void multiply_sparse(const Product& product, int64_t panel) {
  const std::byte* panel_weights = product.weights + read<int64_t>(product.weights + panel * sizeof(int64_t));
  for_each_strip(product, [&](auto vectors, int64_t first, int64_t count, const int32_t* offsets,
                              const uint8_t* lines) {
    Floats by_column[kPanelVectors][vectors.value][kLanes];
    const std::byte* weights = panel_weights;
    for (auto& part : by_column) weights = sparse_columns<vectors.value>(weights, lines, offsets, part);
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

constexpr ProductKernel kSparseProduct = {kPanelWidth,          kNarrowStrip * kLanes, kSparseBlockRows,
                                          sparse_scratch_bytes, prepare_sparse,        multiply_sparse};
