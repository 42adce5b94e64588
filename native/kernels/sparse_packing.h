// Packs weights for sparse_product.h: each panel's offset, and then for each four columns a GroupHead and its
// steps.
//
// With kPairsSaturate, products are added in 16 bits first. Codes are at most 255, so that is exact for any
// input while, in each column, the positive weights add up to at most 128 and the negative ones to at least
// -128. Packing looks for four blocks that fit together so, and puts them in the same half of two *joined*
// steps. The blocks that are left go in pairs, or alone.
#pragma once

constexpr int kStepBlocks = 4;

struct SparseStep {
  int8_t weights[kBlockColumns][kStepBlocks];
  uint16_t lines[kStepBlocks];
};
static_assert(kMaxInt8Depth <= 1 << 16);

struct GroupHead {
  int32_t steps, joined_steps, weight_sums[kBlockColumns];  // joined steps come first, two by two

  const SparseStep* first() const { return reinterpret_cast<const SparseStep*>(this + 1); }
};

struct Block {
  int8_t weights[kBlockColumns];
  uint16_t line;
};

// Blocks whose products can be added in 16 bits.
struct Bin {
  uint64_t positive = 0, negative = 0;  // each column's total, in 16 bits each
  Block blocks[4] = {};
  int count = 0;

  Bin() = default;
  explicit Bin(const Block& block) : blocks{block}, count(1) {
    for (int c = 0; c < kBlockColumns; ++c) {
      positive |= static_cast<uint64_t>(most<int>(block.weights[c], 0)) << 16 * c;
      negative |= static_cast<uint64_t>(most<int>(-block.weights[c], 0)) << 16 * c;
    }
  }

  bool has_room_for(const Bin& other) const {
    constexpr uint64_t kEach = 0x0001'0001'0001'0001, kSlack = 127 * kEach;  // which carries 129 into bit 8
    return !(((positive + other.positive + kSlack) | (negative + other.negative + kSlack)) & 256 * kEach);
  }

  void take(const Bin& one) {
    positive += one.positive, negative += one.negative, blocks[count++] = one.blocks[0];
  }
};

// Fills bins of `Size` blocks, each block going to the fullest open bin that has room for it.
template <int Size>
class BinPacker {
 public:
  // `close` gets each bin that is full, and any that waited too long.
  template <class Close>
  void add(const Block& block, const Close& close) {
    const Bin one(block);
    int best = -1, best_count = 0;
    for (int i = 0; i < count_; ++i) {
      const int count = open_[i].has_room_for(one) ? open_[i].count : 0;
      best = count > best_count ? i : best, best_count = most(count, best_count);
    }
    if (best >= 0) {
      open_[best].take(one);
      if (open_[best].count == Size) close(open_[best]), open_[best] = open_[--count_];
    } else if (count_ < kMostOpen) {
      open_[count_++] = one;
    } else {
      Bin& old = open_[turn_++ % kMostOpen];
      close(old), old = one;
    }
  }

  template <class Close>
  void finish(const Close& close) {
    while (count_) close(open_[--count_]);
  }

 private:
  static constexpr int kMostOpen = 4 * Size;

  Bin open_[kMostOpen];
  int count_ = 0, turn_ = 0;
};

// Writes one group of four columns, a block at a time. Until the end, single steps wait past the room that
// joined ones could need.
class GroupWriter {
 public:
  GroupWriter(std::byte* to, int64_t depth)
      : head_(reinterpret_cast<GroupHead*>(to)),
        joined_(reinterpret_cast<SparseStep*>(head_ + 1)),
        single_(joined_ + depth / kStepBlocks) {
    *head_ = {};
  }

  void add(const Block& block) {
    if constexpr (!kPairsSaturate) return put(block);
    fours_.add(block, [this](const Bin& bin) { close_four(bin); });
  }

  // Returns the end of what it wrote.
  std::byte* finish() {
    fours_.finish([this](const Bin& bin) { close_four(bin); });
    if (half_.count) put_pair(half_.blocks), put_pair(half_.blocks + 2);
    pairs_.finish([this](const Bin& bin) { put_pair(bin.blocks); });
    const int single_steps = static_cast<int>(divide_up(single_blocks_, kStepBlocks));
    std::memmove(joined_ + head_->joined_steps, single_, single_steps * sizeof(SparseStep));
    head_->steps = head_->joined_steps + single_steps;
    return reinterpret_cast<std::byte*>(joined_ + head_->steps);
  }

 private:
  void close_four(const Bin& bin) {
    if (bin.count < 4) {
      for (int i = 0; i < bin.count; ++i)
        pairs_.add(bin.blocks[i], [this](const Bin& two) { put_pair(two.blocks); });
    } else if (!half_.count) {
      half_ = bin;
    } else {
      for (int i = 0; i < 4; ++i) {
        SparseStep& step = joined_[head_->joined_steps + i / 2];
        write(step, i % 2, half_.blocks[i]), write(step, 2 + i % 2, bin.blocks[i]);
      }
      head_->joined_steps += 2, half_ = {};
    }
  }

  void put_pair(const Block* two) { put(two[0]), put(two[1]); }

  void put(const Block& block) {
    SparseStep& step = single_[single_blocks_ / kStepBlocks];
    if (single_blocks_ % kStepBlocks == 0) step = {};
    write(step, single_blocks_++ % kStepBlocks, block);
  }

  void write(SparseStep& step, int place, const Block& block) {
    step.lines[place] = block.line;
    for (int c = 0; c < kBlockColumns; ++c) {
      step.weights[c][place] = block.weights[c];
      head_->weight_sums[c] += block.weights[c];
    }
  }

  GroupHead* head_;
  SparseStep *joined_, *single_;
  BinPacker<4> fours_;
  BinPacker<2> pairs_;
  Bin half_;  // full, and waiting for another
  int single_blocks_ = 0;
};

// For up to four columns.
std::byte* pack_group(const int8_t* weights, int64_t columns, int64_t depth, std::byte* to) {
  constexpr int64_t kRun = 256;  // listed first without a branch, which would be a guess at every block
  GroupWriter writer(to, depth);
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
  std::byte* base = packed.reserve(
      panels * (sizeof(int64_t) + kPanelWidth / kBlockColumns * most_group_bytes) + most_group_bytes);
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
