#include <cstring>

#include "steps/steps.h"

namespace octavo {
namespace {

int64_t token_bytes(const Tensor& tensor) { return tensor.count(2, tensor.rank) * item_bytes(tensor.dtype); }

void require_pair(const Tensor& packed, const Tensor& dense, const TokenLayout& layout) {
  require(packed.count(0, 2) == layout.offsets.back() && dense.rank >= 2 &&
              token_bytes(packed) == token_bytes(dense),
          "the packed and the padded tensor do not fit each other");
}

}  // namespace

Step layout_step(TensorId mask_id, std::vector<std::pair<SizeId, SizeId>> pinned, bool pins_sequences) {
  return {[=](Call& call) {
    const Tensor mask = call.tensor(mask_id);
    require(mask.rank == 2 && mask.width() < INT32_MAX / 2, "the mask is not [batch, length]");
    const uint8_t* real = mask.as<uint8_t>();
    TokenLayout& layout = call.layout;
    layout.length = mask.width();
    const auto is_pinned = [&](int64_t column) {
      return std::any_of(pinned.begin(), pinned.end(), [&](const auto& range) {
        return column >= call.size(range.first) && column - call.size(range.first) < call.size(range.second);
      });
    };
    for (int64_t sequence = 0; sequence < mask.shape[0]; ++sequence) {
      bool is_whole = false;
      for (int32_t column = 0; pins_sequences && column < layout.length; ++column)
        is_whole |= !real[column] && is_pinned(column);
      for (int32_t column = 0; column < layout.length; ++column) {
        if (*real++ || is_whole || is_pinned(column)) layout.columns.push_back(column);
      }
      layout.offsets.push_back(layout.columns.size());
    }
    call.evaluate_sizes();
  }};
}

Step pack_step(TensorId input_id, TensorId output_id) {
  return {[=](Call& call) {
    const Tensor input = call.tensor(input_id), output = call.tensor(output_id);
    const TokenLayout& layout = call.layout;
    require_pair(output, input, layout);
    require((input.shape[0] == 1 || input.shape[0] == layout.batch()) &&
                (input.shape[1] == 1 || input.shape[1] == layout.length),
            "the tensor does not fit the mask");
    const int64_t bytes = token_bytes(input), column_bytes = input.shape[1] == 1 ? 0 : bytes;
    const int64_t sequence_bytes = input.shape[0] == 1 ? 0 : input.shape[1] * bytes;
    call.team().for_ranges(layout.offsets.back(), bytes / 4, [&](int64_t begin, int64_t end, int) {
      int64_t sequence =
          std::upper_bound(layout.offsets.begin(), layout.offsets.end(), begin) - layout.offsets.begin() - 1;
      for (int64_t row = begin; row < end; ++row) {
        while (row >= layout.offsets[sequence + 1]) ++sequence;
        std::memcpy(output.data + row * bytes,
                    input.data + sequence * sequence_bytes + layout.columns[row] * column_bytes, bytes);
      }
    });
  }};
}

Step unpack_step(TensorId input_id, SizeId first_id, TensorId output_id) {
  return {[=](Call& call) {
    const Tensor input = call.tensor(input_id), output = call.tensor(output_id);
    const TokenLayout& layout = call.layout;
    require_pair(input, output, layout);
    const int64_t first = call.size(first_id), length = output.shape[1], bytes = token_bytes(input);
    require(output.shape[0] == layout.batch() && first >= 0 && first <= layout.length - length,
            "it reads a token past the end of the input");
    const int32_t* columns = layout.columns.data();
    call.team().for_ranges(layout.batch() * length, bytes / 4, [&](int64_t begin, int64_t end, int) {
      for (int64_t place = begin; place < end; ++place) {
        const int64_t sequence = place / length, column = first + place % length;
        const int32_t* last = columns + layout.offsets[sequence + 1];
        const int32_t* found = std::lower_bound(columns + layout.offsets[sequence], last, column);
        if (found != last && *found == column) {
          std::memcpy(output.data + place * bytes, input.data + (found - columns) * bytes, bytes);
        } else {
          std::memset(output.data + place * bytes, 0, bytes);
        }
      }
    });
  }};
}

}  // namespace octavo
