#include "steps/head_epilogue.h"
#include "steps/row_blocks.h"
#include "steps/steps.h"

namespace octavo {

Step linear_step(TensorId input_id, PackedWeights weights, std::vector<float> column_scale,
                 std::vector<float> bias, Activation activation, OptionalTensor residual_id,
                 std::variant<TensorId, Quantization> target, std::vector<HeadWork> heads) {
  const ProductKernel& kernel = weights.format->product;
  const Quantization* to_codes = std::get_if<Quantization>(&target);
  require(!to_codes || (to_codes->fixed && weights.quantized() && !residual_id),
          "this product cannot write codes");
  const int64_t columns = weights.columns, depth = weights.depth,
                panels = divide_up(columns, kernel.panel_width);
  require(static_cast<int64_t>(bias.size()) == columns, "a product needs one bias for each column");
  require(!weights.quantized() || column_scale.size() == bias.size(),
          "a product needs one scale for each column");
  require(heads.size() <= (to_codes ? 0 : HeadEpilogue::kMostRuns), "this product cannot finish these heads");
  const int64_t task_panels =
                    columns_for_whole_heads(heads, columns, kernel.panel_width) / kernel.panel_width,
                block_tasks = divide_up(panels, task_panels);
  column_scale.resize(panels * kernel.panel_width);
  bias.resize(panels * kernel.panel_width);
  const int64_t row_bytes = weights.quantized() ? quantized_row_bytes(depth) : depth * sizeof(float);

  return {[=, &kernel](Call& call) {
    const Tensor input = call.tensor(input_id);
    const int64_t rows = input.rows();
    if (rows == 0) return;

    require(static_cast<int64_t>(input.width() * item_bytes(input.dtype)) == row_bytes,
            "the operands do not fit the weights");
    Epilogue whole{column_scale.data(),
                   bias.data(),
                   activation,
                   floats_of_size(call, residual_id, rows * columns),
                   nullptr,
                   {},
                   {}};
    if (const Quantization* quantization = std::get_if<Quantization>(&target)) {
      whole.quantizing = quantization->bind(call, rows, columns);
    } else {
      whole.output = floats_of_size(call, std::get<TensorId>(target), rows * columns);
    }

    const HeadEpilogue head_epilogue(call, heads, whole.output, rows, columns);

    // Tasks run through a block's panels before the next block. So with many rows a thread keeps to its own
    // rows, as it does in the row steps, and with few it keeps to its own weights.
    const RowBlocks blocks(rows, kernel, block_tasks, call.team().size(), call.tuning());
    Team& team = call.team();
    team.reserve_scratch(kernel.scratch_bytes(depth));
    const auto task = [&](int64_t index, int seat) {
      const int64_t block = index / block_tasks, first = blocks.first(block);
      Team::Scratch& scratch = team.scratch(seat);
      Epilogue epilogue = whole;
      if (epilogue.residual) epilogue.residual += first * columns;
      if (epilogue.output) epilogue.output += first * columns;
      if (epilogue.quantizing.codes) epilogue.quantizing.codes += first * quantized_row_bytes(columns);
      const std::byte* first_row = input.data + first * row_bytes;
      const Rows operand{first_row, row_bytes,
                         weights.quantized() ? first_row + row_scale_offset(depth) : nullptr, row_bytes};
      const Product product{operand,  blocks.size(block),   depth, columns, weights.data,
                            epilogue, scratch.buffer.data()};
      if (kernel.prepare && scratch.switch_to(block)) kernel.prepare(product);
      const int64_t first_panel = index % block_tasks * task_panels,
                    end_panel = std::min(panels, first_panel + task_panels);
      for (int64_t panel = first_panel; panel < end_panel; ++panel) kernel.multiply(product, panel);
      head_epilogue.finish(first, product.row_count, first_panel * kernel.panel_width,
                           end_panel * kernel.panel_width);
    };
    if (rows * columns * depth < kLeastSharedWork) {
      for (int64_t index = 0; index < blocks.count * block_tasks; ++index) task(index, 0);
    } else {
      team.for_each(blocks.count * block_tasks, task);
    }
  }};
}

Step matmul_step(TensorId left_id, TensorId right_id, TensorId output_id) {
  return {[=](Call& call) {
    const Tensor left = call.tensor(left_id), right = call.tensor(right_id), output = call.tensor(output_id);
    if (output.size == 0) return;
    const int64_t batch = output.count(0, output.rank - 2), columns = output.width(), depth = left.width();
    const int64_t rows = output.rows() / batch;
    require(left.rows() == output.rows() && right.width() == columns && right.rows() == batch * depth,
            "the operands do not fit each other");
    const float *lefts = left.as<float>(), *rights = right.as<float>();
    float* results = output.as<float>();

    const Kernels& kernels = call.kernels();
    const ProductKernel& kernel = kernels.float_product;
    const int64_t panels = divide_up(columns, kernel.panel_width);
    const RowBlocks blocks(rows, kernel, batch, call.team().size());
    Team& team = call.team();
    team.reserve_scratch(panels * kernel.panel_width * depth * sizeof(float));
    team.for_each(batch * blocks.count, [&](int64_t index, int seat) {
      const int64_t matrix = index / blocks.count, block = index % blocks.count;
      const int64_t first = matrix * rows + blocks.first(block);
      Team::Scratch& scratch = team.scratch(seat);
      std::byte* packed = scratch.buffer.data();
      if (scratch.switch_to(matrix)) {
        kernels.pack_strided(rights + matrix * depth * columns, columns, depth, 1, columns,
                             reinterpret_cast<float*>(packed));
      }
      const Epilogue epilogue{nullptr, nullptr, Activation::none, nullptr, results + first * columns, {}, {}};
      const Product product{float_rows(lefts + first * depth, depth),
                            blocks.size(block),
                            depth,
                            columns,
                            packed,
                            epilogue,
                            nullptr};
      for (int64_t panel = 0; panel < panels; ++panel) kernel.multiply(product, panel);
    });
  }};
}

}  // namespace octavo
