// A block of attention: sixteen queries, one to a lane, and the keys that they reach.
//
// With queries along the lanes, softmax needs no reduction across a vector, sums run in key order whatever
// the padding, and the scores that are held grow linearly with length. The other side of each product is in
// *panels*: sixteen keys or features side by side, at each step of the sum.
#pragma once

// Finite, so that a query whose scores are all minus infinity gets weights of zero and not NaN.
constexpr float kLowestScore = -3.40282347e38f;

constexpr int64_t round_down(int64_t value, int64_t step) { return value / step * step; }

OCTAVO_NOINLINE void load_across(const float* const (&rows)[kLanes], int64_t depth, Floats* features) {
  for_each_vector(depth, [&](int64_t at, auto lanes) {
    for (int64_t row = 0; row < kLanes; ++row) features[at + row] = lanes.get(rows[row] + at);
    transpose(features + at);
  });
}

// Reads up to 16 rows of `depth` features as one vector for each feature. Missing rows repeat the last, and
// features past `depth` are zero, up to a multiple of 16.
template <class RowAt>
OCTAVO_INLINE void load_across(const RowAt& row_at, int64_t count, int64_t depth, Floats* features) {
  const float* rows[kLanes];
  for (int64_t row = 0; row < kLanes; ++row) rows[row] = row_at(least(row, count - 1));
  load_across(rows, depth, features);
}

// A head is a few lines from each of many rows, which no hardware prefetcher follows.
OCTAVO_INLINE void fetch_row(const float* row, int64_t width) {
  for (int64_t at = 0; at < width; at += kLanes) __builtin_prefetch(row + at, 0, 2);
}

// Keys or values, in the order of the head's list.
struct KeyRows {
  const Head& head;
  const float* data;
  int64_t stride, width;

  OCTAVO_INLINE const float* operator()(int64_t key) const { return data + head.key_rows[key] * stride; }

  // Calls work(first, end) for each 16 keys, while the next are on their way.
  template <class Work>
  OCTAVO_INLINE void by_panel(const Work& work) const {
    for (int64_t first = 0; first < head.key_count; first += kLanes) {
      const int64_t end = least(first + kLanes, head.key_count);
      for (int64_t key = end; key < least(end + kLanes, head.key_count); ++key)
        fetch_row((*this)(key), width);
      work(first, end);
    }
  }
};

// Consecutive keys of the head's list.
struct KeyRun {
  int64_t first, end;

  bool empty() const { return first >= end; }
  KeyRun within(const KeyRun& other) const { return {most(first, other.first), least(end, other.end)}; }
  KeyRun whole_panels() const { return {round_down(first, kLanes), round_up(end, kLanes)}; }
};

// The keys whose columns are from `lowest` to `highest`.
KeyRun keys_between(const Head& head, int64_t lowest, int64_t highest) {
  const auto count_before = [&](int64_t column) {
    if (!head.key_count || column <= head.key_columns[0]) return int64_t{0};
    if (column > head.key_columns[head.key_count - 1]) return head.key_count;
    int64_t low = 0, high = head.key_count;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      head.key_columns[middle] < column ? low = middle + 1 : high = middle;
    }
    return low;
  };
  const int64_t first = count_before(lowest);
  return {first, most(first, count_before(highest + 1))};
}

struct QueryBlock {
  int64_t first, count;
  int32_t columns[kLanes];
  bool consecutive;
  KeyRun reached, common;  // by any of the queries, and by all
  Floats* scores;          // for the whole panels of `reached`
  Floats highest, total;   // of the scores and of the weights so far
  Floats mean_score;       // what centring the keys took off the scores, which only a cap needs back

  void start(const Head& head, int64_t first_query, int64_t query_count, Floats* room) {
    first = first_query, count = query_count, scores = room;
    for (int64_t lane = 0; lane < kLanes; ++lane)
      columns[lane] = head.query_columns[first + least(lane, count - 1)];
    consecutive = last_column() - columns[0] == count - 1;
    reached = keys_between(head, columns[0] - head.reach_back, last_column() + head.reach_ahead);
    common = keys_between(head, last_column() - head.reach_back, columns[0] + head.reach_ahead);
    highest = splat(kLowestScore), total = splat(0.0f);
  }

  int32_t last_column() const { return columns[kLanes - 1]; }
  OCTAVO_INLINE Floats* scores_at(int64_t key) const { return scores + (key - (reached.first & -kLanes)); }

  // table[offset + each query's column]. A whole vector must be readable from the first query's entry.
  OCTAVO_INLINE Floats by_column(const float* table, int64_t offset) const {
    return consecutive ? load(table + (offset + columns[0])) : gather(table, offset, 1);
  }

  OCTAVO_INLINE Floats gather(const float* table, int64_t offset, int64_t stride) const {
    float values[kLanes];
    for (int64_t lane = 0; lane < kLanes; ++lane) values[lane] = table[(offset + columns[lane]) * stride];
    return load(values);
  }

  // Whether nothing changes the products with these keys, nor with the others of their panels.
  bool takes_plain_scores(const Head& head, KeyRun keys) const {
    const KeyRun scored = keys.whole_panels().within({0, head.key_count});
    return !head.soft_cap && !head.distance_bias && !head.bias && !head.position_keys.rows &&
           !head.position_queries.rows && scored.first >= common.first && scored.end <= common.end;
  }

  OCTAVO_NOINLINE void cap(float limit, KeyRun keys) const {
    const Floats inverse = splat(1.0f / limit);
    for (Floats *score = scores_at(keys.first), *end = scores_at(keys.end); score < end; ++score)
      *score = tanh((*score + mean_score) * inverse) * splat(limit);
  }

  // Adds the biases, hides the keys that are out of a query's reach, and raises `highest`.
  OCTAVO_NOINLINE void adjust(const Head& head, KeyRun keys) {
    const auto change = [&](KeyRun part, const auto& changed) OCTAVO_INLINE_LAMBDA {
      for (int64_t key = part.first; key < part.end; ++key)
        *scores_at(key) = changed(*scores_at(key), head.key_columns[key]);
    };
    if (head.distance_bias)
      change(keys,
             [&](Floats score, int32_t column) { return score + by_column(head.distance_bias, -column); });
    if (head.bias) {
      change(keys, [&](Floats score, int32_t column) {
        const float* bias = head.bias + column * head.bias_key_stride;
        return score + gather(bias, -head.query_start, head.bias_query_stride);
      });
    }
    const Floats back = splat(static_cast<float>(head.reach_back)),
                 ahead = splat(static_cast<float>(-head.reach_ahead));
    const KeyRun edges[] = {{reached.first, common.first}, {common.end, reached.end}};
    for (const KeyRun& edge : edges) {
      change(keys.within(edge), [&](Floats score, int32_t column) {
        const Floats behind = to_floats(load(columns) - splat(column));
        return select(behind < ahead, splat(-kInfinity), select(back < behind, splat(-kInfinity), score));
      });
    }
    Floats so_far = highest;
    for (const Floats *score = scores_at(keys.first), *end = scores_at(keys.end); score < end; ++score)
      so_far = max(*score, so_far);
    highest = so_far;
  }

  // Overwrites `features`.
  OCTAVO_NOINLINE void store_results(const Head& head, Floats* features) const {
    float* output = head.output + first * head.output_stride;
    for_each_vector(head.value_depth, [&](int64_t at, auto lanes) {
      transpose(features + at);
      for (int64_t row = 0; row < count; ++row)
        lanes.put(output + row * head.output_stride + at, features[at + row]);
    });
  }
};

// The scaled product of the token in each lane with the keys' mean, which is null if they are not centred.
OCTAVO_NOINLINE Floats score_mean(const Head& head, const Floats* features, const float* key_mean) {
  Floats sum = splat(0.0f);
  for (int64_t at = 0; key_mean && at < head.depth; ++at) sum = fma(splat(key_mean[at]), features[at], sum);
  return sum * splat(head.scale);
}

// Zero for a query that sees no key.
OCTAVO_INLINE Floats inverse_total(Floats total) {
  return select(total < splat(kSmallestScale), splat(0.0f), splat(1.0f) / total);
}
