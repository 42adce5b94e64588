#include <cfloat>
#include <cmath>
#include <cstring>

#include "steps/scalar_math.h"
#include "steps/steps.h"

namespace octavo {

float* floats_of_size(const Call& call, OptionalTensor id, int64_t size) {
  if (!id) return nullptr;
  const Tensor tensor = call.tensor(*id);
  require(tensor.size == size, "an operand has the wrong size");
  return tensor.as<float>();
}

Quantizing Quantization::bind(const Call& call, int64_t rows, int64_t width) const {
  const Tensor tensor = call.tensor(codes);
  require(offset.has_value() == multiplier.has_value(), "smoothing needs both an offset and a multiplier");
  require(!hadamard || (offset && !fixed && width % kHadamardRun == 0),
          "a Hadamard transform needs smoothing, dynamic scales and whole runs");
  require(!fixed || (fixed->zero_point >= 0 && fixed->zero_point <= 255), "a zero point must be a code");
  require(tensor.rows() == rows && tensor.width() == quantized_row_bytes(width),
          "the codes do not fit the rows");
  return {floats_of_size(call, offset, width),
          floats_of_size(call, multiplier, width),
          fixed ? &*fixed : nullptr,
          tensor.as<uint8_t>(),
          symmetric,
          hadamard};
}

RowWork Norm::bind(const Call& call, int64_t width) const {
  RowWork work{};
  work.width = work.input_stride = work.output_stride = width;
  work.normalize = true;
  work.centre = centre;
  work.epsilon = epsilon;
  work.gain = floats_of_size(call, gain, width);
  work.shift = floats_of_size(call, shift, width);
  return work;
}

static void share_rows(Call& call, RowWork work, int64_t rows,
                       const std::optional<Quantization>& quantization) {
  if (quantization) work.quantizing = quantization->bind(call, rows, work.width);
  Team& team = call.team();
  team.reserve_scratch(work.width * sizeof(float));
  team.for_ranges(rows, work.width, [&](int64_t begin, int64_t end, int seat) {
    call.kernels().rows(work, begin, end, reinterpret_cast<float*>(team.scratch(seat).buffer.data()));
  });
}

static void run_rows(Call& call, const Tensor& input, const std::optional<Norm>& norm,
                     const std::optional<Quantization>& quantization) {
  RowWork work = norm ? norm->bind(call, input.width()) : RowWork{};
  work.width = work.input_stride = input.width();
  work.input = input.as<float>();
  if (norm) work.output = floats_of_size(call, norm->output, input.size);
  share_rows(call, work, input.rows(), quantization);
}

Step row_step(TensorId input_id, std::optional<Norm> norm, std::optional<Quantization> quantization) {
  return {[=](Call& call) { run_rows(call, call.tensor(input_id), norm, quantization); }};
}

Step gate_step(TensorId input_id, Gate gate, std::optional<Quantization> quantization) {
  require(gate.width > 0 && std::min(gate.first_gate, gate.first_up) >= 0, "a gate has no features");
  return {[=](Call& call) {
    const Tensor input = call.tensor(input_id);
    require(std::max(gate.first_gate, gate.first_up) + gate.width <= input.width(),
            "a gate does not fit its operand");
    if (input.size == 0) return;
    RowWork work{};
    work.width = work.output_stride = gate.width;
    work.input_stride = input.width();
    work.input = input.as<float>() + gate.first_up;
    work.gate = input.as<float>() + gate.first_gate;
    work.activation = gate.activation;
    work.output = floats_of_size(call, gate.output, input.rows() * gate.width);
    share_rows(call, work, input.rows(), quantization);
  }};
}

const std::vector<Extremes>& find_extremes(Call& call, const Tensor& input, int64_t parts) {
  constexpr int64_t kChunk = 8192;
  const int64_t size = input.size / parts, chunks = std::max<int64_t>(1, divide_up(size, kChunk));
  const float* values = input.as<float>();
  std::vector<Extremes>& found = call.extremes;
  found.resize(parts * chunks);
  call.team().for_each(parts * chunks, [&](int64_t index, int) {
    const int64_t first = index % chunks * kChunk;
    found[index] =
        call.kernels().extremes(values + index / chunks * size + first, std::min(kChunk, size - first));
  });
  for (int64_t part = 0; part < parts; ++part) {
    Extremes widest{};  // as bits, a larger magnitude is a larger integer, and NaN the largest
    for (int64_t at = part * chunks; at < (part + 1) * chunks; ++at) {
      widest = {std::max(widest.below, found[at].below), std::max(widest.above, found[at].above)};
    }
    found[part] = widest;
  }
  return found;
}

RowScale scale_that_holds(Extremes extremes, int highest_code) {
  float below, above;
  std::memcpy(&below, &extremes.below, sizeof below), std::memcpy(&above, &extremes.above, sizeof above);
  const float scale = std::max((below + above) / static_cast<float>(highest_code), FLT_MIN);
  if (!(scale < INFINITY)) return {NAN, 0};
  return {scale, static_cast<int32_t>(nearest_integer(below * (1 / scale)))};
}

Step quantize_together_step(TensorId input_id, TensorId codes_id, int highest_code) {
  return {[=](Call& call) {
    const Tensor input = call.tensor(input_id);
    run_rows(
        call, input, std::nullopt,
        Quantization{{}, {}, scale_that_holds(find_extremes(call, input, 1)[0], highest_code), codes_id});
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

// One of a row's signed codes of under 8 bits, which are packed from the lowest bit up.
static int narrow_code(const int8_t* codes, int64_t index, int64_t bits) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(codes);
  const int64_t first = index * bits, sign = int64_t{1} << (bits - 1);
  const int64_t both = bytes[first / 8] | bytes[(first + bits - 1) / 8] << 8;
  return static_cast<int>(((both >> first % 8 & (2 * sign - 1)) ^ sign) - sign);
}

Step lookup_step(TensorId table_id, std::optional<TableCodes> coded, OptionalTensor gain_id, TensorId ids_id,
                 TensorId output_id, bool hadamard) {
  require(!coded || (coded->bits >= 2 && coded->bits <= 8 && coded->block > 0),
          "a table's codes have no kernel");
  return {[=](Call& call) {
    const Tensor table = call.tensor(table_id), id_tensor = call.tensor(ids_id);
    const int64_t entries = table.rows(), width = call.tensor(output_id).width();
    const int64_t stride = coded ? divide_up(width * coded->bits, 8) : width,
                  blocks = coded ? divide_up(width, coded->block) : 0;
    require(table.width() == stride, "the result does not fit the table");
    require(!hadamard || width % kHadamardRun == 0, "a Hadamard transform needs whole runs");
    const int64_t* ids = id_tensor.as<int64_t>();
    for (int64_t i = 0; i < id_tensor.size; ++i) {
      if (ids[i] < 0 || ids[i] >= entries) {
        throw RunError("index " + std::to_string(ids[i]) + " is outside a table of " +
                       std::to_string(entries) + " rows");
      }
    }
    const float *scales = coded ? floats_of_size(call, coded->scales, entries * blocks) : nullptr,
                *gain = floats_of_size(call, gain_id, width);
    const int8_t* codes = coded ? table.as<int8_t>() : nullptr;
    const float* values = coded ? nullptr : table.as<float>();
    float* output = floats_of_size(call, output_id, id_tensor.size * width);
    call.team().for_ranges(id_tensor.size, width, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) {
        float* row = output + i * width;
        if (values) std::memcpy(row, values + ids[i] * width, width * sizeof(float));
        for (int64_t block = 0; block < blocks; ++block) {
          const int64_t first = block * coded->block, last = std::min(width, first + coded->block);
          const int8_t* row_codes = codes + ids[i] * stride;
          const float scale = scales[ids[i] * blocks + block];
          if (coded->bits == 8)
            call.kernels().dequantize(row_codes + first, scale, row + first, last - first);
          for (int64_t at = first; coded->bits < 8 && at < last; ++at)
            row[at] = static_cast<float>(narrow_code(row_codes, at, coded->bits)) * scale;
        }
        if (hadamard) call.kernels().hadamard(row, width);
        for (int64_t at = 0; gain && at < width; ++at) row[at] *= gain[at];
      }
    });
  }};
}

}  // namespace octavo
