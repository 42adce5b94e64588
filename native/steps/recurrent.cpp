// The part of a recurrent layer that must go a step at a time. Each task takes some sequences through all
// their steps.

#include "steps/steps.h"

namespace octavo {
namespace {

int64_t gate_count(Cell cell) { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1; }

// From the input's and the last state's parts of the gates, in PyTorch's order. `hidden` is overwritten.
void update(const Kernels& kernels, Cell cell, int64_t width, const float* given, float* hidden,
            const float* last, float* next, float* cells) {
  const int64_t summed = (cell == Cell::gru ? 2 : gate_count(cell)) * width;
  for (int64_t at = 0; at < summed; ++at) hidden[at] += given[at];
  const auto activate = [&](Activation activation, int64_t gate, int64_t count) {
    kernels.activate(activation, hidden + gate * width, hidden + gate * width, count * width);
  };
  if (cell == Cell::lstm) {
    activate(Activation::sigmoid, 0, 2), activate(Activation::tanh, 2, 1),
        activate(Activation::sigmoid, 3, 1);

    for (int64_t at = 0; at < width; ++at)
      cells[at] = hidden[width + at] * cells[at] + hidden[at] * hidden[2 * width + at];
    kernels.activate(Activation::tanh, cells, next, width);
    for (int64_t at = 0; at < width; ++at) next[at] *= hidden[3 * width + at];
  } else if (cell == Cell::gru) {
    activate(Activation::sigmoid, 0, 2);
    float* fresh = hidden + 2 * width;
    for (int64_t at = 0; at < width; ++at) fresh[at] = given[2 * width + at] + hidden[at] * fresh[at];
    activate(Activation::tanh, 2, 1);
    for (int64_t at = 0; at < width; ++at) next[at] = fresh[at] + hidden[width + at] * (last[at] - fresh[at]);
  } else {
    kernels.activate(cell == Cell::tanh ? Activation::tanh : Activation::relu, hidden, next, width);
  }
}

}  // namespace

Step recurrent_step(Cell cell, bool reverse, TensorId gates_id, PackedWeights weights,
                    std::vector<float> bias, TensorId start_id, TensorId output_id) {
  const ProductKernel& kernel = weights.format->product;
  const int64_t width = weights.depth, columns = weights.columns,
                state = cell == Cell::lstm ? 2 * width : width;
  require(!weights.quantized() && columns == gate_count(cell) * width &&
              static_cast<int64_t>(bias.size()) == columns,
          "the weights do not fit the cell");
  const int64_t panels = divide_up(columns, kernel.panel_width);
  bias.resize(panels * kernel.panel_width);
  return {[=, &kernel](Call& call) {
    const Tensor gates = call.tensor(gates_id);
    require(gates.rank == 3 && gates.width() == columns, "the operands do not fit the weights");
    const int64_t batch = gates.shape[0], steps = gates.shape[1], length = steps + (cell == Cell::lstm);
    const float *given = gates.as<float>(), *start = floats_of_size(call, start_id, batch * state);
    float* output = floats_of_size(call, output_id, batch * length * width);
    Team& team = call.team();
    const int64_t most = std::clamp<int64_t>(divide_up(batch, team.size()), 1, kernel.block_rows);
    team.reserve_scratch(most * columns * sizeof(float));
    team.for_each(divide_up(batch, most), [&](int64_t block, int seat) {
      const int64_t first = block * most, count = std::min(most, batch - first);
      float* hidden = reinterpret_cast<float*>(team.scratch(seat).buffer.data());
      const float* last = start + first * state;
      int64_t stride = state;
      const auto cells = [&](int64_t row) { return output + ((first + row) * length + steps) * width; };
      for (int64_t row = 0; row < count && cell == Cell::lstm; ++row)
        std::copy_n(last + row * state + width, width, cells(row));
      for (int64_t done = 0; done < steps; ++done) {
        const int64_t step = reverse ? steps - 1 - done : done;
        float* next = output + (first * length + step) * width;
        const Epilogue epilogue{nullptr, bias.data(), Activation::none, nullptr, hidden, {}, {}};
        const Product product{
            float_rows(last, stride), count, width, columns, weights.data, epilogue, nullptr};
        for (int64_t panel = 0; panel < panels; ++panel) kernel.multiply(product, panel);
        for (int64_t row = 0; row < count; ++row) {
          update(call.kernels(), cell, width, given + ((first + row) * steps + step) * columns,
                 hidden + row * columns, last + row * stride, next + row * length * width, cells(row));
        }
        last = next, stride = length * width;
      }
    });
  }};
}

}  // namespace octavo
