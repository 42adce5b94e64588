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
  int64_t *key_offsets, *block_offsets;  // running counts of unmasked keys, and of blocks of 16 queries
  int64_t most_keys = 0;

  Lists(Call& call, const Sequences& queries, const Sequences& keys, const uint8_t* mask,
        int64_t query_start) {
    const int64_t batch = keys.batch, key_count = keys.first_row(batch);
    call.indices.resize(2 * key_count + queries.length);
    call.offsets.assign(2 * (batch + 1), 0);
    key_rows = call.indices.data();
    key_columns = key_rows + key_count;
    dense_query_columns = key_columns + key_count;
    key_offsets = call.offsets.data();
    block_offsets = key_offsets + batch + 1;
    std::iota(dense_query_columns, dense_query_columns + queries.length, static_cast<int32_t>(query_start));
    for (int64_t sequence = 0, listed = 0; sequence < batch; ++sequence) {
      for (int32_t row = 0; row < keys.count(sequence); ++row) {
        const int32_t column = keys.layout ? keys.layout->columns[keys.first_row(sequence) + row] : row;
        if (mask && !mask[sequence * keys.length + column]) continue;
        key_rows[listed] = row;
        key_columns[listed++] = column;
      }
      key_offsets[sequence + 1] = listed;
      block_offsets[sequence + 1] = block_offsets[sequence] + divide_up(queries.count(sequence), kLanes);
      most_keys = std::max(most_keys, listed - key_offsets[sequence]);
    }
  }
};

}  // namespace

Step attention_step(HeadInput query_input, HeadInput key_input, HeadInput value_input, OptionalTensor mask_id,
                    OptionalTensor bias_id, OptionalTensor distance_id, AttentionOptions options,
                    TensorId output_id) {
  const int64_t heads = options.heads;
  require(heads >= 1 && options.key_heads >= 1 && heads % options.key_heads == 0,
          "the heads do not divide evenly");
  const int64_t depth = query_input.width / heads, value_depth = value_input.width / options.key_heads;
  require(depth >= 1 && value_depth >= 1 && key_input.width == depth * options.key_heads &&
              key_input.packed == value_input.packed,
          "the operands do not fit the heads");
  require(options.query_start >= 0 && options.query_start < INT32_MAX / 2 &&
              !(query_input.packed && options.query_start),
          "the first query's column is out of range");

  return {[=](Call& call) {
    const Sequences queries(call, query_input), keys(call, key_input), values(call, value_input);
    const Tensor output = call.tensor(output_id);
    const int64_t batch = queries.batch;
    require(keys.batch == batch && values.batch == batch && values.length == keys.length &&
                output.rows() == queries.first_row(batch) && output.width() == heads * value_depth,
            "the operands do not fit each other");
    float* results = output.as<float>();

    const uint8_t* mask = nullptr;
    if (mask_id) {
      const Tensor tensor = call.tensor(*mask_id);
      require(tensor.size == batch * keys.length, "the mask does not fit the keys");
      mask = tensor.as<uint8_t>();
    }
    const Bias bias(call, bias_id, {batch, heads, queries.length, keys.length});
    const float* zero_distance = nullptr;
    int64_t distance_stride = 0;
    if (distance_id) {
      const Tensor table = call.tensor(*distance_id);
      const int64_t radius = (table.width() - kLanes - 1) / 2;
      require((table.rows() == heads || table.rows() == 1) && table.width() > kLanes &&
                  std::max(options.query_start + queries.length, keys.length) <= radius + 1,
              "the input is longer than the table of relative positions");
      zero_distance = table.as<float>() + radius;
      distance_stride = table.rows() == 1 ? 0 : table.width();
    }

    const Lists lists(call, queries, keys, mask, options.query_start);
    require(!options.quantized || std::max(lists.most_keys, depth) <= kMaxInt8Depth,
            "int8 attention takes at most 65,536 keys");
    const AttentionKernel& kernel =
        options.quantized ? call.kernels().int8_attention : call.kernels().float_attention;
    Team& team = call.team();
    team.reserve_scratch(kernel.scratch_bytes(lists.most_keys, depth, value_depth));

    // Tasks are ordered by sequence, head and block of queries, so that a thread prepares few heads' keys.
    team.for_each(lists.block_offsets[batch] * heads, [&](int64_t index, int seat) {
      const int64_t* offsets = lists.block_offsets;
      const int64_t sequence = std::upper_bound(offsets, offsets + batch, index / heads) - offsets - 1;
      const int64_t blocks = offsets[sequence + 1] - offsets[sequence],
                    within = index - offsets[sequence] * heads;
      const int64_t head = within / blocks, key_head = head / (heads / options.key_heads);
      const int64_t first_query = within % blocks * kLanes, first_key = lists.key_offsets[sequence];
      Team::Scratch& scratch = team.scratch(seat);

      Head work{};
      work.queries = queries.features(sequence, head * depth);
      work.keys = keys.features(sequence, key_head * depth);
      work.values = values.features(sequence, key_head * value_depth);
      work.output = results + queries.first_row(sequence) * output.width() + head * value_depth;
      work.query_stride = queries.stride;
      work.key_stride = keys.stride;
      work.value_stride = values.stride;
      work.output_stride = output.width();
      work.depth = depth;
      work.value_depth = value_depth;
      work.query_columns = queries.layout ? queries.layout->columns.data() + queries.first_row(sequence)
                                          : lists.dense_query_columns;
      work.key_rows = lists.key_rows + first_key;
      work.key_columns = lists.key_columns + first_key;
      work.key_count = lists.key_offsets[sequence + 1] - first_key;
      work.scale = options.scale;
      work.reach_back = std::min(options.reach_back.value_or(kUnlimitedReach), kUnlimitedReach);
      work.reach_ahead = std::min(options.reach_ahead.value_or(kUnlimitedReach), kUnlimitedReach);
      work.bias = bias.data ? bias.data + sequence * bias.strides[0] + head * bias.strides[1] : nullptr;
      work.query_start = options.query_start;
      work.bias_query_stride = bias.strides[2];
      work.bias_key_stride = bias.strides[3];
      work.distance_bias = zero_distance ? zero_distance + head * distance_stride : nullptr;
      work.scratch = scratch.buffer.data();

      if (kernel.prepare && scratch.switch_to(sequence * heads + key_head)) kernel.prepare(work);
      kernel.attend(work, first_query, std::min(kLanes, queries.count(sequence) - first_query));
    });
  }};
}

}  // namespace octavo
