#include <cstring>

#include "steps/steps.h"

namespace octavo {
namespace {

float* floats_of_size(const Call& call, OptionalTensor id, int64_t size) {
  if (!id) return nullptr;
  const Tensor tensor = call.tensor(*id);
  require(tensor.size == size, "an operand has the wrong size");
  return tensor.as<float>();
}

}  // namespace

Step row_step(TensorId input_id, std::optional<Norm> norm, std::optional<Quantization> quantization) {
  require(!quantization || quantization->offset.has_value() == quantization->multiplier.has_value(),
          "smoothing needs both an offset and a multiplier");
  return {[=](Call& call) {
    const Tensor input = call.tensor(input_id);
    const int64_t rows = input.rows(), width = input.width();
    RowWork work{};
    work.width = width;
    work.input = input.as<float>();
    if (norm) {
      work.normalize = true;
      work.centre = norm->centre;
      work.epsilon = norm->epsilon;
      work.gain = floats_of_size(call, norm->gain, width);
      work.shift = floats_of_size(call, norm->shift, width);
      work.normalized = floats_of_size(call, norm->output, input.size);
    }
    if (quantization) {
      work.offset = floats_of_size(call, quantization->offset, width);
      work.multiplier = floats_of_size(call, quantization->multiplier, width);
      const Tensor codes = call.tensor(quantization->codes);
      require(codes.rows() == rows && codes.width() == quantized_row_bytes(width),
              "the codes do not fit the rows");
      work.codes = codes.as<uint8_t>();
    }
    Team& team = call.team();
    team.reserve_scratch(width * sizeof(float));
    team.for_ranges(rows, width, [&](int64_t begin, int64_t end, int seat) {
      call.kernels().rows(work, begin, end, reinterpret_cast<float*>(team.scratch(seat).buffer.data()));
    });
  }};
}

Step softmax_step(TensorId input_id, TensorId output_id) {
  return {[=](Call& call) {
    const Tensor input = call.tensor(input_id);
    const int64_t width = input.width();
    const float* from = input.as<float>();
    float* to = floats_of_size(call, output_id, input.size);
    call.team().for_ranges(input.rows(), width, [&](int64_t begin, int64_t end, int) {
      for (int64_t row = begin; row < end; ++row)
        call.kernels().softmax(from + row * width, to + row * width, width);
    });
  }};
}

Step lookup_step(TensorId table_id, OptionalTensor scale_id, OptionalTensor gain_id, TensorId ids_id,
                 TensorId output_id) {
  return {[=](Call& call) {
    const Tensor table = call.tensor(table_id), id_tensor = call.tensor(ids_id);
    const int64_t entries = table.rows(), width = table.width();
    const int64_t* ids = id_tensor.as<int64_t>();
    for (int64_t i = 0; i < id_tensor.size; ++i) {
      if (ids[i] < 0 || ids[i] >= entries) {
        throw RunError("index " + std::to_string(ids[i]) + " is outside a table of " +
                       std::to_string(entries) + " rows");
      }
    }
    const float *scale = floats_of_size(call, scale_id, entries),
                *gain = floats_of_size(call, gain_id, width);
    const int8_t* codes = scale ? table.as<int8_t>() : nullptr;
    const float* values = scale ? nullptr : table.as<float>();
    float* output = floats_of_size(call, output_id, id_tensor.size * width);
    call.team().for_ranges(id_tensor.size, width, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) {
        float* row = output + i * width;
        if (codes) {
          call.kernels().dequantize(codes + ids[i] * width, scale[ids[i]], row, width);
        } else {
          std::memcpy(row, values + ids[i] * width, width * sizeof(float));
        }
        for (int64_t at = 0; gain && at < width; ++at) row[at] *= gain[at];
      }
    });
  }};
}

}  // namespace octavo
