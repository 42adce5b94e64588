// Products whose rows are pooled as they are made, a panel at a time, so that the whole result never exists:
// SPLADE's logits for each token and word, and MaxSim's similarities for each two tokens.
#include <limits>

#include "engine/platform.h"
#include "steps/row_blocks.h"
#include "steps/scalar_math.h"
#include "steps/steps.h"

namespace octavo {
namespace {

constexpr int32_t kMasked = -1;
constexpr float kLowest = -std::numeric_limits<float>::infinity();

// As `reduce_step` takes a maximum, so that fusing changes no bit.
void keep_highest(float* __restrict highest, const float* __restrict values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const float a = highest[i], b = values[i];
    highest[i] = ((a > b) | (a != a)) ? a : b;
  }
}

void add_saturated(double* totals, const float* values, int64_t count, int logarithms) {
  for (int64_t i = 0; i < count; ++i) {
    float value = values[i];
    if (value <= 0) continue;
    for (int done = 0; done < logarithms; ++done) value = logarithm(value + 1);
    totals[i] += value;
  }
}

// Fills `call.indices` with each row's sequence, or kMasked.
void find_sequences(Call& call, const Tensor& mask, int64_t rows, bool packed) {
  const int64_t batch = mask.count(0, 1), length = mask.count(1, mask.rank);
  const TokenLayout& layout = call.layout;
  require(packed ? layout.batch() == batch && layout.length == length && layout.offsets.back() == rows
                 : mask.size == rows,
          "the mask does not fit the rows");
  const uint8_t* real = mask.as<uint8_t>();
  call.indices.resize(rows);
  for (int32_t sequence = 0; sequence < batch; ++sequence) {
    const int64_t first = packed ? layout.offsets[sequence] : sequence * length;
    const int64_t end = packed ? layout.offsets[sequence + 1] : first + length;
    for (int64_t row = first; row < end; ++row)
      call.indices[row] = real[packed ? sequence * length + layout.columns[row] : row] ? sequence : kMasked;
  }
}

Epilogue into_tile(float* tile, const float* column_scale = nullptr, const float* bias = nullptr) {
  return {column_scale, bias, Activation::none, nullptr, tile, {}, {}, true};
}

int64_t tile_bytes(const ProductKernel& kernel) {
  return round_up(kernel.block_rows * kernel.panel_width * sizeof(float), 64);
}

}  // namespace

Step pooled_linear_step(TensorId input_id, PackedWeights weights, std::vector<float> column_scale,
                        std::vector<float> bias, TensorId mask_id, bool packed, int summed_logarithms,
                        TensorId output_id) {
  // A task's weights stay in its core's cache while all the rows pass, and are enough to repay preparing
  // those.
  constexpr int64_t kTaskColumns = 512;
  const ProductKernel& kernel = weights.format->product;
  const int64_t columns = weights.columns, depth = weights.depth, width = kernel.panel_width;
  require(static_cast<int64_t>(bias.size()) == columns && column_scale.size() == bias.size(),
          "a product needs one bias and one scale for each column");
  column_scale.resize(round_up(columns, width));
  bias.resize(round_up(columns, width));
  const int64_t row_bytes = weights.quantized() ? quantized_row_bytes(depth) : depth * sizeof(float);
  const int64_t task_columns = round_up(kTaskColumns, width);

  return {[=, &kernel](Call& call) {
    const Tensor input = call.tensor(input_id), mask = call.tensor(mask_id), output = call.tensor(output_id);
    const int64_t rows = input.rows(), batch = mask.count(0, 1);
    require(static_cast<int64_t>(input.width() * item_bytes(input.dtype)) == row_bytes &&
                output.size == batch * columns,
            "the operands do not fit the weights");
    find_sequences(call, mask, rows, packed);
    const int32_t* sequences = call.indices.data();
    float* results = output.as<float>();

    const RowBlocks blocks(rows, kernel, 1, 1, call.tuning());
    const int64_t prepared_bytes = round_up(kernel.scratch_bytes(depth), 64);
    const int64_t total_count = summed_logarithms ? batch * task_columns : 0;
    Team& team = call.team();
    team.reserve_scratch(prepared_bytes + tile_bytes(kernel) + total_count * sizeof(double));
    team.for_each(divide_up(columns, task_columns), [&](int64_t task, int seat) {
      Team::Scratch& scratch = team.scratch(seat);
      std::byte* memory = scratch.buffer.data();
      float* tile = reinterpret_cast<float*>(memory + prepared_bytes);
      double* totals = reinterpret_cast<double*>(memory + prepared_bytes + tile_bytes(kernel));
      const int64_t begin = task * task_columns, end = std::min(columns, begin + task_columns);
      std::fill_n(totals, total_count, 0.0);
      for (int64_t sequence = 0; sequence < batch; ++sequence)
        std::fill(results + sequence * columns + begin, results + sequence * columns + end, kLowest);

      for (int64_t block = 0; block < blocks.count; ++block) {
        const int64_t first = blocks.first(block);
        const std::byte* data = input.data + first * row_bytes;
        const Rows operand{data, row_bytes, weights.quantized() ? data + row_scale_offset(depth) : nullptr,
                           row_bytes};
        const Product product{operand, blocks.size(block), depth,
                              columns, weights.data,       into_tile(tile, column_scale.data(), bias.data()),
                              memory};
        if (kernel.prepare && scratch.switch_to(block)) kernel.prepare(product);
        for (int64_t column = begin; column < end; column += width) {
          kernel.multiply(product, column / width);
          const int64_t count = std::min(width, end - column);
          for (int64_t row = 0; row < product.row_count; ++row) {
            const int64_t sequence = sequences[first + row];
            if (sequence == kMasked) continue;
            if (summed_logarithms) {
              add_saturated(totals + sequence * task_columns + (column - begin), tile + row * width, count,
                            summed_logarithms);
            } else {
              keep_highest(results + sequence * columns + column, tile + row * width, count);
            }
          }
        }
      }
      for (int64_t sequence = 0; summed_logarithms && sequence < batch; ++sequence)
        std::copy_n(totals + sequence * task_columns, end - begin, results + sequence * columns + begin);
    });
  }};
}

void max_sim(const Kernels& kernels, Team& team, const TokenVectors& queries,
             const std::vector<int64_t>& ends, const std::vector<TokenVectors>& documents, int64_t depth,
             float* scores) {
  require(std::is_sorted(ends.begin(), ends.end()) &&
              (ends.empty() || (ends.front() >= 0 && ends.back() <= queries.count)),
          "the queries' ends do not fit their tokens");
  const platform::StandardFloatMode mode;
  const ProductKernel& kernel = kernels.float_product;
  const int64_t width = kernel.panel_width, padded = round_up(queries.count, width);
  const int64_t document_count = static_cast<int64_t>(documents.size());
  Buffer weights;
  kernels.pack_strided(queries.data, queries.count, depth, depth, 1,
                       reinterpret_cast<float*>(weights.reserve(padded * depth * sizeof(float))));

  team.reserve_scratch(tile_bytes(kernel) + padded * sizeof(float));
  team.for_each(document_count, [&](int64_t index, int seat) {
    const TokenVectors& document = documents[index];
    std::byte* memory = team.scratch(seat).buffer.data();
    float *tile = reinterpret_cast<float*>(memory),
          *best = reinterpret_cast<float*>(memory + tile_bytes(kernel));
    std::fill_n(best, queries.count, kLowest);
    for (int64_t first = 0; first < document.count; first += kernel.block_rows) {
      const Product product{float_rows(document.data + first * depth, depth),
                            std::min(kernel.block_rows, document.count - first),
                            depth,
                            queries.count,
                            weights.data(),
                            into_tile(tile),
                            nullptr};
      for (int64_t column = 0; column < queries.count; column += width) {
        kernel.multiply(product, column / width);
        for (int64_t row = 0; row < product.row_count; ++row)
          keep_highest(best + column, tile + row * width, std::min(width, queries.count - column));
      }
    }
    for (size_t query = 0; query < ends.size(); ++query) {
      double total = 0;
      for (int64_t token = query ? ends[query - 1] : 0; token < ends[query]; ++token) total += best[token];
      scores[query * document_count + index] = static_cast<float>(total);
    }
  });
}

}  // namespace octavo
