// Attention for sixteen queries at a time, one to a lane, against all of their keys.
//
// With queries along the lanes, softmax needs no reduction across a vector, sums run in key order whatever
// the padding, and the scores that are held grow linearly with length. This file has what the float and the
// int8 kernels share, and the float kernel.
#pragma once

// Reads up to 16 rows of `depth` features as one vector for each feature. Missing rows repeat the last.
template <class RowAt>
OCTAVO_INLINE void load_across(const RowAt& row_at, int64_t count, int64_t depth, Floats* features) {
  const float* rows[kLanes];
  for (int64_t row = 0; row < kLanes; ++row) rows[row] = row_at(least(row, count - 1));
  for_each_vector(depth, [&](int64_t at, auto lanes) {
    for (int64_t row = 0; row < kLanes; ++row) features[at + row] = lanes.get(rows[row] + at);
    transpose(features + at);
  });
}

// Up to sixteen queries, and the run of keys that any of them can reach.
struct QueryBlock {
  int64_t first, count, first_key, end_key;
  int32_t columns[kLanes];
  bool consecutive, plain;

  QueryBlock(const Head& head, int64_t first_query, int64_t query_count)
      : first(first_query), count(query_count), first_key(0), end_key(head.key_count) {
    for (int64_t lane = 0; lane < kLanes; ++lane)
      columns[lane] = head.query_columns[first + least(lane, count - 1)];
    consecutive = columns[count - 1] - columns[0] == count - 1;
    plain = !head.bias && !head.distance_bias && !has_reach(head);
    while (first_key < end_key && head.key_columns[first_key] < columns[0] - head.reach_back) ++first_key;
    while (first_key < end_key && head.key_columns[end_key - 1] > columns[count - 1] + head.reach_ahead)
      --end_key;
  }

  static bool has_reach(const Head& head) {
    return least(head.reach_back, head.reach_ahead) < kUnlimitedReach;
  }

  void load_queries(const Head& head, Floats* features) const {
    load_across([&](int64_t row) { return head.queries + (first + row) * head.query_stride; }, count,
                head.depth, features);
  }

  // Overwrites `features`.
  void store_results(const Head& head, Floats* features) const {
    float* output = head.output + first * head.output_stride;
    for_each_vector(head.value_depth, [&](int64_t at, auto lanes) {
      transpose(features + at);
      for (int64_t row = 0; row < count; ++row)
        lanes.put(output + row * head.output_stride + at, features[at + row]);
    });
  }

  // Adds the biases, hides keys that are out of reach, and returns each query's highest score.
  OCTAVO_NOINLINE Floats adjust(const Head& head, Floats* scores) const {
    const auto gather = [&](auto value_at) {
      float values[kLanes];
      for (int64_t lane = 0; lane < kLanes; ++lane) values[lane] = value_at(least(lane, count - 1));
      return load(values);
    };
    Floats highest = splat(kLowestScore);
    for (int64_t key = first_key; key < end_key; ++key) {
      const int32_t column = head.key_columns[key];
      Floats score = scores[key];
      if (head.distance_bias) {
        const float* table = head.distance_bias - column;
        // The table is padded, so a whole vector can be read from any of its entries.
        score = score + (consecutive ? load(table + columns[0])
                                     : gather([&](int64_t lane) { return table[columns[lane]]; }));
      }
      if (head.bias) {
        const float* bias = head.bias + column * head.bias_key_stride;
        score = score + gather([&](int64_t lane) {
                  return bias[(columns[lane] - head.query_start) * head.bias_query_stride];
                });
      }
      if (has_reach(head)) {
        const Floats behind = to_floats(load(columns) - splat(column));
        score = select(splat(static_cast<float>(head.reach_back)) < behind, splat(-kInfinity), score);
        score = select(behind < splat(static_cast<float>(-head.reach_ahead)), splat(-kInfinity), score);
      }
      scores[key] = score;
      highest = max(score, highest);
    }
    return highest;
  }

  // Finite, so that a query whose scores are all minus infinity gets weights of zero and not NaN.
  static constexpr float kLowestScore = -3.40282347e38f;
};

// Zero for a query that sees no key.
OCTAVO_INLINE Floats inverse_total(Floats total) {
  return select(total < splat(kSmallestScale), splat(0.0f), splat(1.0f) / total);
}

struct FloatAttentionScratch {
  Floats *features, *scores;
  size_t bytes;

  FloatAttentionScratch(std::byte* base, int64_t keys, int64_t depth, int64_t value_depth) {
    Carver carver{base};
    features = carver.take<Floats>(round_up(most(depth, value_depth), kLanes));
    scores = carver.take<Floats>(keys + kAttentionTile);
    bytes = carver.used;
  }
};

template <int Width>
OCTAVO_INLINE void weigh_float_values(const Head& head, const QueryBlock& block, const Floats* weights,
                                      int64_t first, Floats scale, Floats* results) {
  Floats sums[Width];
  OCTAVO_UNROLL for (int i = 0; i < Width; ++i) sums[i] = splat(0.0f);
  for (int64_t key = block.first_key; key < block.end_key; ++key) {
    const float* value = head.values + head.key_rows[key] * head.value_stride + first;
    const Floats weight = weights[key];
    OCTAVO_UNROLL for (int i = 0; i < Width; ++i) sums[i] = fma(splat(value[i]), weight, sums[i]);
  }
  OCTAVO_UNROLL for (int i = 0; i < Width; ++i) results[first + i] = sums[i] * scale;
}

void attend_float(const Head& head, int64_t first_query, int64_t query_count) {
  const FloatAttentionScratch scratch(head.scratch, head.key_count, head.depth, head.value_depth);
  const QueryBlock block(head, first_query, query_count);
  Floats *features = scratch.features, *scores = scratch.scores;
  block.load_queries(head, features);

  Floats highest = splat(QueryBlock::kLowestScore);
  for (int64_t key = block.first_key; key < block.end_key; key += kAttentionTile) {
    const float* keys[kAttentionTile];
    Floats sums[kAttentionTile];
    OCTAVO_UNROLL for (int i = 0; i < kAttentionTile; ++i) {
      keys[i] = head.keys + head.key_rows[least(key + i, block.end_key - 1)] * head.key_stride;
      sums[i] = splat(0.0f);
    }
    for (int64_t feature = 0; feature < head.depth; ++feature) {
      const Floats queries = features[feature];
      OCTAVO_UNROLL for (int i = 0; i < kAttentionTile; ++i) sums[i] =
          fma(splat(keys[i][feature]), queries, sums[i]);
    }
    OCTAVO_UNROLL for (int i = 0; i < kAttentionTile; ++i) {
      const Floats score = sums[i] * splat(head.scale);
      scores[key + i] = score;
      highest = max(score, highest);
    }
  }
  if (!block.plain) highest = block.adjust(head, scores);

  Floats total = splat(0.0f);
  for (int64_t key = block.first_key; key < block.end_key; ++key) {
    scores[key] = decay(scores[key] - highest);
    total = total + scores[key];
  }

  const Floats scale = inverse_total(total);
  int64_t feature = 0;
  for (; feature + kAttentionTile <= head.value_depth; feature += kAttentionTile) {
    weigh_float_values<kAttentionTile>(head, block, scores, feature, scale, features);
  }
  for (; feature < head.value_depth; ++feature)
    weigh_float_values<1>(head, block, scores, feature, scale, features);
  block.store_results(head, features);
}

size_t float_attention_bytes(int64_t keys, int64_t depth, int64_t value_depth) {
  return FloatAttentionScratch(nullptr, keys, depth, value_depth).bytes;
}

constexpr AttentionKernel kFloatAttention = {float_attention_bytes, nullptr, attend_float};
