// The terms that relative positions add to a score: the query times a *position key*, and a *position query*
// times the key, both chosen by the distance between the two tokens.
//
// Each is one more product of the kind that gives the scores, with the distances that the sequence holds as
// its keys or as its queries. What a block needs of it lies along diagonals.
#pragma once

template <class Kind>
struct Positions {
  // Distances are numbered from this one, which puts consecutive tokens' distances into the fewest panels.
  int64_t origin;
  int64_t panels;
  typename Kind::Keys keys;
  typename Kind::Queries queries;
  Floats* offsets;  // what the position queries' products lose when keys are centred

  // Enough for a head with this many distances, wherever its origin is.
  static int64_t most_panels(const Head& head) {
    const bool has_any = head.position_keys.rows || head.position_queries.rows;
    return has_any ? divide_up(head.most_distance - head.least_distance + kLanes, kLanes) : 0;
  }

  // Vectors of room that adding the terms needs.
  static int64_t room(const Head& head) { return kLanes * (most_panels(head) + 2); }

  Positions(Carver& carver, const Head& head)
      : origin(head.least_distance & -kLanes),
        panels(most_panels(head) ? (head.most_distance - origin) / kLanes + 1 : 0),
        keys(carver, head, most_panels(head)),
        queries(carver, head, most_panels(head)),
        offsets(carver.take<Floats>(most_panels(head))) {}

  OCTAVO_NOINLINE void prepare(const Head& head, const float* key_mean, Floats* features) const {
    for (int64_t panel = 0; panel < panels; ++panel) {
      const auto load_panel = [&](const PositionTable& table) {
        const auto row_at = [&](int64_t lane) {
          const int64_t distance = origin + panel * kLanes + lane;
          const int64_t row = table.row_at[least(most(distance, head.least_distance), head.most_distance)];
          return table.rows + row * head.position_stride;
        };
        load_across(row_at, kLanes, head.depth, features);
      };
      if (head.position_keys.rows) {
        load_panel(head.position_keys);
        keys.put(head, panel, features);
      }
      if (head.position_queries.rows) {
        load_panel(head.position_queries);
        queries.put(head, panel, features);
        offsets[panel] = score_mean(head, features, key_mean);
      }
    }
  }

  // `block` is the one at `index` among `tokens`.
  OCTAVO_NOINLINE void add_key_terms(const Head& head, const typename Kind::Queries& tokens, int64_t index,
                                     const QueryBlock& block, KeyRun run, Floats* terms) const {
    const int64_t first_column = block.columns[0], spread = block.last_column() - first_column;
    const int64_t first = round_down(first_column - head.key_columns[run.end - 1] - origin, kLanes);
    const int64_t count = first_column + spread - head.key_columns[run.first] - origin + 1 - first;
    Kind::score(head, tokens, index, keys, {first, first + count}, terms);
    // Each lane moves down by its query's distance from the first, one bit of that at a time.
    const Ints moves = load(block.columns) - splat(block.columns[0]);
    for (int32_t bit = 1; bit <= spread; bit *= 2) {
      const Mask moving = splat(0.0f) < to_floats(moves & splat(bit));
      for (int64_t at = 0; at + bit < count; ++at) terms[at] = select(moving, terms[at + bit], terms[at]);
    }
    for (int64_t key = run.first; key < run.end; ++key) {
      Floats& score = *block.scores_at(key);
      score = score + terms[first_column - head.key_columns[key] - origin - first];
    }
  }

  // For all the blocks at once, since neighbours share half of a key's panels of distances.
  OCTAVO_NOINLINE void add_query_terms(const Head& head, const typename Kind::Keys& tokens,
                                       const QueryBlock* blocks, int64_t block_count, KeyRun run,
                                       Floats* room) const {
    Floats* products = room;
    float* terms = reinterpret_cast<float*>(room + kLanes);  // a row of distances for each key of a panel
    for (int64_t start = run.first; start < run.end; start += kLanes) {
      const KeyRun part = run.within({start, start + kLanes});
      const int64_t first = (blocks[0].columns[0] - head.key_columns[part.end - 1] - origin) / kLanes;
      const int64_t last =
          (blocks[block_count - 1].last_column() - head.key_columns[start] - origin) / kLanes;
      const int64_t width = (last + 1 - first) * kLanes;
      for (int64_t panel = first; panel <= last; ++panel) {
        Kind::score(head, queries, panel, tokens, part, products);
        for (int64_t key = 0; key < part.end - start; ++key)
          store(terms + key * width + (panel - first) * kLanes, products[key] + offsets[panel]);
      }
      for (const QueryBlock* block = blocks; block < blocks + block_count; ++block) {
        const KeyRun reached = part.within(block->reached);
        for (int64_t key = reached.first; key < reached.end; ++key) {
          const int64_t row = (key - start) * width - first * kLanes - origin;
          Floats& score = *block->scores_at(key);
          score = score + block->by_column(terms, row - head.key_columns[key]);
        }
      }
    }
  }
};
