// Float attention over the pages of a KV cache, with the bits of float_attention.h.
//
// Many queries copy the pages into that kernel's panels. A few would leave its lanes idle, so here the keys
// lie along the lanes for the scores, and the features for the values. Either way a score is one FMA chain
// along the depth, and a result is one along the keys.
#pragma once

// The sums that a tile holds in registers, and the most pages or vectors of features that it spans.
constexpr int kCachedSums = kAttentionTile < 16 ? 4 : 16, kCachedTileWidth = 4;
constexpr int64_t kPagesAhead = 4;

template <class Number>
struct Pages {
  const CachedHead& head;

  // A page past the sequence's last is its last.
  OCTAVO_INLINE Number* keys(int64_t page) const {
    return reinterpret_cast<Number*>(head.memory + head.pages[least(page, (head.key_count - 1) / kLanes)] *
                                                       head.page_bytes);
  }
  OCTAVO_INLINE Number* values(int64_t page, int64_t feature) const {
    return keys(page) + (head.depth + feature) * kLanes;
  }
  OCTAVO_INLINE float* biases(int64_t page) const {
    return reinterpret_cast<float*>(
        keys(page) +
        round_up((head.depth + round_up(head.value_depth, kLanes)) * kLanes, 64 / sizeof(Number)));
  }

  void append(const NewTokens& tokens, int64_t first, int64_t end) const {
    for (int64_t count; first < end; first += count) {
      const int64_t page = first / kLanes, lane = first % kLanes, row = first - tokens.first_key;
      count = least(kLanes - lane, end - first);
      append_keys(tokens.keys + row * tokens.key_stride, tokens.key_stride, count, keys(page) + lane);
      for (int64_t token = 0; token < count; ++token) {
        const float* from = tokens.values + (row + token) * tokens.value_stride;
        for_each_vector(head.value_depth, [&](int64_t at, auto lanes) {
          store_numbers(values(page, at) + (lane + token) * kLanes, lanes.get(from + at));
        });
        for (int64_t query_head = 0; query_head < head.biased_heads; ++query_head)
          biases(page)[query_head * kLanes + lane + token] =
              tokens.biases[query_head * tokens.bias_stride + row + token];
      }
    }
  }

  void append_keys(const float* rows, int64_t stride, int64_t count, Number* to) const {
    for_each_vector(head.depth, [&](int64_t at, auto lanes) {
      if (count == kLanes) {
        Floats features[kLanes];
        for (int64_t row = 0; row < kLanes; ++row) features[row] = lanes.get(rows + row * stride + at);
        transpose(features);
        for (int64_t i = 0; i < lanes.count; ++i) store_numbers(to + (at + i) * kLanes, features[i]);
        return;
      }
      for (int64_t row = 0; row < count; ++row) {
        Number features[kLanes];
        store_numbers(features, lanes.get(rows + row * stride + at));
        for (int64_t i = 0; i < lanes.count; ++i) to[(at + i) * kLanes + row] = features[i];
      }
    });
  }

  // Fills the panels of `work`, whose keys are the last of these and start a page.
  void prepare(const Head& work) const {
    const Attention<FloatAttention>::Prepared prepared(work);
    const int64_t first_page = work.key_columns[0] / kLanes;
    for (int64_t first = 0; first < work.key_count; first += kLanes) {
      const int64_t page = first_page + first / kLanes, count = least(kLanes, work.key_count - first);
      Floats* panel = prepared.keys.features + first / kLanes * head.depth;
      const Number* from = keys(page);
      for (int64_t at = 0; at < head.depth; ++at) panel[at] = load_numbers(from + at * kLanes);
      // What a page holds past its last key is stale, and that kernel takes the highest score of a whole
      // panel.
      for (int64_t at = 0; count < kLanes && at < head.depth; ++at) {
        float* lanes = reinterpret_cast<float*>(panel + at);
        for (int64_t lane = count; lane < kLanes; ++lane) lanes[lane] = lanes[count - 1];
      }
      for (int64_t at = 0; at < head.value_depth; at += kLanes) {
        float* to = prepared.values.panels + at * prepared.values.stride + first * kLanes;
        from = values(page, at);
        for (int64_t key = 0; key < count; ++key) store(to + key * kLanes, load_numbers(from + key * kLanes));
      }
    }
  }

  // What comes between a page's scaled products and the softmax, in the order of `Attention::score_run`.
  OCTAVO_NOINLINE void adjust(const CachedQuery& query, int64_t page) const {
    const int64_t first = page * kLanes;
    Floats score = load(query.scores + first);
    if (head.soft_cap) score = tanh(score * splat(1.0f / head.soft_cap)) * splat(head.soft_cap);
    if (query.distance_bias) {
      float terms[kLanes] = {};
      for (int64_t key = first; key < least(first + kLanes, query.end_key); ++key)
        terms[key - first] = query.distance_bias[-key];
      score = score + load(terms);
    }
    if (head.biased_heads) score = score + load(biases(page) + query.biased_head * kLanes);
    const auto before = [&](int64_t key) {
      return lane_numbers() < splat(static_cast<float>(most<int64_t>(0, least(key - first, kLanes))));
    };
    const Floats hidden = splat(-kInfinity);
    store(query.scores + first,
          select(before(query.first_key), hidden, select(before(query.end_key), score, hidden)));
  }

  template <int Height>
  OCTAVO_NOINLINE void score(const CachedQuery* queries, int64_t first_page, int64_t end_page) const {
    constexpr int kWidth = least(kCachedSums / Height, kCachedTileWidth);
    const int64_t depth = head.depth;
    const bool is_plain = !head.soft_cap && !head.biased_heads && !queries->distance_bias;
    const float* features[Height];
    OCTAVO_UNROLL for (int r = 0; r < Height; ++r) features[r] = queries[r].features;
    for (int64_t page = first_page; page < end_page; page += kWidth) {
      const Number *panels[kWidth], *ahead[kWidth];
      Floats sums[Height][kWidth];
      OCTAVO_UNROLL for (int p = 0; p < kWidth; ++p) {
        const int64_t next = page + p + kPagesAhead;
        panels[p] = keys(least(page + p, end_page - 1));
        ahead[p] = next < end_page ? keys(next) : values(first_page + next - end_page, 0);
        OCTAVO_UNROLL for (int r = 0; r < Height; ++r) sums[r][p] = splat(0.0f);
      }
      for (int64_t at = 0; at < depth; ++at) {
        OCTAVO_UNROLL for (int p = 0; p < kWidth; ++p) {
          __builtin_prefetch(ahead[p] + at * kLanes, 0, 2);
          const Floats panel = load_numbers(panels[p] + at * kLanes);
          OCTAVO_UNROLL for (int r = 0; r < Height; ++r) sums[r][p] =
              fma(splat(features[r][at]), panel, sums[r][p]);
        }
      }
      OCTAVO_UNROLL for (int p = 0; p < kWidth; ++p) {
        const int64_t first = (page + p) * kLanes;
        OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
          if (page + p >= end_page) continue;
          const CachedQuery& query = queries[r];
          store(query.scores + first, sums[r][p] * splat(head.scale));
          if (!is_plain || first < query.first_key || first + kLanes > query.end_key) adjust(query, page + p);
        }
      }
    }
  }

  // `weights` has a row of `stride` for each query.
  template <int Height, int Width>
  OCTAVO_NOINLINE void mix(const CachedQuery* queries, KeyRun run, const float* weights, int64_t stride,
                           int64_t feature) const {
    Floats sums[Height][Width];
    float totals[Height] = {};
    OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
      OCTAVO_UNROLL for (int v = 0; v < Width; ++v) sums[r][v] = splat(0.0f);
    }
    for (int64_t key = run.first; key < run.end;) {
      const int64_t page = key / kLanes, end = least(run.end, (page + 1) * kLanes);
      const Number *from = values(page, feature) + key % kLanes * kLanes,
                   *ahead = values(page + kPagesAhead, feature);
      for (; key < end; ++key, from += kLanes, ahead += kLanes) {
        Floats panel[Width];
        OCTAVO_UNROLL for (int v = 0; v < Width; ++v) {
          __builtin_prefetch(ahead + v * kLanes * kLanes, 0, 2);
          panel[v] = load_numbers(from + v * kLanes * kLanes);
        }
        OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
          const float weight = weights[r * stride + key];
          totals[r] += weight;
          OCTAVO_UNROLL for (int v = 0; v < Width; ++v) sums[r][v] = fma(splat(weight), panel[v], sums[r][v]);
        }
      }
    }
    OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
      const Floats scale = inverse_total(splat(totals[r]));
      OCTAVO_UNROLL for (int v = 0; v < Width; ++v) {
        const int64_t at = feature + v * kLanes;
        store_first(queries[r].output + at, sums[r][v] * scale, least(kLanes, head.value_depth - at));
      }
    }
  }

  template <int Height>
  void weigh(const CachedQuery* queries, int64_t first_feature, int64_t end_feature, float* weights) const {
    const KeyRun run{queries[0].first_key, queries[Height - 1].end_key}, panels = run.whole_panels();
    const int64_t stride = queries[Height > 1].scores - queries->scores;
    for (int r = 0; r < Height; ++r) {
      const float* scores = queries[r].scores;
      Floats highest = splat(kLowestScore);
      for (int64_t at = panels.first; at < panels.end; at += kLanes)
        highest = max(load(scores + at), highest);
      highest = splat(max_lane(highest));
      for (int64_t at = panels.first; at < panels.end; at += kLanes)
        store(weights + r * stride + at, decay(load(scores + at) - highest));
    }
    constexpr int kWidth = least(kCachedSums / Height, kCachedTileWidth);
    for (int64_t feature = first_feature; feature < end_feature; feature += kWidth * kLanes) {
      with_count<kWidth>(divide_up(end_feature - feature, kLanes), [&](auto width) {
        mix<Height, width.value>(queries, run, weights, stride, feature);
      });
    }
  }
};

template <class Work>
OCTAVO_INLINE void with_pages(const CachedHead& head, const Work& work) {
  head.halves ? work(Pages<uint16_t>{head}) : work(Pages<float>{head});
}

void append_to_cache(const CachedHead& head, const NewTokens& tokens, int64_t first, int64_t end) {
  with_pages(head, [&](auto pages) { pages.append(tokens, first, end); });
}

void prepare_from_cache(const CachedHead& head, const Head& work) {
  with_pages(head, [&](auto pages) { pages.prepare(work); });
}

void score_cached(const CachedHead& head, const CachedQuery* queries, int64_t count, int64_t first_page,
                  int64_t end_page) {
  with_pages(head, [&](auto pages) {
    with_count<kCachedTileRows>(
        count, [&](auto rows) { pages.template score<rows.value>(queries, first_page, end_page); });
  });
}

void weigh_cached(const CachedHead& head, const CachedQuery* queries, int64_t count, int64_t first_feature,
                  int64_t end_feature, float* weights) {
  with_pages(head, [&](auto pages) {
    with_count<kCachedTileRows>(count, [&](auto rows) {
      pages.template weigh<rows.value>(queries, first_feature, end_feature, weights);
    });
  });
}

constexpr CachedAttentionKernel kCachedAttention = {append_to_cache, prepare_from_cache, score_cached,
                                                    weigh_cached};
