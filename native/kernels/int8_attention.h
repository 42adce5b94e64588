// Attention with both products in integers.
//
// Queries, and keys less their mean, have a symmetric scale for each token; values less their mean have one
// for each feature; the weights are round(255 * e^(score - highest)). Taking the mean off the keys changes no
// softmax. Taking it off the values means that the many weights that round to zero still count as the mean.
#pragma once

constexpr int kCodeBits = 32 / kWordCodes;
// Where `dot` needs one side unsigned, queries are raised by this, and each key's sum starts by cancelling
// it.
constexpr int32_t kQueryLift = kWordCodes == 4 ? 128 : 0;

// Joins code(0), code(1), ... into words, lane by lane.
template <class Code>
OCTAVO_INLINE Ints join_codes(const Code& code) {
  Ints word = shift_left(code(kWordCodes - 1), 32 - kCodeBits);
  const Ints mask = splat((1 << kCodeBits) - 1);
  word = word | (code(0) & mask);
  if constexpr (kWordCodes == 4) word = word | shift_left(code(1) & mask, 8) | shift_left(code(2) & mask, 16);
  return word;
}

// A NaN or an infinity anywhere makes the scale NaN, which carries it to the result.
OCTAVO_INLINE Floats symmetric_scale(Floats largest) {
  return max(splat(kSmallestScale), largest / splat(127.0f)) + (largest - largest);
}

// The larger magnitude, by the integer order of the bits, in which NaN is largest.
OCTAVO_INLINE Floats widen(Floats largest, Floats value) {
  return as_floats(max(as_ints(largest), as_ints(abs(value))));
}

struct Int8AttentionScratch {
  int64_t depth_words, key_words, value_width;
  Floats* features;
  Ints* key_codes;  // [keys / 16][depth_words], a key to a lane
  float* key_scales;
  int32_t* key_starts;
  int32_t* value_codes;  // [value_width / 16][key_words][16], a feature to a lane
  float *key_mean, *value_mean, *value_scales;
  Ints *query_codes, *weight_codes;
  Floats* scores;
  size_t bytes;

  Int8AttentionScratch(std::byte* base, int64_t keys, int64_t depth, int64_t value_depth)
      : depth_words(divide_up(depth, kWordCodes)),
        key_words(divide_up(keys, kWordCodes)),
        value_width(round_up(value_depth, kLanes)) {
    Carver carver{base};
    const int64_t padded_keys = round_up(keys, kLanes);
    features = carver.take<Floats>(round_up(most(depth, value_depth), kLanes));
    key_codes = carver.take<Ints>(padded_keys / kLanes * depth_words);
    key_scales = carver.take<float>(padded_keys);
    key_starts = carver.take<int32_t>(padded_keys);
    value_codes = carver.take<int32_t>(key_words * value_width);
    key_mean = carver.take<float>(round_up(depth, kLanes));
    value_mean = carver.take<float>(value_width);
    value_scales = carver.take<float>(value_width);
    query_codes = carver.take<Ints>(depth_words);
    weight_codes = carver.take<Ints>(key_words);
    scores = carver.take<Floats>(padded_keys);
    bytes = carver.used;
  }
};

// Quantizes a token to a lane, and returns the scales. Features past `depth` are zero, up to a whole vector.
OCTAVO_INLINE Floats quantize_across(const Floats* features, int64_t depth, int32_t lift, Ints* words) {
  Floats largest = splat(0.0f);
  for (int64_t feature = 0; feature < depth; ++feature) largest = widen(largest, features[feature]);
  const Floats scale = symmetric_scale(largest), inverse = splat(1.0f) / scale;
  for (int64_t feature = 0; feature < depth; feature += kWordCodes) {
    *words++ = join_codes([&](int i) OCTAVO_INLINE_LAMBDA {
      return round_to_ints(features[feature + i] * inverse) + splat(lift);
    });
  }
  return scale;
}

OCTAVO_INLINE void mean_over_keys(const Head& head, const float* rows, int64_t stride, int64_t width,
                                  float* mean) {
  const Floats count = splat(static_cast<float>(most<int64_t>(head.key_count, 1)));
  for_each_vector(width, [&](int64_t at, auto lanes) {
    Floats sum = splat(0.0f);
    for (int64_t key = 0; key < head.key_count; ++key)
      sum = sum + lanes.get(rows + head.key_rows[key] * stride + at);
    store(mean + at, sum / count);
  });
}

void quantize_keys(const Head& head, const Int8AttentionScratch& scratch) {
  mean_over_keys(head, head.keys, head.key_stride, head.depth, scratch.key_mean);
  for (int64_t first = 0; first < head.key_count; first += kLanes) {
    load_across([&](int64_t key) { return head.keys + head.key_rows[first + key] * head.key_stride; },
                least(kLanes, head.key_count - first), head.depth, scratch.features);
    for (int64_t feature = 0; feature < head.depth; ++feature) {
      scratch.features[feature] = scratch.features[feature] - splat(scratch.key_mean[feature]);
    }
    Ints* words = scratch.key_codes + first / kLanes * scratch.depth_words;
    store(scratch.key_scales + first, quantize_across(scratch.features, head.depth, 0, words));
    if constexpr (kQueryLift != 0) {
      const Ints lifts = join_codes([](int) { return splat(kQueryLift); });
      Ints excess = splat(0);
      for (int64_t word = 0; word < scratch.depth_words; ++word) excess = dot(excess, lifts, words[word]);
      store(scratch.key_starts + first, splat(0) - excess);
    }
  }
}

void quantize_values(const Head& head, const Int8AttentionScratch& scratch) {
  mean_over_keys(head, head.values, head.value_stride, head.value_depth, scratch.value_mean);
  const int64_t count = head.key_count, stride = head.value_stride;
  const int32_t* rows = head.key_rows;
  for_each_vector(head.value_depth, [&](int64_t at, auto lanes) {
    const Floats mean = load(scratch.value_mean + at);
    const float* values = head.values + at;
    const auto centred = [&](int64_t key)
                             OCTAVO_INLINE_LAMBDA { return lanes.get(values + rows[key] * stride) - mean; };
    Floats largest = splat(0.0f);
    for (int64_t key = 0; key < count; ++key) largest = widen(largest, centred(key));
    const Floats scale = symmetric_scale(largest), inverse = splat(1.0f) / scale;
    store(scratch.value_scales + at, scale);
    int32_t* words = scratch.value_codes + at * scratch.key_words;
    // The last word may repeat the last key, whose weight is zero there.
    for (int64_t key = 0; key < count; key += kWordCodes, words += kLanes) {
      store(words, join_codes([&](int i) OCTAVO_INLINE_LAMBDA {
              return round_to_ints(centred(least(key + i, count - 1)) * inverse);
            }));
    }
  });
}

void prepare_int8_attention(const Head& head) {
  const Int8AttentionScratch scratch(head.scratch, head.key_count, head.depth, head.value_depth);
  quantize_keys(head, scratch);
  quantize_values(head, scratch);
}

// Adds to sums[i] the dot product of each lane of `vectors` with words[i], words[16 + i], ...
// Its callers are out of line, because among attend_int8's values GCC spills the sums.
OCTAVO_INLINE void dot_tile(const Ints* vectors, const int32_t* words, int64_t count,
                            Ints (&sums)[kAttentionTile]) {
  for (const Ints* end = vectors + count; vectors < end; ++vectors, words += kLanes) {
    const Ints vector = *vectors;
    OCTAVO_UNROLL for (int i = 0; i < kAttentionTile; ++i) sums[i] =
        dot(sums[i], vector, splat(read<int32_t>(words + i)));
  }
}

// Returns each query's highest score. Keys past the last repeat it, so whole tiles leave that as it is.
OCTAVO_NOINLINE Floats score_keys(const Int8AttentionScratch& shared, int64_t first_key, int64_t end_key,
                                  const Floats& shared_scale) {
  const Int8AttentionScratch scratch = shared;  // copies, which no store can alias
  const Floats query_scale = shared_scale;
  Floats highest[2] = {splat(QueryBlock::kLowestScore), splat(QueryBlock::kLowestScore)};
  for (int64_t key = first_key; key < end_key; key += kAttentionTile) {
    Ints sums[kAttentionTile];
    OCTAVO_UNROLL for (int i = 0; i < kAttentionTile; ++i) sums[i] =
        splat(kQueryLift ? scratch.key_starts[key + i] : 0);
    const auto* words =
        reinterpret_cast<const int32_t*>(scratch.key_codes + key / kLanes * scratch.depth_words);
    dot_tile(scratch.query_codes, words + key % kLanes, scratch.depth_words, sums);
    OCTAVO_UNROLL for (int i = 0; i < kAttentionTile; ++i) {
      const Floats score = to_floats(sums[i]) * splat(scratch.key_scales[key + i]) * query_scale;
      scratch.scores[key + i] = score;
      highest[i % 2] = max(score, highest[i % 2]);
    }
  }
  return max(highest[0], highest[1]);
}

OCTAVO_NOINLINE void weigh_values(const Int8AttentionScratch& shared, int64_t first_word, int64_t end_word,
                                  int64_t value_depth, const Floats& total) {
  const Int8AttentionScratch scratch = shared;
  const Floats scale = inverse_total(total);
  const Floats sees_keys = select(total < splat(kSmallestScale), splat(0.0f), splat(1.0f));
  int32_t taken[kLanes] = {};  // from each feature's sum, by the centre that `dot` takes off the weights
  for (int64_t feature = 0; feature < value_depth; feature += kAttentionTile) {
    const int32_t* words = scratch.value_codes + (feature / kLanes * scratch.key_words + first_word) * kLanes;
    if (kDotCentre && feature % kLanes == 0) {
      Ints sum = splat(0);
      for (int64_t word = 0; word < end_word - first_word; ++word)
        sum = dot(sum, splat(0), load(words + word * kLanes));
      store(taken, sum);
    }
    Ints sums[kAttentionTile];
    OCTAVO_UNROLL for (int i = 0; i < kAttentionTile; ++i) sums[i] =
        splat(kDotCentre ? -taken[feature % kLanes + i] : 0);
    dot_tile(scratch.weight_codes + first_word, words + feature % kLanes, end_word - first_word, sums);
    OCTAVO_UNROLL for (int i = 0; i < kAttentionTile; ++i) {
      scratch.features[feature + i] =
          fma(to_floats(sums[i]), scale * splat(scratch.value_scales[feature + i]),
              sees_keys * splat(scratch.value_mean[feature + i]));
    }
  }
}

// 255 * e^x for x <= 0, within 3e-6 of itself. That is far finer than a code, and two steps shorter than
// `decay`.
template <class V>
OCTAVO_INLINE V byte_weight(V x) {
  x = max(splat(-127.0f), x * splat(kLog2E));
  const V rounded = x + splat(kRounder), fraction = x - (rounded - splat(kRounder));
  return polynomial(fraction, {2.44362982f, 14.2561481f, 61.2614517f, 176.746668f, 255.0f}) *
         exp2_whole(rounded);
}

// A head is a few lines from each of many rows, which no hardware prefetcher follows and which another core
// may hold. So while it weighs its scores, a block fetches the next head's share of its own rows.
struct NextHead {
  const Head& head;
  int64_t row, end, rows_per_step;

  NextHead(const Head& current, const QueryBlock& block, int64_t steps)
      : head(current),
        row(block.first),
        end(block.first + block.count),
        rows_per_step(divide_up(block.count, most<int64_t>(steps, 1))) {}

  OCTAVO_INLINE void step() {
    for (const int64_t last = least(row + rows_per_step, end); row < last; ++row) {
      fetch(head.queries + row * head.query_stride, head.depth);

      if (row >= head.key_count) continue;
      fetch(head.keys + head.key_rows[row] * head.key_stride, head.depth);
      fetch(head.values + head.key_rows[row] * head.value_stride, head.value_depth);
    }
  }

  OCTAVO_INLINE static void fetch(const float* row, int64_t depth) {
    for (int64_t at = depth; at < 2 * depth; at += kLanes) __builtin_prefetch(row + at, 0, 2);
  }
};

void attend_int8(const Head& head, int64_t first_query, int64_t query_count) {
  const Int8AttentionScratch scratch(head.scratch, head.key_count, head.depth, head.value_depth);
  const QueryBlock block(head, first_query, query_count);
  Floats* scores = scratch.scores;
  block.load_queries(head, scratch.features);
  const Floats query_scale =
      quantize_across(scratch.features, head.depth, kQueryLift, scratch.query_codes) * splat(head.scale);

  const int64_t first_key = block.first_key / kAttentionTile * kAttentionTile, end_key = block.end_key;
  Floats highest = score_keys(scratch, first_key, end_key, query_scale);
  if (!block.plain) highest = block.adjust(head, scores);

  const int64_t first_word = first_key / kWordCodes, end_word = divide_up(end_key, kWordCodes);
  for (int64_t key = first_key; key < block.first_key; ++key) scores[key] = splat(-kInfinity);
  for (int64_t key = end_key; key < end_word * kWordCodes; ++key) scores[key] = splat(-kInfinity);
  Floats total = splat(0.0f);
  NextHead next_head(head, block, end_word - first_word);
  for (int64_t word = first_word; word < end_word; ++word) {
    next_head.step();
    const auto below = bundle_of<kWordCodes>(
        [&](int i) OCTAVO_INLINE_LAMBDA { return scores[word * kWordCodes + i] - highest; });
    const auto weights = byte_weight(below);
    Ints codes = splat(0);
    OCTAVO_UNROLL for (int i = 0; i < kWordCodes; ++i) {
      total = total + weights.part[i];
      codes = codes | shift_left(round_to_ints(weights.part[i]), i * kCodeBits);
    }
    scratch.weight_codes[word] = codes;
  }

  weigh_values(scratch, first_word, end_word, head.value_depth, total);
  block.store_results(head, scratch.features);
}

size_t int8_attention_bytes(int64_t keys, int64_t depth, int64_t value_depth) {
  return Int8AttentionScratch(nullptr, keys, depth, value_depth).bytes;
}

constexpr AttentionKernel kInt8Attention = {int8_attention_bytes, prepare_int8_attention, attend_int8};
