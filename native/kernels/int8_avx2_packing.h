// Packs weights for int8_avx2_product.h, which explains blocks, lanes and repairs.
#pragma once

constexpr int64_t blocks_offset(int64_t repair_pairs) {
  return sizeof(PanelHeader) + kPanelWidth * repair_pairs * sizeof(RepairPair);
}

// The step of depth in a block whose weight should shrink next, or -1 if the block is within limits.
OCTAVO_INLINE int weight_to_repair(const int8_t* block) {
  const __m256i weights = _mm256_broadcastsi128_si256(load_block(block));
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
int64_t repair_column(int8_t* weights, int64_t depth, RepairPair* repairs) {
  int64_t count = 0;
  for (int64_t first = 0; first < depth; first += kBlockDepth) {
    for (int at; (at = weight_to_repair(weights + first)) >= 0; ++count) {
      const int8_t sign = weights[first + at] > 0 ? 1 : -1;
      weights[first + at] = static_cast<int8_t>(weights[first + at] - 64 * sign);
      RepairPair& pair = repairs[count / 2];
      if (count % 2 == 0) pair = {};
      pair.depth[count % 2] = static_cast<uint16_t>(first + at);
      pair.sign[count % 2] = pair.sign[count % 2 + 2] = sign;
    }
  }
  return count;
}

OCTAVO_INLINE int32_t sum_weights(const int8_t* weights, int64_t depth) {
  int32_t sum = 0;
  for (int64_t k = 0; k < depth; ++k) sum += weights[k];
  return sum;
}

size_t pack_int8(const int8_t* weights, int64_t columns, int64_t depth, Buffer& packed) {
  const int64_t padded = round_up(depth, kBlockDepth), panels = divide_up(columns, kPanelWidth);
  // Only the pages that are written are ever given memory, so reserving for the worst case is free.
  size_t size = round_up(panels * sizeof(int64_t), 64);
  std::byte* base = packed.reserve(size + panels * (blocks_offset(padded) + padded * kPanelWidth));
  Buffer work;
  auto* repairs =
      reinterpret_cast<RepairPair*>(work.reserve(kPanelWidth * padded * (sizeof(RepairPair) + 1)));
  auto* kept = reinterpret_cast<int8_t*>(repairs + kPanelWidth * padded);

  for (int64_t panel = 0; panel < panels; ++panel) {
    reinterpret_cast<int64_t*>(base)[panel] = size;
    PanelHeader header = {};
    int64_t pairs[kPanelWidth];
    std::memset(kept, 0, kPanelWidth * padded);
    for (int64_t i = 0; i < kPanelWidth; ++i) {
      const int64_t column = panel * kPanelWidth + i;
      int8_t* values = kept + i * padded;
      if (column < columns) std::memcpy(values, weights + column * depth, depth);
      header.whole_sums[i] = sum_weights(values, padded);
      pairs[i] = divide_up(repair_column(values, padded, repairs + i * padded), 2);
      header.kept_sums[i] = sum_weights(values, padded);
      // Every column runs the same number of repairs, so that the loop's end is predicted.
      header.repair_pairs = most(header.repair_pairs, pairs[i]);
    }

    std::memset(base + size, 0, blocks_offset(header.repair_pairs));
    std::memcpy(base + size, &header, sizeof header);
    for (int64_t i = 0; i < kPanelWidth; ++i) {
      std::memcpy(base + size + sizeof header + i * header.repair_pairs * sizeof(RepairPair),
                  repairs + i * padded, pairs[i] * sizeof(RepairPair));
    }
    size += blocks_offset(header.repair_pairs);
    for (int64_t k = 0; k < padded; k += 4) {
      OCTAVO_UNROLL for (int i = 0; i < kPanelWidth; ++i)
          std::memcpy(base + size + 4 * i, kept + i * padded + k, 4);
      size += 4 * kPanelWidth;
    }
  }
  return size;
}
