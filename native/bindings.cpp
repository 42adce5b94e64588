// The private module octavo._core. src/octavo/_core.pyi describes it for type checkers.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <chrono>

#include "engine/rehearsal.h"
#include "gil.h"
#include "isa/select.h"
#include "steps/sampling.h"
#include "steps/steps.h"

namespace nb = nanobind;

namespace octavo {
namespace {

template <class T, size_t Rank>
using Array = nb::ndarray<const T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;

// The caller keeps the array alive. NumPy will not move or resize one that others refer to.
Memory memory_of(nb::handle array, bool writable) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_C_CONTIGUOUS | (writable ? PyBUF_WRITABLE : 0))) {
    throw nb::python_error();
  }
  const Memory memory{static_cast<std::byte*>(view.buf), static_cast<size_t>(view.len)};
  PyBuffer_Release(&view);
  return memory;
}

// A signal's handler runs inside the call that it interrupts, which holds this thread's team.
struct OnlyCall {
  static inline thread_local bool is_running = false;

  OnlyCall() {
    require(!std::exchange(is_running, true),
            "a signal's handler cannot run a model while it interrupts one");
  }
  ~OnlyCall() { is_running = false; }
};

// Leaves the exception, usually KeyboardInterrupt, set.
bool signal_raised() {
  const WithGil acquired;
  return PyErr_CheckSignals() != 0;
}

// An array with a counter for each of a program's steps, or None.
template <class T>
T* step_counters(const Program& program, nb::handle array) {
  if (array.is_none()) return nullptr;
  const Memory memory = memory_of(array, true);
  require(memory.bytes == program.step_count() * sizeof(T), "counting needs one number for each step");
  return reinterpret_cast<T*>(memory.data);
}

void run(const Program& program, const std::vector<int64_t>& symbols, nb::list inputs, nb::list outputs,
         int threads, int cpus, int64_t work, size_t memory, nb::handle seconds, nb::handle saved) {
  const OnlyCall only_call;
  std::vector<Memory> input_memory, output_memory;
  for (nb::handle array : inputs) input_memory.push_back(memory_of(array, false));
  for (nb::handle array : outputs) output_memory.push_back(memory_of(array, true));
  const RunOptions options{threads,
                           cpus,
                           memory,
                           step_counters<double>(program, seconds),
                           signal_raised,
                           work,
                           step_counters<int64_t>(program, saved)};
  try {
    const WithoutGil released;
    program.run(symbols, input_memory, output_memory, options);
  } catch (const Stopped&) {
    throw nb::python_error();
  }
}

// Calls function([(memory, shape), ...]) in Python, for an operator that has no kernel.
Step python_step(nb::callable function, std::vector<TensorId> tensors) {
  return {[=](Call& call) {
    const WithGil acquired;
    nb::list views;
    for (const TensorId id : tensors) {
      const Tensor tensor = call.tensor(id);
      PyObject* memory = PyMemoryView_FromMemory(reinterpret_cast<char*>(tensor.data),
                                                 tensor.size * item_bytes(tensor.dtype), PyBUF_WRITE);
      if (!memory) throw nb::python_error();
      views.append(
          nb::make_tuple(nb::steal(memory), std::vector<int64_t>(tensor.shape, tensor.shape + tensor.rank)));
    }
    // Python may hand the GIL over, and ask for it again, anywhere in there.
    PyObject* result =
        acquire_or_wait([&] { return PyObject_CallFunctionObjArgs(function.ptr(), views.ptr(), nullptr); });
    if (!nb::steal(result).is_valid()) throw nb::python_error();
  }};
}

// Multiply-adds a second of the instruction that limits int8 products, on all the threads together.
double measure_limit(const std::string& isa, int threads, int64_t rounds) {
  constexpr int kTasksPerThread = 64;
  const Kernels& kernels = kernels_named(isa);
  const WithoutGil released;
  const TeamLease lease(threads, threads);
  std::atomic<int64_t> done{0};
  const auto start = std::chrono::steady_clock::now();
  lease.team().for_each(threads * kTasksPerThread,
                        [&](int64_t, int) { done += kernels.spin_at_limit(rounds); });
  return static_cast<double>(done) /
         std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// `documents` are float32 matrices as wide as `queries`, and `scores` is to be filled.
void score_tokens(const std::string& isa, Array<float, 2> queries, const std::vector<int64_t>& ends,
                  nb::list documents, nb::handle scores, int threads, int cpus) {
  const OnlyCall only_call;
  const Kernels& kernels = kernels_named(isa);
  const int64_t depth = queries.shape(1);
  require(depth > 0, "the vectors are empty");
  std::vector<TokenVectors> vectors;
  for (nb::handle document : documents) {
    const Memory memory = memory_of(document, false);
    vectors.push_back({reinterpret_cast<const float*>(memory.data),
                       static_cast<int64_t>(memory.bytes / sizeof(float)) / depth});
  }
  const Memory results = memory_of(scores, true);
  require(results.bytes == ends.size() * vectors.size() * sizeof(float),
          "the scores do not fit the operands");
  try {
    const WithoutGil released;
    const TeamLease lease(threads, cpus, signal_raised);
    max_sim(kernels, lease.team(), {queries.data(), static_cast<int64_t>(queries.shape(0))}, ends, vectors,
            depth, reinterpret_cast<float*>(results.data));
  } catch (const Stopped&) {
    throw nb::python_error();
  }
}

PackedWeights pack(WeightPacker& packer, const std::string& format_name, Array<uint8_t, 2> values,
                   std::optional<Array<float, 2>> scales, int64_t depth,
                   std::optional<Array<float, 2>> zero_points) {
  const WeightFormat& format = weight_format(packer.kernels, format_name);
  const auto length = [](const auto& array, int axis) { return static_cast<int64_t>(array.shape(axis)); };
  const int64_t columns = length(values, 0);
  require(length(values, 1) == divide_up(depth * format.bits, 8), "the weights do not fit their depth");
  const auto has_each_run = [&](const std::optional<Array<float, 2>>& array) {
    return format.run && array && length(*array, 0) == columns &&
           length(*array, 1) == divide_up(depth, format.run);
  };
  require(!format.run || has_each_run(scales), "the weights do not fit their scales");
  require(!zero_points || has_each_run(zero_points), "the weights do not fit their zero points");
  const WithoutGil released;
  return packer.pack(format_name, {values.data(), scales ? scales->data() : nullptr, columns, depth,
                                   zero_points ? zero_points->data() : nullptr});
}

// Weights that were packed earlier, by this build, and now lie in `data`.
void adopt(PackedWeights* self, const std::string& isa, const std::string& format_name, int64_t columns,
           int64_t depth, int64_t multiply_adds, Array<uint8_t, 1> data) {
  require(reinterpret_cast<uintptr_t>(data.data()) % 64 == 0, "packed weights must start on a cache line");
  new (self) PackedWeights{&weight_format(kernels_named(isa), format_name),
                           columns,
                           depth,
                           multiply_adds,
                           reinterpret_cast<const std::byte*>(data.data()),
                           data.size(),
                           std::make_shared<Array<uint8_t, 1>>(data)};
}

void bind_weights(nb::module_& m) {
  nb::class_<WeightFormat>(m, "WeightFormat")
      .def_ro("bits", &WeightFormat::bits)
      .def_ro("run", &WeightFormat::run)
      .def_ro("most_depth", &WeightFormat::most_depth);
  m.def("weight_format",
        [](const std::string& name) { return weight_format(kernels_named("portable"), name); });
  m.def("block_rows",
        [](const std::string& isa) { return weight_format(kernels_named(isa), "int8").product.block_rows; });
  m.def("most_sparse_blocks", [](const std::string& isa, int64_t columns, int64_t depth) {
    return kernels_named(isa).most_sparse_blocks(columns, depth);
  });
  m.def("panel_width", [](const std::string& isa) { return kernels_named(isa).float_product.panel_width; });
  m.def("sparse_is_faster", [](const std::string& isa, Array<uint8_t, 2> values, Tuning tuning) {
    const Kernels& kernels = kernels_named(isa);
    const WithoutGil released;
    return sparse_is_faster(kernels,
                            {values.data(), nullptr, static_cast<int64_t>(values.shape(0)),
                             static_cast<int64_t>(values.shape(1))},
                            tuning);
  });
  nb::class_<PackedWeights>(m, "PackedWeights")
      .def("__init__", adopt, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert())
      .def_prop_ro("format", [](const PackedWeights& self) { return self.format->name; })
      .def_ro("columns", &PackedWeights::columns)
      .def_ro("depth", &PackedWeights::depth)
      .def_ro("multiply_adds", &PackedWeights::multiply_adds)
      .def_prop_ro("data", [](const PackedWeights& self) {
        return nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>(self.data, {self.bytes});
      });
  nb::class_<WeightPacker>(m, "WeightPacker")
      .def("__init__",
           [](WeightPacker* self, const std::string& isa) { new (self) WeightPacker(kernels_named(isa)); })
      .def("pack", pack, nb::arg(), nb::arg().noconvert(), nb::arg().none(), nb::arg(),
           nb::arg("zero_points") = nb::none());
}

// The seconds that a round of tasks takes on all the threads, beyond the tasks' own.
double measure_barrier(int threads, int rounds) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::duration<double> kTask(3e-6);  // long enough that each thread gets to run its own
  const WithoutGil released;
  const TeamLease lease(threads, threads);
  std::vector<double> seconds(std::max(rounds, 1));
  for (double& beyond : seconds) {
    const auto start = Clock::now();
    lease.team().for_each(threads, [&](int64_t, int) {
      for (const auto began = Clock::now(); Clock::now() - began < kTask;) {
      }
    });
    beyond = std::chrono::duration<double>(Clock::now() - start - kTask).count();
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds[seconds.size() / 2];
}

void bind_threads(nb::module_& m) {
  m.def("set_topology", [](const std::vector<std::vector<int>>& rows) {
    std::vector<Placement::Cpu> cpus;
    for (const std::vector<int>& row : rows) cpus.push_back({row.at(0), row.at(1), row.at(2), row.at(3)});
    set_topology(cpus);
  });
  m.def("measure_barrier", measure_barrier);
  m.def("rehearse", [](nb::callable calls) {
    Rehearsal rehearsal;
    calls();
    nb::list steps;
    for (const auto& [done, seconds, seats, rounds] : rehearsal.steps)
      steps.append(nb::make_tuple(done, seconds, seats, rounds));
    return steps;
  });
}

// `row` is a float32 array.
TokenScores scores_in(nb::handle row) {
  const Memory memory = memory_of(row, false);
  return {reinterpret_cast<const float*>(memory.data), static_cast<int64_t>(memory.bytes / sizeof(float))};
}

void bind_sampling(nb::module_& m) {
  nb::class_<Sampling>(m, "Sampling").def(nb::init<float, int64_t, double, double, uint64_t>());
  m.def("top_tokens", [](nb::handle row, int64_t count) { return top_tokens(scores_in(row), count); });
  m.def("log_sum_exp", [](const std::string& isa, nb::handle row) {
    return log_sum_exp(kernels_named(isa), scores_in(row));
  });
  m.def("draw_token",
        [](const std::string& isa, nb::handle row, const Sampling& sampling, uint64_t position) {
          return draw_token(kernels_named(isa), scores_in(row), sampling, position);
        });
}

std::vector<float> copy_of(const Array<float, 1>& array) {
  return {array.data(), array.data() + array.size()};
}

void bind_enums(nb::module_& m) {
  nb::enum_<DType>(m, "DType")
      .value("float32", DType::float32)
      .value("int64", DType::int64)
      .value("bool", DType::boolean)
      .value("bytes", DType::bytes);
  nb::enum_<SizeOp>(m, "SizeOp")
      .value("constant", SizeOp::constant)
      .value("symbol", SizeOp::symbol)
      .value("tokens", SizeOp::tokens)
      .value("add", SizeOp::add)
      .value("multiply", SizeOp::multiply)
      .value("floordiv", SizeOp::floor_divide)
      .value("min", SizeOp::min)
      .value("max", SizeOp::max)
      .value("scale32", SizeOp::scale32)
      .value("scale64", SizeOp::scale64);
  nb::enum_<Storage>(m, "Storage")
      .value("input", Storage::input)
      .value("output", Storage::output)
      .value("constant", Storage::constant)
      .value("slot", Storage::slot);
  nb::enum_<Activation> activations(m, "Activation");
  for (const char* const& name : kActivationNames)
    activations.value(name, Activation(&name - kActivationNames));
  nb::enum_<Cell>(m, "Cell")
      .value("lstm", Cell::lstm)
      .value("gru", Cell::gru)
      .value("tanh", Cell::tanh)
      .value("relu", Cell::relu);
  nb::enum_<Reduction>(m, "Reduction")
      .value("sum", Reduction::sum)
      .value("max", Reduction::max)
      .value("min", Reduction::min);
}

void bind_steps(nb::module_& m) {
  using OptionalSize = std::optional<int64_t>;
  const auto optional = [] { return nb::arg().none(); };
  const auto given = [] { return nb::arg(); };
  nb::class_<Step>(m, "Step");
  nb::class_<Norm>(m, "Norm").def(nb::init<TensorId, TensorId, float, bool, OptionalTensor>(), given(),
                                  given(), given(), given(), optional());
  nb::class_<Rotary>(m, "Rotary").def(nb::init<int64_t, bool, TensorId, TensorId>());
  nb::class_<HeadWork>(m, "HeadWork")
      .def(nb::init<int64_t, int64_t, int64_t, std::optional<Norm>, std::optional<Rotary>>(), given(),
           given(), given(), optional(), optional());
  nb::class_<Gate>(m, "Gate").def(nb::init<Activation, int64_t, int64_t, int64_t, OptionalTensor>(), given(),
                                  given(), given(), given(), optional());
  nb::class_<RowScale>(m, "RowScale").def(nb::init<float, int32_t>());
  nb::class_<Quantization>(m, "Quantization")
      .def(nb::init<OptionalTensor, OptionalTensor, std::optional<RowScale>, TensorId, bool, bool>(),
           optional(), optional(), optional(), given(), given(), given());
  nb::class_<TableCodes>(m, "TableCodes").def(nb::init<int, int64_t, TensorId>());
  nb::class_<FloatGrid>(m, "FloatGrid").def(nb::init<int, float, float, bool>());
  nb::class_<HeadInput>(m, "HeadInput").def(nb::init<TensorId, int64_t, int64_t, bool>());
  nb::class_<AttentionOptions>(m, "AttentionOptions")
      .def(nb::init<int64_t, int64_t, float, OptionalSize, OptionalSize, int64_t, bool, bool, float, bool,
                    bool>(),
           nb::arg("heads"), nb::arg("key_heads"), nb::arg("scale"), nb::arg("reach_back").none(),
           nb::arg("reach_ahead").none(), nb::arg("query_start"), nb::arg("quantized"), nb::arg("coarse"),
           nb::arg("soft_cap"), nb::arg("masks_queries"), nb::arg("halves"));
  nb::class_<CachePlace>(m, "CachePlace").def(nb::init<TensorId, TensorId, TensorId, int64_t>());
  nb::class_<RelativePositions>(m, "RelativePositions")
      .def(nb::init<OptionalTensor, OptionalTensor, TensorId>(), optional(), optional(), given());
  using Sizes = std::vector<int64_t>;
  nb::class_<Window>(m, "Window").def(nb::init<Sizes, Sizes, Sizes, Sizes>());
  nb::class_<ImageCodes>(m, "ImageCodes")
      .def(nb::init<TensorId, TensorId, std::optional<RowScale>>(), given(), given(), optional());
  nb::class_<Filters>(m, "Filters")
      .def(nb::init<std::vector<PackedWeights>, OptionalTensor, std::vector<float>, std::vector<float>>(),
           given(), optional(), given(), given());
  nb::class_<ConvolutionEnd>(m, "ConvolutionEnd")
      .def(nb::init<Activation, std::optional<Image>, float, float, OptionalTensor,
                    std::optional<ImageCodes>>(),
           given(), optional(), given(), given(), optional(), optional());
  nb::class_<Strided>(m, "Strided").def(nb::init<TensorId, SizeId, std::vector<SizeId>>());

  m.def(
      "linear_step",
      [](TensorId input, const PackedWeights& weights, Array<float, 1> scale, Array<float, 1> bias,
         Activation activation, OptionalTensor residual, std::variant<TensorId, Quantization> output,
         std::vector<HeadWork> heads) {
        return linear_step(input, weights, copy_of(scale), copy_of(bias), activation, residual, output,
                           heads);
      },
      given(), given(), given(), given(), given(), optional(), given(), given());
  m.def("pooled_linear_step",
        [](TensorId input, const PackedWeights& weights, Array<float, 1> scale, Array<float, 1> bias,
           TensorId mask, bool packed, int logarithms, TensorId output) {
          return pooled_linear_step(input, weights, copy_of(scale), copy_of(bias), mask, packed, logarithms,
                                    output);
        });
  m.def("matmul_step", matmul_step);
  m.def("convolution_step", convolution_step);
  m.def("quantize_image_step", quantize_image_step);
  m.def("pool_step", pool_step);
  m.def("recurrent_step", recurrent_step);
  m.def("argsort_step", argsort_step);
  m.def("row_step", row_step, given(), optional(), optional());
  m.def("gate_step", gate_step, given(), given(), optional());
  m.def("softmax_step", softmax_step);
  m.def("lookup_step", lookup_step, given(), optional(), optional(), given(), given(), given());
  m.def("attention_step", attention_step, given(), given(), given(), optional(), optional(), optional(),
        given(), given(), optional());
  m.def("cached_attention_step", cached_attention_step, given(), given(), given(), optional(), optional(),
        given(), given(), given());
  m.def("cached_head_bytes", cached_head_bytes);
  m.def("layout_step", layout_step);
  m.def("pack_step", pack_step);
  m.def("unpack_step", unpack_step);
  m.def("copy_step", copy_step);
  m.def("gather_step", gather_step);
  m.def("scatter_step", scatter_step);
  m.def("range_step", range_step);
  m.def("require_step", require_step);
  m.def("bounds_step", bounds_step);
  m.def("elementwise_step", elementwise_step);
  m.def("round_step", round_step);
  m.def("round_to_codes_step", round_to_codes_step);
  m.def("quantize_together_step", quantize_together_step);
  m.def("convert_step", convert_step);
  m.def("reduce_step", reduce_step);
  m.def("cumsum_step", cumsum_step);
  m.def("python_step", python_step);
}

void bind(nb::module_& m) {
  nb::set_leak_warnings(false);  // models that are still alive at exit are no fault
  nb::exception<RunError>(m, "RunError");
  bind_enums(m);

  m.attr("DEPTHWISE_STEP") = kDepthwiseStep;
  m.attr("LANES") = kLanes;
  m.def("quantized_row_bytes", quantized_row_bytes);
  m.def("measure_limit", measure_limit);
  m.def("max_sim", score_tokens);
  m.def("start_instruction_set", [](const std::string& name) { kernels_named(name); });
  m.def("instruction_sets", [] {
    std::vector<std::pair<std::string, bool>> sets;
    for (const auto& [kernels, usable] : instruction_sets()) sets.emplace_back(kernels->name, usable);
    return sets;
  });

  bind_threads(m);
  bind_weights(m);
  bind_steps(m);
  bind_sampling(m);

  nb::class_<Tuning>(m, "Tuning")
      .def(nb::init<>())
      .def_rw("block_rows", &Tuning::block_rows)
      .def_rw("least_own_rows", &Tuning::least_own_rows)
      .def_rw("least_chain_rows", &Tuning::least_chain_rows)
      .def_rw("sparse_percent", &Tuning::sparse_percent);
  nb::class_<Chain>(m, "Chain")
      .def(nb::init<size_t, size_t, SizeId, std::vector<TensorId>, std::vector<TensorId>>());
  nb::class_<Program>(m, "Program")
      .def("__init__", [](Program* self, const std::string& isa,
                          Tuning tuning) { new (self) Program(kernels_named(isa), tuning); })
      .def("add_size", &Program::add_size)
      .def("add_tensor", &Program::add_tensor)
      .def("add_buffer", &Program::add_buffer)
      .def(
          "add_constant",
          [](Program& self, nb::handle array) { return self.add_constant(memory_of(array, false)); },
          nb::keep_alive<1, 2>())
      .def("add_chain", &Program::add_chain)
      .def("add_step", &Program::add_step)
      .def("run", run, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg().none());
}

}  // namespace
}  // namespace octavo

NB_MODULE(_core, m) { octavo::bind(m); }
