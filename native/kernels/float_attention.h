// Attention in float. Each score is one FMA chain along the depth, and each result one along the keys.
#pragma once

// Adds to sums[i] each lane of `vectors` times numbers[i], numbers[16 + i], ...
template <int Width>
OCTAVO_INLINE void fma_tile(const Floats* vectors, const float* numbers, int64_t count,
                            Floats (&sums)[Width]) {
  for (const Floats* end = vectors + count; vectors < end; ++vectors, numbers += kLanes) {
    const Floats vector = *vectors;
    OCTAVO_UNROLL for (int i = 0; i < Width; ++i) sums[i] = fma(splat(numbers[i]), vector, sums[i]);
  }
}

// Calls work(first, Count<width>) for the tiles that cover a panel's first `count` places. Where a vector
// takes several registers, six sums fit: two more than beside the temporaries of integer products.
template <class Work>
OCTAVO_INLINE void for_each_tile(int64_t count, const Work& work) {
  if constexpr (kAttentionTile < 6) {
    work(0, Count<6>{});
    for (int64_t first = 6; first < least(count, kLanes); first += 5) work(first, Count<5>{});
  } else {
    for (int64_t first = 0; first < least(count, kLanes); first += kAttentionTile)
      work(first, Count<kAttentionTile>{});
  }
}

struct FloatAttention {
  static constexpr int64_t kRun = 128;
  static constexpr bool kCentred = false;

  struct Keys {
    Floats* features;  // [panel][depth]

    Keys(Carver& carver, const Head& head, int64_t panels)
        : features(carver.take<Floats>(panels * head.depth)) {}

    void put(const Head& head, int64_t panel, const Floats* from) const {
      for (int64_t at = 0; at < head.depth; ++at) features[panel * head.depth + at] = from[at];
    }
  };
  using Queries = Keys;

  OCTAVO_NOINLINE static Floats score(const Head& head, const Queries& queries, int64_t index,
                                      const Keys& keys, KeyRun run, Floats* scores) {
    const int64_t depth = head.depth;
    const Floats* vectors = queries.features + index * depth;
    const float scale = head.scale;
    Floats highest = splat(kLowestScore);
    for (int64_t key = run.first; key < run.end; key += kLanes, scores += kLanes) {
      const auto* panel = reinterpret_cast<const float*>(keys.features + key / kLanes * depth);
      for_each_tile(run.end - key, [&](int64_t first, auto width) OCTAVO_INLINE_LAMBDA {
        Floats sums[width.value];
        OCTAVO_UNROLL for (Floats& sum : sums) sum = splat(0.0f);
        fma_tile(vectors, panel + first, depth, sums);
        OCTAVO_UNROLL for (int i = 0; i < width.value; ++i) {
          scores[first + i] = sums[i] = sums[i] * splat(scale);
          highest = max(sums[i], highest);
        }
      });
    }
    return highest;
  }

  struct Values {
    using Sum = Floats;
    int64_t depth, stride;  // the stride is odd, so that panels fall in different sets of the cache
    float* panels;          // [depth / 16][stride][16]

    Values(Carver& carver, const Head& head)
        : depth(head.value_depth),
          stride(head.key_count | 1),
          panels(carver.take<float>(round_up(depth, kLanes) * stride)) {}

    void prepare(const KeyRows& rows, float*, Floats*) const {
      rows.by_panel([&](int64_t first, int64_t end) {
        for_each_vector(depth, [&](int64_t at, auto lanes) {
          for (int64_t key = first; key < end; ++key) {
            const Floats value = lanes.get(rows(key) + at);
            store(panels + at * stride + key * kLanes, rows.head.halves ? rounded_to_halves(value) : value);
          }
        });
      });
    }

    OCTAVO_NOINLINE void weigh(const Head&, QueryBlock& block, KeyRun keys, Floats* results) const {
      const int64_t count = keys.end - keys.first;
      Floats* weights = block.scores_at(keys.first);
      const Floats highest = block.highest;
      Floats total = block.total;
      int64_t key = 0;
      for (; key + 2 <= count; key += 2) {
        const auto pair =
            decay(bundle_of<2>([&](int i) OCTAVO_INLINE_LAMBDA { return weights[key + i] - highest; }));
        OCTAVO_UNROLL for (int i = 0; i < 2; ++i) total = total + (weights[key + i] = pair.part[i]);
      }
      if (key < count) total = total + (weights[key] = decay(weights[key] - highest));
      block.total = total;

      for (int64_t feature = 0; feature < depth; feature += kLanes, results += kLanes) {
        const float* panel = panels + feature * stride + keys.first * kLanes;
        for_each_tile(depth - feature, [&](int64_t first, auto width) OCTAVO_INLINE_LAMBDA {
          Floats sums[width.value];
          OCTAVO_UNROLL for (int i = 0; i < width.value; ++i) sums[i] = results[first + i];
          fma_tile(weights, panel + first, count, sums);
          OCTAVO_UNROLL for (int i = 0; i < width.value; ++i) results[first + i] = sums[i];
        });
      }
    }

    void finish(const Floats* sums, const Floats& total, Floats* results) const {
      const Floats scale = inverse_total(total);
      for (int64_t feature = 0; feature < round_up(depth, kLanes); ++feature)
        results[feature] = sums[feature] * scale;
    }
  };
};
