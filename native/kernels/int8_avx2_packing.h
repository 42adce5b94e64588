// Packs weights for int8_avx2_product.h, which explains blocks, lanes and repairs.
#pragma once

// The step of depth in a block whose weight should shrink next, or -1 if the block is within limits.
OCTAVO_INLINE int weight_to_repair(const int8_t* block) {
  const __m256i weights = _mm256_broadcastsi128_si256(load_half(block));
  const __m256i pair_sums = _mm256_abs_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), weights));
  uint32_t suspects = nonzero_bits(_mm256_subs_epu16(pair_sums, _mm256_set1_epi16(128))) & 0xFFFF;
  if (!suspects) suspects = nonzero_bits(too_long<kWeightSquares>(weights)) & 0xFFFF;
  int largest = -1;
  for (; suspects; suspects &= suspects - 1) {
    const int at = __builtin_ctz(suspects);
    if (largest < 0 || __builtin_abs(block[at]) > __builtin_abs(block[largest])) largest = at;
  }
  return largest;
}

// Brings a column within limits, in place, and returns the number of repairs, which is at most two a weight.
int64_t repair_column(int8_t* weights, int64_t depth, uint16_t column, RepairPair* repairs) {
  int64_t count = 0;
  for (int64_t first = 0; first < depth; first += kBlockDepth) {
    for (int at; (at = weight_to_repair(weights + first)) >= 0; ++count) {
      const int8_t sign = weights[first + at] > 0 ? 1 : -1;
      weights[first + at] = static_cast<int8_t>(weights[first + at] - 64 * sign);
      RepairPair& pair = repairs[count / 2];
      if (count % 2 == 0) pair = {{}, {}, column};
      pair.depth[count % 2] = static_cast<uint16_t>(first + at);
      pair.sign[count % 2] = sign;
    }
  }
  return count;
}

OCTAVO_INLINE int32_t sum_weights(const int8_t* weights, int64_t depth) {
  int32_t sum = 0;
  for (int64_t k = 0; k < depth; ++k) sum += weights[k];
  return sum;
}

// What is left to write of a column's repairs.
struct ColumnRepairs {
  const RepairPair* next;
  int64_t pairs;
  int32_t kept_sum;
};

// Takes as much as one round holds. Columns take turns, so that no pair waits for the sum before it.
std::byte* write_round(ColumnRepairs (&columns)[kPanelWidth], std::byte* to) {
  RepairRound round = {};
  auto* pairs = reinterpret_cast<RepairPair*>(to + sizeof round);
  for (int64_t turn = 0, before = -1; turn < RepairRound::kPairsOfColumn && before < round.pairs; ++turn) {
    before = round.pairs;
    for (ColumnRepairs& column : columns) {
      if (!column.pairs) continue;
      const RepairPair pair = pairs[round.pairs++] = *column.next++;
      round.sign_sums[pair.column] += pair.sign[0] + pair.sign[1];
      --column.pairs;
    }
  }
  for (int64_t i = 0; i < kPanelWidth; ++i) {
    round.kept_sums[i] =
        static_cast<int16_t>(least<int32_t>(most<int32_t>(columns[i].kept_sum, -INT16_MAX), INT16_MAX));
    columns[i].kept_sum -= round.kept_sums[i];
  }
  std::memcpy(to, &round, sizeof round);
  return reinterpret_cast<std::byte*>(pairs + round.pairs);
}

size_t pack_int8(const int8_t* weights, int64_t columns, int64_t depth, Buffer& packed) {
  const int64_t padded = round_up(depth, kBlockDepth), panels = divide_up(columns, kPanelWidth);
  // Only the pages that are written are ever given memory, so reserving for the worst case is free.
  const int64_t most_repair_bytes = divide_up(padded, RepairRound::kPairsOfColumn) * sizeof(RepairRound) +
                                    kPanelWidth * padded * sizeof(RepairPair);
  int64_t size = panels * sizeof(PanelPlace);
  std::byte* base = packed.reserve(size + panels * (most_repair_bytes + 64 + padded * kPanelWidth));
  Buffer work;
  auto* repairs =
      reinterpret_cast<RepairPair*>(work.reserve(kPanelWidth * padded * (sizeof(RepairPair) + 1)));
  auto* kept = reinterpret_cast<int8_t*>(repairs + kPanelWidth * padded);

  for (int64_t panel = 0; panel < panels; ++panel) {
    ColumnRepairs left[kPanelWidth];
    std::memset(kept, 0, kPanelWidth * padded);
    for (uint16_t i = 0; i < kPanelWidth; ++i) {
      const int64_t column = panel * kPanelWidth + i;
      int8_t* values = kept + i * padded;
      if (column < columns) std::memcpy(values, weights + column * depth, depth);
      const int64_t count = repair_column(values, padded, i, repairs + i * padded);
      left[i] = {repairs + i * padded, divide_up(count, 2), sum_weights(values, padded)};
    }

    PanelPlace place = {size, 0, 0};
    for (bool is_left = true; is_left; ++place.rounds) {
      size = write_round(left, base + size) - base;
      is_left = false;
      for (const ColumnRepairs& column : left) is_left |= column.pairs || column.kept_sum;
    }
    place.blocks = round_up(size, 64);
    std::memset(base + size, 0, place.blocks - size);
    std::memcpy(base + panel * sizeof place, &place, sizeof place);
    size = place.blocks;
    for (int64_t k = 0; k < padded; k += 4) {
      OCTAVO_UNROLL for (int i = 0; i < kPanelWidth; ++i)
          std::memcpy(base + size + 4 * i, kept + i * padded + k, 4);
      size += 4 * kPanelWidth;
    }
  }
  return size;
}
