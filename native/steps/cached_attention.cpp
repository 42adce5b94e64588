// Attention that appends each sequence's new keys and values to its pages of a KV cache, and attends to all
// that those hold.
#include <numeric>
#include <tuple>

#include "steps/steps.h"

namespace octavo {
namespace {

// With more queries than this, a sequence fills enough lanes of the kernel that the whole pass uses.
constexpr int64_t kMostFewQueries = 12;
// From this many keys on, a head takes long enough to be worth a second round of tasks.
constexpr int64_t kLeastSplitKeys = 192;
constexpr int64_t kAppendedAtOnce = 4 * kLanes, kManyQueriesAtOnce = kMostQueryBlocks * kLanes;

// One sequence's part of a call.
struct Span {
  int64_t first_query, queries, first_new_key, stored, key_count;
  const int64_t* pages;
};

struct TokenRows {
  const float* data;
  int64_t stride, count;

  TokenRows(const Call& call, const HeadInput& input) {
    const Tensor tensor = call.tensor(input.tensor);
    require(input.first >= 0 && input.first + input.width <= tensor.width(), "an operand is too narrow");
    stride = tensor.width(), count = tensor.rows();
    data = count ? tensor.as<float>() + input.first : nullptr;
  }
  const float* at(int64_t row, int64_t feature) const { return data + row * stride + feature; }
};

struct Operands {
  HeadInput queries, keys, values;
  OptionalTensor key_bias, distance_bias;
  CachePlace place;
  TensorId output;
};

class CachedWork {
 public:
  CachedWork(Call& call, const Operands& operands, const AttentionOptions& options)
      : call_(call),
        team_(call.team()),
        kernel_(call.kernels().cached_attention),
        options_(options),
        group_(options.heads / options.key_heads),
        queries_(call, operands.queries),
        keys_(call, operands.keys),
        values_(call, operands.values) {
    const Tensor memory = call.tensor(operands.place.memory);
    common_.depth = operands.queries.width / options.heads;
    common_.value_depth = operands.values.width / options.key_heads;
    common_.biased_heads = operands.key_bias ? group_ : 0;
    common_.halves = options.halves, common_.scale = options.scale, common_.soft_cap = options.soft_cap;
    common_.page_bytes = memory.width();
    head_bytes_ = cached_head_bytes(common_.depth, common_.value_depth, common_.biased_heads, options.halves);
    require(operands.place.offset >= 0 && operands.place.offset % 64 == 0 && memory.width() % 64 == 0 &&
                operands.place.offset + options.key_heads * head_bytes_ <= memory.width(),
            "the layer does not fit in a page");
    common_.memory = memory.as<std::byte>() + operands.place.offset;
    output_stride_ = options.heads * common_.value_depth;
    output_ = floats_of_size(call, operands.output, queries_.count * output_stride_);
    key_bias_ = floats_of_size(call, operands.key_bias, options.heads * keys_.count);
    read_spans(call.tensor(operands.place.spans), call.tensor(operands.place.pages), memory.rows());
    if (operands.distance_bias)
      distances_ = DistanceBias(call.tensor(*operands.distance_bias), options.heads, most_keys_);
  }

  void run() {
    if (!many_.empty()) attend_many();
    if (!few_.empty()) attend_few();
  }

 private:
  void read_spans(const Tensor& spans, const Tensor& pages, int64_t page_count) {
    require(spans.width() == 4 && values_.count == keys_.count, "the operands do not fit each other");
    const int64_t *row = spans.as<int64_t>(), *table = pages.as<int64_t>();
    require(
        std::all_of(table, table + pages.size, [&](int64_t page) { return page >= 0 && page < page_count; }),
        "a page is outside the cache");
    int64_t query = 0, key = 0;
    for (const int64_t* end = row + spans.size; row < end; row += 4) {
      require(std::all_of(row, row + 4, [](int64_t n) { return n >= 0 && n < INT32_MAX / 4; }),
              "a span is out of range");
      const auto [queries, stored, added, first_page] = std::tuple(row[0], row[1], row[2], row[3]);
      require(queries && stored + added && first_page + divide_up(stored + added, kLanes) <= pages.size &&
                  (!is_causal() || queries == added),
              "a span does not fit its pages");
      (queries > kMostFewQueries ? many_ : few_)
          .push_back({query, queries, key, stored, stored + added, table + first_page});
      query += queries, key += added, most_keys_ = std::max(most_keys_, stored + added);
    }
    require(query == queries_.count && key == keys_.count, "the spans do not fit the rows");
  }

  bool is_causal() const { return options_.reach_ahead.has_value(); }

  // The keys that a span's query sees.
  int64_t first_key(const Span& span, int64_t query) const {
    return options_.reach_back ? std::max<int64_t>(0, span.stored + query - *options_.reach_back) : 0;
  }
  int64_t end_key(const Span& span, int64_t query) const {
    return is_causal() ? span.stored + query + 1 : span.key_count;
  }

  CachedHead head_of(const Span& span, int64_t key_head) const {
    CachedHead head = common_;
    head.memory += key_head * head_bytes_, head.pages = span.pages, head.key_count = span.key_count;
    return head;
  }

  void append(const Span& span, int64_t key_head, int64_t first, int64_t end) const {
    if (first == end) return;
    const NewTokens tokens{
        keys_.at(span.first_new_key, key_head * common_.depth),
        values_.at(span.first_new_key, key_head * common_.value_depth),
        key_bias_ ? key_bias_ + key_head * group_ * keys_.count + span.first_new_key : nullptr,
        keys_.stride,
        values_.stride,
        keys_.count,
        span.stored};
    kernel_.append(head_of(span, key_head), tokens, first, end);
  }

  // Calls work(span, task within it, seat) for each of every span's tasks.
  template <class Count, class Work>
  void for_each_task(const std::vector<Span>& spans, const Count& tasks_of, const Work& work) {
    std::vector<int64_t>& ends = call_.offsets;
    ends.assign(1, 0);
    for (const Span& span : spans) ends.push_back(ends.back() + tasks_of(span));
    team_.for_each(ends.back(), [&](int64_t index, int seat) {
      const int64_t at = std::upper_bound(ends.begin(), ends.end(), index) - ends.begin() - 1;
      work(spans[at], index - ends[at], seat);
    });
  }

  void attend_many() {
    const int64_t key_heads = options_.key_heads;
    const auto runs = [](const Span& span) {
      return divide_up(span.key_count, kAppendedAtOnce) - span.stored / kAppendedAtOnce;
    };
    for_each_task(
        many_, [&](const Span& span) { return runs(span) * key_heads; },
        [&](const Span& span, int64_t task, int) {
          const int64_t first = (span.stored / kAppendedAtOnce + task / key_heads) * kAppendedAtOnce;
          append(span, task % key_heads, std::max(first, span.stored),
                 std::min(first + kAppendedAtOnce, span.key_count));
        });

    call_.indices.resize(most_keys_ + queries_.count + most_keys_);
    std::iota(call_.indices.begin(), call_.indices.end(), 0);
    Head plain{};
    plain.query_stride = queries_.stride, plain.output_stride = output_stride_;
    plain.depth = common_.depth, plain.value_depth = common_.value_depth, plain.key_count = most_keys_;
    plain.scale = options_.scale, plain.soft_cap = options_.soft_cap, plain.bias_key_stride = 1;
    plain.reach_back = std::min(options_.reach_back.value_or(kUnlimitedReach), kUnlimitedReach);
    plain.reach_ahead = options_.reach_ahead.value_or(kUnlimitedReach);
    const AttentionKernel& kernel = call_.kernels().float_attention;
    const size_t scratch_bytes = kernel.scratch_bytes(plain), prepared_bytes = kernel.prepared_bytes(plain);
    team_.reserve_scratch(scratch_bytes + prepared_bytes + round_up(most_keys_, kLanes) * sizeof(float));

    const auto blocks = [](const Span& span) { return divide_up(span.queries, kManyQueriesAtOnce); };
    for_each_task(
        many_, [&](const Span& span) { return blocks(span) * options_.heads; },
        [&](const Span& span, int64_t task, int seat) {
          const int64_t head = task / blocks(span), first = task % blocks(span) * kManyQueriesAtOnce;
          const int64_t skipped = first_key(span, 0) / kLanes * kLanes;
          const CachedHead cached = head_of(span, head / group_);
          Team::Scratch& scratch = team_.scratch(seat);
          Head work = plain;
          work.scratch = scratch.buffer.data(), work.prepared = work.scratch + scratch_bytes;
          work.queries = queries_.at(span.first_query, head * work.depth);
          work.output = output_ + span.first_query * output_stride_ + head * work.value_depth;
          work.query_columns = call_.indices.data() + span.stored;
          work.key_columns = call_.indices.data() + skipped, work.key_count = span.key_count - skipped;
          work.distance_bias = distances_.of_head(head);
          if (key_bias_) work.bias = copy_biases(cached, head % group_, work.prepared + prepared_bytes);
          if (scratch.switch_to(span.first_query * key_heads + head / group_)) kernel_.prepare(cached, work);
          kernel.attend(work, first, std::min(kManyQueriesAtOnce, span.queries - first));
        });
  }

  const float* copy_biases(const CachedHead& head, int64_t biased_head, std::byte* room) const {
    constexpr int64_t kBytes = kLanes * sizeof(float);
    const std::byte* biases = head.memory + head_bytes_ - (group_ - biased_head) * kBytes;
    for (int64_t page = 0; page * kLanes < head.key_count; ++page)
      std::copy_n(biases + head.pages[page] * head.page_bytes, kBytes, room + page * kBytes);
    return reinterpret_cast<const float*>(room);
  }

  // Calls work(queries, count) for even tiles of all the queries that share a key head, in order of token.
  // Each has a row of `scores`, if `keeps_rows`, and otherwise the tiles take turns with the same rows.
  template <class Work>
  void for_each_tile(const Span& span, int64_t key_head, float* scores, bool keeps_rows,
                     const Work& work) const {
    const int64_t rows = span.queries * group_, stride = round_up(most_keys_, kLanes);
    for (int64_t row = 0, tiles = divide_up(rows, kCachedTileRows); tiles; --tiles) {
      CachedQuery tile[kCachedTileRows];
      const int64_t count = divide_up(rows - row, tiles);
      for (int64_t place = 0; place < count; ++place, ++row) {
        const int64_t query = row / group_, head = key_head * group_ + row % group_;
        const float* distances = distances_.of_head(head);
        tile[place] = {queries_.at(span.first_query + query, head * common_.depth),
                       output_ + (span.first_query + query) * output_stride_ + head * common_.value_depth,
                       scores + (keeps_rows ? row : place) * stride,
                       distances ? distances + span.stored + query : nullptr,
                       row % group_,
                       first_key(span, query),
                       end_key(span, query)};
      }
      work(tile, count);
    }
  }

  // Scores one of so many `parts` of the pages that a tile reaches.
  void score(const CachedHead& head, const CachedQuery* tile, int64_t count, int64_t part,
             int64_t parts) const {
    const int64_t first = tile[0].first_key / kLanes,
                  pages = divide_up(tile[count - 1].end_key, kLanes) - first;
    kernel_.score(head, tile, count, first + pages * part / parts, first + pages * (part + 1) / parts);
  }

  void attend_few() {
    const int64_t key_heads = options_.key_heads, heads = few_.size() * key_heads, seats = team_.size();
    const int64_t stride = round_up(most_keys_, kLanes), tile_floats = kCachedTileRows * stride;
    const auto room = [&](int seat) { return reinterpret_cast<float*>(team_.scratch(seat).buffer.data()); };
    if (heads % seats == 0 || heads >= 4 * seats || most_keys_ < kLeastSplitKeys) {
      team_.reserve_scratch(tile_floats * sizeof(float));
      team_.for_each(heads, [&](int64_t index, int seat) {
        const Span& span = few_[index / key_heads];
        const CachedHead head = head_of(span, index % key_heads);
        append(span, index % key_heads, span.stored, span.key_count);
        for_each_tile(span, index % key_heads, room(seat), false,
                      [&](const CachedQuery* tile, int64_t count) {
                        score(head, tile, count, 0, 1);
                        kernel_.weigh(head, tile, count, 0, head.value_depth, room(seat));
                      });
      });
      return;
    }

    // Threads would be idle, so they split each head: its scores by keys, and then its results by features.
    // Neither parts a sum. The scores wait in between, spread over the seats' memory.
    const int64_t parts = seats / std::gcd(heads, seats), vectors = divide_up(common_.value_depth, kLanes);
    int64_t head_floats = 0;
    for (const Span& span : few_) head_floats = std::max(head_floats, span.queries * group_ * stride);
    team_.reserve_scratch((tile_floats + divide_up(heads, seats) * head_floats) * sizeof(float));
    for (int64_t index = 0; index < heads; ++index) {
      const Span& span = few_[index / key_heads];
      append(span, index % key_heads, span.stored, span.key_count);
    }
    const auto in_parts = [&](int64_t count, const auto& work) {
      team_.for_each(heads * count, [&](int64_t task, int seat) {
        const int64_t index = task / count;
        const Span& span = few_[index / key_heads];
        const CachedHead head = head_of(span, index % key_heads);
        float* scores = room(index % seats) + tile_floats + index / seats * head_floats;
        for_each_tile(span, index % key_heads, scores, true, [&](const CachedQuery* tile, int64_t rows) {
          work(head, tile, rows, task % count, seat);
        });
      });
    };
    in_parts(parts, [&](const CachedHead& head, const CachedQuery* tile, int64_t count, int64_t part, int) {
      score(head, tile, count, part, parts);
    });
    const int64_t slices = std::min(parts, vectors);
    in_parts(slices,
             [&](const CachedHead& head, const CachedQuery* tile, int64_t count, int64_t part, int seat) {
               kernel_.weigh(head, tile, count, vectors * part / slices * kLanes,
                             vectors * (part + 1) / slices * kLanes, room(seat));
             });
  }

  Call& call_;
  Team& team_;
  const CachedAttentionKernel& kernel_;
  const AttentionOptions& options_;
  const int64_t group_;
  const TokenRows queries_, keys_, values_;
  CachedHead common_{};
  int64_t head_bytes_, output_stride_, most_keys_ = 0;
  float* output_;
  const float* key_bias_;
  DistanceBias distances_;
  std::vector<Span> few_, many_;
};

}  // namespace

int64_t cached_head_bytes(int64_t depth, int64_t value_depth, int64_t biased_heads, bool halves) {
  const int64_t numbers = (depth + round_up(value_depth, kLanes)) * kLanes;
  return round_up(numbers * (halves ? 2 : 4), 64) + biased_heads * kLanes * sizeof(float);
}

Step cached_attention_step(HeadInput queries, HeadInput keys, HeadInput values, OptionalTensor key_bias,
                           OptionalTensor distance_bias, AttentionOptions options, CachePlace place,
                           TensorId output) {
  check_heads(queries, keys, values, options);
  const bool is_causal = options.reach_ahead == 0;
  require(!options.quantized &&
              (is_causal || !(options.reach_ahead || options.reach_back || distance_bias)) &&
              options.reach_back.value_or(0) >= 0,
          "a cache cannot serve this attention");
  const Operands operands{queries, keys, values, key_bias, distance_bias, place, output};
  return {[=](Call& call) { CachedWork(call, operands, options).run(); }};
}

}  // namespace octavo
