// The driver of attention. A few blocks of queries go through the keys together, a run at a time, so that
// each run is fetched once for them all: first for the scores, and then, when the highest are known, for the
// values.
//
// A *kind* of attention, float or int8, has:
//
//   Queries, Keys   room for some panels of tokens, and `put`, which fills one from its features
//   score           the scaled products of a panel of queries with some keys, which start a panel. It may go
//                   on to the end of their last panel, and returns each query's highest
//   Values          `prepare`; `weigh`, which adds a run's weights to the total and its values to the sums;
//                   and `finish`
//   kRun            how many keys a run has
//   kCentred        whether keys have their mean taken off
#pragma once

// Sums are in key order. `copy` has rows of whole vectors, which later passes read without fighting over a
// few sets of the cache. `spread`, if not null, gets each feature's largest distance from its mean, which is
// not finite if any value is not.
OCTAVO_NOINLINE void copy_and_average(const KeyRows& rows, float* copy, float* mean, float* spread,
                                      Floats* room) {
  const int64_t width = round_up(rows.width, kLanes), count = rows.head.key_count;
  Floats *sums = room, *lows = sums + width / kLanes, *highs = lows + width / kLanes;
  for_each_vector(rows.width, [&](int64_t at, auto lanes) {
    sums[at / kLanes] = splat(0.0f);
    lows[at / kLanes] = highs[at / kLanes] = count ? lanes.get(rows(0) + at) : splat(0.0f);
  });
  rows.by_panel([&](int64_t first, int64_t end) {
    for_each_vector(rows.width, [&](int64_t at, auto lanes) {
      const KeyRows row_at = rows;
      Floats sum = sums[at / kLanes], low = lows[at / kLanes], high = highs[at / kLanes];
      for (int64_t key = first; key < end; ++key) {
        const Floats x = lanes.get(row_at(key) + at);
        store(copy + key * width + at, x);
        sum = sum + x, low = min(x, low), high = max(x, high);
      }
      sums[at / kLanes] = sum, lows[at / kLanes] = low, highs[at / kLanes] = high;
    });
  });
  for (int64_t at = 0; at < width; at += kLanes) {
    const Floats centre = sums[at / kLanes] / splat(static_cast<float>(most<int64_t>(count, 1)));
    store(mean + at, centre);
    if (spread) store(spread + at, max(abs(lows[at / kLanes] - centre), abs(highs[at / kLanes] - centre)));
  }
}

template <class Kind>
struct Attention {
  // What is made of a head's keys and values, for all of its queries.
  struct Prepared {
    Carver carver;
    typename Kind::Keys keys;
    typename Kind::Values values;
    float* key_mean;
    Positions<Kind> positions;

    explicit Prepared(const Head& head)
        : carver{head.prepared},
          keys(carver, head, divide_up(head.key_count, kLanes)),
          values(carver, head),
          key_mean(Kind::kCentred ? carver.take<float>(round_up(head.depth, kLanes)) : nullptr),
          positions(carver, head) {}
  };

  struct Scratch {
    Carver carver;
    int64_t value_width;
    Floats* features;
    typename Kind::Queries queries;
    typename Kind::Values::Sum* sums;
    Floats* terms;
    Floats* scores;  // or, while preparing, a copy of the keys or values

    explicit Scratch(const Head& head)
        : carver{head.scratch},
          value_width(round_up(head.value_depth, kLanes)),
          features(carver.take<Floats>(widest(head))),
          queries(carver, head, kMostQueryBlocks),
          sums(carver.take<typename Kind::Values::Sum>(kMostQueryBlocks * value_width)),
          terms(carver.take<Floats>(Positions<Kind>::room(head))),
          scores(carver.take<Floats>(round_up(head.key_count, kLanes) *
                                     most(kMostQueryBlocks, Kind::kCentred ? widest(head) / kLanes : 0))) {}

    static int64_t widest(const Head& head) { return round_up(most(head.depth, head.value_depth), kLanes); }
    float* copy() const { return reinterpret_cast<float*>(scores); }
  };

  static size_t prepared_bytes(const Head& head) { return Prepared(head).carver.used; }
  static size_t scratch_bytes(const Head& head) { return Scratch(head).carver.used; }

  static void prepare_keys(const Head& head) {
    const Prepared prepared(head);
    const Scratch scratch(head);
    const KeyRows rows{head, head.keys, head.key_stride, head.depth};
    const int64_t depth = head.depth, width = round_up(depth, kLanes);
    Floats* features = scratch.features;
    if constexpr (Kind::kCentred) {
      copy_and_average(rows, scratch.copy(), prepared.key_mean, nullptr, features);
      for (int64_t first = 0; first < head.key_count; first += kLanes) {
        load_across([&](int64_t key) { return scratch.copy() + (first + key) * width; },
                    head.key_count - first, depth, features);
        for (int64_t at = 0; at < depth; ++at) features[at] = features[at] - splat(prepared.key_mean[at]);
        prepared.keys.put(head, first / kLanes, features);
      }
    } else {
      rows.by_panel([&](int64_t first, int64_t end) {
        load_across([&](int64_t key) { return rows(first + key); }, end - first, depth, features);
        for (int64_t at = 0; head.halves && at < depth; ++at) features[at] = rounded_to_halves(features[at]);
        prepared.keys.put(head, first / kLanes, features);
      });
    }
    prepared.positions.prepare(head, prepared.key_mean, features);
  }

  static void prepare_values(const Head& head) {
    const Scratch scratch(head);
    Prepared(head).values.prepare({head, head.values, head.value_stride, head.value_depth}, scratch.copy(),
                                  scratch.features);
  }

  static void score_run(const Head& head, const Prepared& prepared, const Scratch& scratch,
                        QueryBlock* blocks, int64_t count, KeyRun run) {
    for (int64_t index = 0; index < count; ++index) {
      QueryBlock& block = blocks[index];
      const KeyRun keys = run.within(block.reached);
      if (keys.empty()) continue;
      const int64_t first = keys.whole_panels().first;
      const Floats highest =
          Kind::score(head, scratch.queries, index, prepared.keys, {first, keys.end}, block.scores_at(first));
      if (block.takes_plain_scores(head, keys)) block.highest = max(highest, block.highest);
      if (head.soft_cap) block.cap(head.soft_cap, keys);
      if (head.position_keys.rows)
        prepared.positions.add_key_terms(head, scratch.queries, index, block, keys, scratch.terms);
    }
    if (head.position_queries.rows)
      prepared.positions.add_query_terms(head, prepared.keys, blocks, count, run, scratch.terms);
    for (QueryBlock* block = blocks; block < blocks + count; ++block) {
      const KeyRun keys = run.within(block->reached);
      if (!keys.empty() && !block->takes_plain_scores(head, keys)) block->adjust(head, keys);
    }
  }

  static void attend(const Head& head, int64_t first_query, int64_t query_count) {
    const Prepared prepared(head);
    const Scratch scratch(head);
    const int64_t count = divide_up(query_count, kLanes), width = scratch.value_width;
    QueryBlock blocks[kMostQueryBlocks];
    Floats* room = scratch.scores;
    for (int64_t index = 0; index < count; ++index) {
      QueryBlock& block = blocks[index];
      block.start(head, first_query + index * kLanes, least(kLanes, query_count - index * kLanes), room);
      room = block.scores_at(block.reached.whole_panels().end);
      load_across([&](int64_t row) { return head.queries + (block.first + row) * head.query_stride; },
                  block.count, head.depth, scratch.features);
      scratch.queries.put(head, index, scratch.features);
      if (head.soft_cap) block.mean_score = score_mean(head, scratch.features, prepared.key_mean);
    }
    const KeyRun all{blocks[0].reached.whole_panels().first, blocks[count - 1].reached.end};
    for (int64_t first = all.first; first < all.end; first += Kind::kRun)
      score_run(head, prepared, scratch, blocks, count, all.within({first, first + Kind::kRun}));

    std::memset(static_cast<void*>(scratch.sums), 0, count * width * sizeof *scratch.sums);
    for (int64_t first = all.first; first < all.end; first += Kind::kRun) {
      for (int64_t index = 0; index < count; ++index) {
        const KeyRun keys = blocks[index].reached.within({first, first + Kind::kRun});
        if (!keys.empty()) prepared.values.weigh(head, blocks[index], keys, scratch.sums + index * width);
      }
    }
    for (int64_t index = 0; index < count; ++index) {
      prepared.values.finish(scratch.sums + index * width, blocks[index].total, scratch.features);
      blocks[index].store_results(head, scratch.features);
    }
  }

  static constexpr AttentionKernel kKernel = {prepared_bytes, scratch_bytes, prepare_keys, prepare_values,
                                              attend};
};
