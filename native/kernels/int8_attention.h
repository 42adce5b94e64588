// Attention with both products in integers.
//
// Queries, and keys less their mean, have a symmetric scale for each token; values less their mean have one
// for each feature; the weights are round(255 * e^(score - highest)). Taking the mean off the keys changes no
// softmax. Taking it off the values means that the many weights that round to zero still count as the mean.
//
// *Coarse* attention has a shorter exponential, and scales under which AVX2 can add products in 16 bits.
#pragma once

// Joins code(0), code(1), ... into words of `Codes` each, lane by lane.
template <int Codes, class Code>
OCTAVO_INLINE Ints join_codes(const Code& code) {
  constexpr int kBits = 32 / Codes;
  const Ints mask = splat((1 << kBits) - 1);
  Ints word = shift_left(code(Codes - 1), 32 - kBits) | (code(0) & mask);
  if constexpr (Codes == 4) word = word | shift_left(code(1) & mask, 8) | shift_left(code(2) & mask, 16);
  return word;
}

// A NaN or an infinity anywhere makes the scale NaN, which carries it to the result.
OCTAVO_INLINE Floats symmetric_scale(Floats largest) {
  return max(splat(kSmallestScale), largest / splat(127.0f)) + (largest - largest);
}

// What a token's codes keep to in coarse attention, before they are rounded. Of each 16 features, 0, 1, 4, 5,
// ... are one *octet*, and the rest another. int8_avx2_attention.h says what follows from these limits.
struct CodeLimits {
  float pair_sum, octet_length;
};
constexpr CodeLimits kQueryLimits = {127, 158}, kKeyLimits = {254, 203};

// A scale for the token in each lane.
OCTAVO_NOINLINE Floats token_scales(const Head& head, const Floats* features, CodeLimits limits) {
  Ints largest = splat(0);  // in the integer order of the bits, NaN is the largest
  for (int64_t at = 0; at < head.depth; ++at) largest = max(largest, as_ints(abs(features[at])));
  const Floats scale = symmetric_scale(as_floats(largest));
  if (!head.coarse) return scale;

  const Floats inverse = splat(1.0f) / scale;
  Floats pair_sum = splat(0.0f), squares = splat(0.0f);
  for (int64_t octet = 0; octet < round_up(head.depth, kLanes) / 8; ++octet) {
    const Floats* pair = features + octet / 2 * kLanes + octet % 2 * 2;
    Floats sum = splat(0.0f);
    for (int left = 4; left > 0; --left, pair += 4) {
      const Floats a = pair[0] * inverse, b = pair[1] * inverse;
      pair_sum = max(abs(a + b), pair_sum);
      sum = sum + fma(a, a, b * b);
    }
    squares = max(sum, squares);
  }
  float lengths[kLanes];
  store(lengths, squares);
  for (float& length : lengths) length = __builtin_sqrtf(length);
  const Floats excess = max(pair_sum / splat(limits.pair_sum), load(lengths) / splat(limits.octet_length));
  return scale * max(excess, splat(1.0f));
}

template <int Codes>
OCTAVO_NOINLINE void quantize_across(const Floats* features, const Floats& scale, int64_t count,
                                     Ints* words) {
  const Floats inverse = splat(1.0f) / scale;
  for (int64_t word = 0; word < count; ++word, features += Codes)
    words[word] =
        join_codes<Codes>([&](int i) OCTAVO_INLINE_LAMBDA { return round_to_ints(features[i] * inverse); });
}

// Panels of tokens as codes, a token to a lane.
struct TokenCodes {
  int64_t stride;
  Ints* words;  // [panel][stride]
  Floats* scales;

  TokenCodes(Carver& carver, int64_t panels, int64_t panel_words)
      : stride(panel_words), words(carver.take<Ints>(panels * stride)), scales(carver.take<Floats>(panels)) {}

  Ints* panel_at(int64_t panel) const { return words + panel * stride; }
};

// Adds to sums[i] the dot product of each lane of `vectors` with words[i], words[16 + i], ...
// Its callers are out of line, because among the driver's values GCC spills the sums.
OCTAVO_INLINE void dot_tile(const Ints* vectors, const int32_t* words, int64_t count,
                            Ints (&sums)[kAttentionTile]) {
  for (const Ints* end = vectors + count; vectors < end; ++vectors, words += kLanes) {
    const Ints vector = *vectors;
    OCTAVO_UNROLL for (int i = 0; i < kAttentionTile; ++i) sums[i] =
        dot(sums[i], vector, splat(read<int32_t>(words + i)));
  }
}

// Adds 128 to each signed byte of a word.
OCTAVO_INLINE Ints lifted(Ints words) {
  const Ints signs = splat(static_cast<int32_t>(0x80808080));
  return (words | signs) - (words & signs);
}

// The two products, where `dot` multiplies bytes. One side must be unsigned, so queries are lifted by 128,
// and each key's sum starts by cancelling that.
template <bool PairsSaturate>
struct AttentionProducts {
  struct Queries : TokenCodes {
    Queries(Carver& carver, const Head& head, int64_t panels)
        : TokenCodes(carver, panels, divide_up(head.depth, 4)) {}

    void put(const Head& head, int64_t panel, const Floats* features) const {
      const Floats scale = token_scales(head, features, kQueryLimits);
      Ints* codes = panel_at(panel);
      quantize_across<4>(features, scale, stride, codes);
      for (int64_t word = 0; word < stride; ++word) codes[word] = lifted(codes[word]);
      scales[panel] = scale * splat(head.scale);
    }
  };

  struct Keys : TokenCodes {
    int32_t* starts;

    Keys(Carver& carver, const Head& head, int64_t panels)
        : TokenCodes(carver, panels, divide_up(head.depth, 4)),
          starts(carver.take<int32_t>(panels * kLanes)) {}

    void put(const Head& head, int64_t panel, const Floats* features) const {
      scales[panel] = token_scales(head, features, kKeyLimits);
      Ints* codes = panel_at(panel);
      quantize_across<4>(features, scales[panel], stride, codes);
      Ints excess = splat(0);
      for (int64_t word = 0; word < stride; ++word) excess = dot(excess, lifted(splat(0)), codes[word]);
      store(starts + panel * kLanes, splat(0) - excess);
    }
  };

  // Keys past the last repeat it, so whole tiles leave the highest score as it is.
  OCTAVO_NOINLINE static Floats score(const Head&, const Queries& queries, int64_t index, const Keys& shared,
                                      KeyRun run, Floats* scores) {
    const Keys keys = shared;  // copies, which no store can alias
    const Floats query_scale = queries.scales[index];
    const Ints* vectors = queries.panel_at(index);
    const auto* key_scales = reinterpret_cast<const float*>(keys.scales);
    Floats highest[2] = {splat(kLowestScore), splat(kLowestScore)};
    for (int64_t key = run.first; key < run.end; key += kAttentionTile, scores += kAttentionTile) {
      Ints sums[kAttentionTile];
      OCTAVO_UNROLL for (int i = 0; i < kAttentionTile; ++i) sums[i] = splat(keys.starts[key + i]);
      const auto* words = reinterpret_cast<const int32_t*>(keys.panel_at(key / kLanes));
      dot_tile(vectors, words + key % kLanes, keys.stride, sums);
      OCTAVO_UNROLL for (int i = 0; i < kAttentionTile; ++i) {
        scores[i] = to_floats(sums[i]) * splat(read<float>(key_scales + key + i)) * query_scale;
        highest[i % 2] = max(scores[i], highest[i % 2]);
      }
    }
    return max(highest[0], highest[1]);
  }

  // Adds `count` words of weights times as many of each feature's codes, whose panels are `stride` apart.
  OCTAVO_NOINLINE static void weigh(const Ints* weights, int64_t count, const int32_t* codes, int64_t stride,
                                    int64_t depth, Ints* results) {
    int32_t taken[kLanes] = {};  // from each feature's sum, by the centre that `dot` takes off the weights
    for (int64_t feature = 0; feature < depth; feature += kAttentionTile) {
      const int32_t* words = codes + feature / kLanes * stride;
      if (kDotCentre && feature % kLanes == 0) {
        Ints sum = splat(0);
        for (int64_t word = 0; word < count; ++word) sum = dot(sum, splat(0), load(words + word * kLanes));
        store(taken, sum);
      }
      Ints sums[kAttentionTile];
      OCTAVO_UNROLL for (int i = 0; i < kAttentionTile; ++i) sums[i] =
          kDotCentre ? results[feature + i] - splat(taken[feature % kLanes + i]) : results[feature + i];
      dot_tile(weights, words + feature % kLanes, count, sums);
      OCTAVO_UNROLL for (int i = 0; i < kAttentionTile; ++i) results[feature + i] = sums[i];
    }
  }
};

// 255 * e^x for x <= 0, within 3e-6 of itself. That is far finer than a code, and two steps shorter than
// `decay`.
template <class V>
OCTAVO_INLINE V byte_weight(V x) {
  x = max(splat(-127.0f), x * splat(kLog2E));
  const V rounded = x + splat(kRounder), fraction = x - (rounded - splat(kRounder));
  return polynomial(fraction, {2.44362982f, 14.2561481f, 61.2614517f, 176.746668f, 255.0f}) *
         exp2_whole(rounded);
}

// The same within 0.2%, which is half a code at the most, and still exactly 255 at 0 and 0 from -88 down.
template <class V>
OCTAVO_INLINE V coarse_byte_weight(V x) {
  x = max(splat(-88.0f), x);
  const V rounded = fma(x, splat(kLog2E), splat(kRounder));
  const V fraction = fma(x, splat(kLog2E), splat(kRounder) - rounded);
  return polynomial(fraction, {61.1653f, 179.25f, 255.0f}) * exp2_whole(rounded);
}

// While it weighs its first scores, a block fetches rows that are needed soon, and that another core may
// hold. Those of its results are among them. A short head adds the next head's share of the block's rows. The
// cache could not keep that for a long one, which adds the next task's queries.
struct RowFetcher {
  static constexpr int64_t kCachedFloats = 1 << 16;
  const Head& head;
  int64_t row, end, rows_per_step;

  RowFetcher(const Head& current, int64_t first_row, int64_t rows, int64_t steps)
      : head(current), row(first_row), end(first_row + rows), rows_per_step(divide_up(rows, steps)) {}

  OCTAVO_INLINE void step() {
    if (row == end) return;
    for (const int64_t last = least(row + rows_per_step, end); row < last; ++row) {
      fetch_row(head.output + row * head.output_stride, head.value_depth);
      if (head.key_count * (2 * head.depth + head.value_depth) > kCachedFloats) {
        fetch_row(head.queries + (row + kMostQueryBlocks * kLanes) * head.query_stride, head.depth);
        continue;
      }
      fetch_row(head.queries + row * head.query_stride + head.depth, head.depth);
      if (row >= head.key_count) continue;
      fetch_row(head.keys + head.key_rows[row] * head.key_stride + head.depth, head.depth);
      fetch_row(head.values + head.key_rows[row] * head.value_stride + head.value_depth, head.value_depth);
    }
  }
};

// Turns scores into `count` words of four weights, and adds them to the block's total before they are
// rounded.
template <bool Coarse>
OCTAVO_NOINLINE void round_weights(const Floats* scores, int64_t count, RowFetcher fetcher, QueryBlock& block,
                                   Ints* words) {
  const Floats highest = block.highest;
  Floats total = block.total;
  for (int64_t word = 0; word < count; ++word, scores += 4) {
    fetcher.step();
    Ints codes = splat(0);
    OCTAVO_UNROLL for (int first = 0; first < 4; first += kWordCodes) {
      const auto below =
          bundle_of<kWordCodes>([&](int i) OCTAVO_INLINE_LAMBDA { return scores[first + i] - highest; });
      const auto weights = Coarse ? coarse_byte_weight(below) : byte_weight(below);
      OCTAVO_UNROLL for (int i = 0; i < kWordCodes; ++i) {
        total = total + weights.part[i];
        codes = codes | shift_left(round_to_ints(weights.part[i]), 8 * (first + i));
      }
    }
    words[word] = codes;
  }
  block.total = total;
}

constexpr int64_t kInt8AttentionRun = 256;

template <class Products>
struct Int8Attention : Products {
  static constexpr int64_t kRun = kInt8AttentionRun;
  static constexpr bool kCentred = true;

  struct Values {
    using Sum = Ints;
    int64_t width, stride;  // an odd number of vectors, so that panels fall in different sets of the cache
    int32_t* codes;         // [width / 16][stride], in words of four keys, with a feature to a lane
    float *mean, *scales;

    Values(Carver& carver, const Head& head)
        : width(round_up(head.value_depth, kLanes)),
          stride((divide_up(head.key_count, 4) | 1) * kLanes),
          codes(carver.take<int32_t>(width / kLanes * stride)),
          mean(carver.take<float>(width)),
          scales(carver.take<float>(width)) {}

    void prepare(const KeyRows& rows, float* copy, Floats* room) const {
      const int64_t count = rows.head.key_count, row_width = width;
      copy_and_average(rows, copy, mean, scales, room);
      // The last word may repeat the last key, whose weight is zero there.
      for (int64_t key = count; key % 4; ++key)
        std::memcpy(copy + key * width, copy + (count - 1) * width, width * sizeof(float));
      for (int64_t at = 0; at < width; at += kLanes) {
        store(scales + at, symmetric_scale(load(scales + at)));
        room[at / kLanes] = splat(1.0f) / load(scales + at);
      }
      for (int64_t first = 0; first < count; first += 4 * kLanes) {
        for (int64_t at = 0; at < width; at += kLanes) {
          const Floats centre = load(mean + at), inverse = room[at / kLanes];
          int32_t* words = codes + at / kLanes * stride + first / 4 * kLanes;
          for (int64_t key = first; key < least(first + 4 * kLanes, count); key += 4, words += kLanes) {
            store(words, join_codes<4>([&](int i) OCTAVO_INLINE_LAMBDA {
                    return round_to_ints((load(copy + (key + i) * row_width + at) - centre) * inverse);
                  }));
          }
        }
      }
    }

    void weigh(const Head& head, QueryBlock& block, KeyRun keys, Ints* sums) const {
      const int64_t first = round_down(keys.first, 4), count = divide_up(keys.end - first, 4);
      for (int64_t key = first; key < keys.first; ++key) *block.scores_at(key) = splat(-kInfinity);
      for (int64_t key = keys.end; key % 4; ++key) *block.scores_at(key) = splat(-kInfinity);
      const RowFetcher fetcher(head, block.first, keys.first == block.reached.first ? block.count : 0, count);
      Ints weights[kRun / 4];
      (head.coarse ? round_weights<true> : round_weights<false>)(block.scores_at(first), count, fetcher,
                                                                 block, weights);
      Products::weigh(weights, count, codes + first / 4 * kLanes, stride, head.value_depth, sums);
    }

    void finish(const Ints* sums, const Floats& total, Floats* results) const {
      const Floats scale = inverse_total(total);
      const Floats sees_keys = select(total < splat(kSmallestScale), splat(0.0f), splat(1.0f));
      for (int64_t at = 0; at < width; ++at)
        results[at] = fma(to_floats(sums[at]), scale * splat(scales[at]), sees_keys * splat(mean[at]));
    }
  };
};
