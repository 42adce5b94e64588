#include <numeric>

#include "steps/steps.h"

namespace octavo {
namespace {

// Finds each sequence's rows in a dense or a packed operand.
struct Sequences {
  const float* data;
  int64_t stride, batch, length;
  const TokenLayout* layout;

  Sequences(const Call& call, const HeadInput& input) : layout(input.packed ? &call.layout : nullptr) {
    const Tensor tensor = call.tensor(input.tensor);
    require(tensor.rank == 3 && input.first >= 0 && input.first + input.width <= tensor.width(),
            "an operand is not [batch, length, features]");
    data = tensor.as<float>() + input.first;
    stride = tensor.width();
    batch = layout ? layout->batch() : tensor.shape[0];
    length = layout ? layout->length : tensor.shape[1];
    require(tensor.rows() == first_row(batch) && length < INT32_MAX / 2,
            "an operand has the wrong number of tokens");
  }

  int64_t first_row(int64_t sequence) const { return layout ? layout->offsets[sequence] : sequence * length; }
  int64_t count(int64_t sequence) const { return first_row(sequence + 1) - first_row(sequence); }
  const float* features(int64_t sequence, int64_t first) const {
    return data + first_row(sequence) * stride + first;
  }
};

// The strides that broadcast a bias to [batch, heads, queries, keys].
struct Bias {
  const float* data = nullptr;
  int64_t strides[4] = {};

  Bias(const Call& call, OptionalTensor id, const int64_t (&shape)[4]) {
    if (!id) return;
    const Tensor tensor = call.tensor(*id);
    require(tensor.rank == 4, "the bias needs four axes");
    data = tensor.as<float>();
    for (int axis = 0; axis < 4; ++axis) {
      require(tensor.shape[axis] == 1 || tensor.shape[axis] == shape[axis],
              "the bias does not fit the scores");
      strides[axis] = tensor.shape[axis] == 1 ? 0 : tensor.count(axis + 1, 4);
    }
  }
};

// What tasks need to know of every sequence, in the call's reusable lists.
struct Lists {
  int32_t *key_rows, *key_columns, *dense_query_columns;
  int64_t *key_offsets, *task_offsets;  // running counts of unmasked keys, and of one head's tasks
  int64_t most_keys = 0;

  Lists(Call& call, const Sequences& queries, const Sequences& keys, const uint8_t* mask, int64_t query_start,
        int64_t task_queries) {
    const int64_t batch = keys.batch, key_count = keys.first_row(batch);
    call.indices.resize(2 * key_count + queries.length);
    call.offsets.assign(2 * (batch + 1), 0);
    key_rows = call.indices.data();
    key_columns = key_rows + key_count;
    dense_query_columns = key_columns + key_count;
    key_offsets = call.offsets.data();
    task_offsets = key_offsets + batch + 1;
    std::iota(dense_query_columns, dense_query_columns + queries.length, static_cast<int32_t>(query_start));
    for (int64_t sequence = 0, listed = 0; sequence < batch; ++sequence) {
      for (int32_t row = 0; row < keys.count(sequence); ++row) {
        const int32_t column = keys.layout ? keys.layout->columns[keys.first_row(sequence) + row] : row;
        if (mask && !mask[sequence * keys.length + column]) continue;
        key_rows[listed] = row;
        key_columns[listed++] = column;
      }
      key_offsets[sequence + 1] = listed;
      task_offsets[sequence + 1] = task_offsets[sequence] + divide_up(queries.count(sequence), task_queries);
      most_keys = std::max(most_keys, listed - key_offsets[sequence]);
    }
  }
};

// The blocks of a task share each run of keys, but every thread needs enough tasks to even the work out.
int64_t queries_per_task(int64_t queries, int threads) {
  constexpr int64_t kTasksPerThread = 12;
  return kLanes * std::clamp<int64_t>(queries / (kLanes * kTasksPerThread * threads), 1, kMostQueryBlocks);
}

struct Operands {
  HeadInput queries, keys, values;
  OptionalTensor key_mask, bias, distance_bias;
  std::optional<RelativePositions> positions;
  TensorId output;
};

void require_radius(int64_t length, int64_t radius) {
  require(length <= radius + 1, "the input is longer than the table of relative positions");
}

// One call's attention.
class AttentionWork {
 public:
  AttentionWork(Call& call, const Operands& operands, const AttentionOptions& options)
      : team_(call.team()),
        kernel_(options.quantized ? call.kernels().int8_attention : call.kernels().float_attention),
        options_(options),
        queries_(call, operands.queries),
        keys_(call, operands.keys),
        values_(call, operands.values),
        batch_(queries_.batch),
        mask_(checked_mask(call, operands.key_mask)),
        bias_(call, operands.bias, {batch_, options.heads, queries_.length, keys_.length}),
        task_queries_(queries_per_task(queries_.first_row(batch_) * options.heads, team_.size())),
        lists_(call, queries_, keys_, mask_, options.query_start, task_queries_) {
    const Tensor output = call.tensor(operands.output);
    common_.depth = operands.queries.width / options.heads;
    common_.value_depth = operands.values.width / options.key_heads;
    require(
        output.rows() == queries_.first_row(batch_) && output.width() == options.heads * common_.value_depth,
        "the operands do not fit each other");
    require(!options.quantized || std::max(lists_.most_keys, common_.depth) <= kMaxInt8Depth,
            "int8 attention takes at most 65,536 keys");
    common_.output = output.as<float>();
    common_.query_stride = queries_.stride;
    common_.key_stride = keys_.stride;
    common_.value_stride = values_.stride;
    common_.output_stride = output.width();
    common_.key_count = lists_.most_keys;
    common_.scale = options.scale;
    common_.soft_cap = options.soft_cap;
    common_.coarse = options.coarse;
    common_.halves = options.halves;
    common_.reach_back = std::min(options.reach_back.value_or(kUnlimitedReach), kUnlimitedReach);
    common_.reach_ahead = std::min(options.reach_ahead.value_or(kUnlimitedReach), kUnlimitedReach);
    common_.query_start = options.query_start;
    common_.bias_query_stride = bias_.strides[2];
    common_.bias_key_stride = bias_.strides[3];
    common_.least_distance = options.query_start - (keys_.length - 1);
    common_.most_distance = options.query_start + queries_.length - 1;
    if (operands.distance_bias)
      distances_ = DistanceBias(call.tensor(*operands.distance_bias), options.heads, length());
    if (operands.positions) take_positions(call, *operands.positions);
  }

  void run() {
    if (!lists_.task_offsets[batch_]) return;
    // A thread goes through consecutive tasks, and prepares a head's keys when it comes to them. Where there
    // are too few heads for that to be rare, all are prepared first, once each, and spread over the seats'
    // memory.
    const int64_t seats = team_.size(), key_heads = batch_ * options_.key_heads;
    const bool shares = seats > 1 && key_heads < kLeastHeadsPerThread * seats;
    const size_t scratch_bytes = kernel_.scratch_bytes(common_),
                 prepared_bytes = kernel_.prepared_bytes(common_);
    team_.reserve_scratch(scratch_bytes + prepared_bytes * (shares ? divide_up(key_heads, seats) : 1));
    const int64_t group = options_.heads / options_.key_heads;
    const auto head_for = [&](int64_t sequence, int64_t head, int seat) {
      const int64_t key_head = (sequence * options_.heads + head) / group;
      Head work = head_of(sequence, head);
      work.scratch = team_.scratch(seat).buffer.data();
      work.prepared = team_.scratch(shares ? key_head % seats : seat).buffer.data() + scratch_bytes +
                      (shares ? key_head / seats * prepared_bytes : 0);
      return work;
    };

    if (shares) {
      team_.for_each(2 * key_heads, [&](int64_t index, int seat) {
        const Head work =
            head_for(index / 2 / options_.key_heads, index / 2 % options_.key_heads * group, seat);
        (index % 2 ? kernel_.prepare_values : kernel_.prepare_keys)(work);
      });
    }
    const int64_t* offsets = lists_.task_offsets;
    team_.for_each(offsets[batch_] * options_.heads, [&](int64_t index, int seat) {
      const int64_t sequence =
          std::upper_bound(offsets, offsets + batch_, index / options_.heads) - offsets - 1;
      const int64_t tasks = offsets[sequence + 1] - offsets[sequence],
                    within = index - offsets[sequence] * options_.heads;
      const int64_t head = within / tasks, first = within % tasks * task_queries_;
      const int64_t count = std::min(task_queries_, queries_.count(sequence) - first);
      const Head work = head_for(sequence, head, seat);
      if (!shares && team_.scratch(seat).switch_to((sequence * options_.heads + head) / group)) {
        kernel_.prepare_keys(work);
        kernel_.prepare_values(work);
      }
      kernel_.attend(work, first, count);
      if (options_.masks_queries) average_for_masked_queries(work, sequence, first, count);
    });
  }

 private:
  static constexpr int64_t kLeastHeadsPerThread = 3;

  const uint8_t* checked_mask(const Call& call, OptionalTensor id) const {
    require(keys_.batch == batch_ && values_.batch == batch_ && values_.length == keys_.length,
            "the operands do not fit each other");
    require(!options_.masks_queries || (id && options_.query_start + queries_.length <= keys_.length),
            "the mask does not fit the queries");
    require(!options_.halves || !(options_.quantized || options_.masks_queries),
            "these casts have no kernel");
    if (!id) return nullptr;
    const Tensor mask = call.tensor(*id);
    require(mask.size == batch_ * keys_.length, "the mask does not fit the keys");
    return mask.as<uint8_t>();
  }

  int64_t length() const { return std::max(options_.query_start + queries_.length, keys_.length); }

  void take_positions(const Call& call, const RelativePositions& positions) {
    const Tensor rows = call.tensor(positions.rows);
    require(rows.rows() == 2 && rows.width() % 2 == 1 && options_.heads == options_.key_heads,
            "the rows of relative positions do not fit");
    require_radius(length(), rows.width() / 2);
    common_.position_stride = options_.heads * common_.depth;
    const auto table_of = [&](OptionalTensor id, int64_t side) {
      if (!id) return PositionTable{};
      const Tensor table = call.tensor(*id);
      require(table.width() == common_.position_stride,
              "the table of relative positions does not fit the heads");
      const int64_t* row_at = rows.as<int64_t>() + side * rows.width() + rows.width() / 2;
      for (int64_t at = common_.least_distance, count = table.rows(); at <= common_.most_distance; ++at)
        require(row_at[at] >= 0 && row_at[at] < count, "a relative position is outside its table");
      return PositionTable{table.as<float>(), row_at};
    };
    common_.position_keys = table_of(positions.keys, 0);
    common_.position_queries = table_of(positions.queries, 1);
  }

  Head head_of(int64_t sequence, int64_t head) const {
    const int64_t key_head = head / (options_.heads / options_.key_heads);
    const int64_t first_query = queries_.first_row(sequence), first_key = lists_.key_offsets[sequence];
    Head work = common_;
    work.queries = queries_.features(sequence, head * work.depth);
    work.keys = keys_.features(sequence, key_head * work.depth);
    work.values = values_.features(sequence, key_head * work.value_depth);
    work.output += first_query * work.output_stride + head * work.value_depth;
    work.query_columns =
        queries_.layout ? queries_.layout->columns.data() + first_query : lists_.dense_query_columns;
    work.key_rows = lists_.key_rows + first_key;
    work.key_columns = lists_.key_columns + first_key;
    work.key_count = lists_.key_offsets[sequence + 1] - first_key;
    if (bias_.data) work.bias = bias_.data + sequence * bias_.strides[0] + head * bias_.strides[1];
    work.distance_bias = distances_.of_head(head);
    if (work.position_keys.rows) work.position_keys.rows += head * work.depth;
    if (work.position_queries.rows) work.position_queries.rows += head * work.depth;
    if (work.key_count && queries_.count(sequence)) {
      work.least_distance = work.query_columns[0] - work.key_columns[work.key_count - 1];
      work.most_distance = work.query_columns[queries_.count(sequence) - 1] - work.key_columns[0];
    }
    return work;
  }

  void average_for_masked_queries(const Head& work, int64_t sequence, int64_t first, int64_t count) const {
    const float* mean = nullptr;
    for (int64_t query = first; query < first + count; ++query) {
      if (mask_[sequence * keys_.length + work.query_columns[query]]) continue;
      float* result = work.output + query * work.output_stride;
      if (mean) {
        std::copy_n(mean, work.value_depth, result);
        continue;
      }
      const int64_t rows = values_.count(sequence);
      std::fill_n(result, work.value_depth, 0.0f);
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t at = 0; at < work.value_depth; ++at)
          result[at] += work.values[row * work.value_stride + at];
      }
      for (int64_t at = 0; at < work.value_depth; ++at) result[at] /= static_cast<float>(rows);
      mean = result;
    }
  }

  Team& team_;
  const AttentionKernel& kernel_;
  const AttentionOptions& options_;
  const Sequences queries_, keys_, values_;
  const int64_t batch_;
  const uint8_t* const mask_;
  const Bias bias_;
  const int64_t task_queries_;
  const Lists lists_;
  Head common_{};  // what all heads share, with the most keys and distances that any has
  DistanceBias distances_;
};

}  // namespace

DistanceBias::DistanceBias(const Tensor& table, int64_t heads, int64_t length) {
  require((table.rows() == heads || table.rows() == 1) && table.width() > kLanes,
          "the table of relative positions does not fit the heads");
  const int64_t radius = (table.width() - kLanes - 1) / 2;
  require_radius(length, radius);
  centre = table.as<float>() + radius;
  stride = table.rows() == 1 ? 0 : table.width();
}

void check_heads(const HeadInput& queries, const HeadInput& keys, const HeadInput& values,
                 const AttentionOptions& options) {
  const int64_t heads = options.heads;
  require(heads >= 1 && options.key_heads >= 1 && heads % options.key_heads == 0,
          "the heads do not divide evenly");
  const int64_t depth = queries.width / heads, value_depth = values.width / options.key_heads;
  require(depth >= 1 && value_depth >= 1 && keys.width == depth * options.key_heads &&
              keys.packed == values.packed,
          "the operands do not fit the heads");
}

Step attention_step(HeadInput queries, HeadInput keys, HeadInput values, OptionalTensor key_mask,
                    OptionalTensor bias, OptionalTensor distance_bias, AttentionOptions options,
                    TensorId output, std::optional<RelativePositions> positions) {
  check_heads(queries, keys, values, options);
  require(options.query_start >= 0 && options.query_start < INT32_MAX / 2 &&
              !(queries.packed && options.query_start),
          "the first query's column is out of range");
  const Operands operands{queries, keys, values, key_mask, bias, distance_bias, positions, output};
  return {[=](Call& call) { AttentionWork(call, operands, options).run(); }};
}

}  // namespace octavo
