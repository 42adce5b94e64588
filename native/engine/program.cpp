#include "engine/program.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>

#include "engine/platform.h"

namespace octavo {
namespace {

int64_t checked_product(int64_t a, int64_t b) {
  int64_t product;
  require(!__builtin_mul_overflow(a, b, &product), "a size overflows 64 bits");
  return product;
}

template <class Float>
int64_t scaled(int64_t size, int64_t factor_bits) {
  double factor;
  std::memcpy(&factor, &factor_bits, sizeof factor);
  const Float product = static_cast<Float>(size) * static_cast<Float>(factor);
  require(std::fabs(product) < 0x1p63, "a size overflows 64 bits");
  return static_cast<int64_t>(std::floor(product));
}

int64_t combine(SizeOp op, int64_t a, int64_t b) {
  int64_t sum;
  switch (op) {
    case SizeOp::add:
      require(!__builtin_add_overflow(a, b, &sum), "a size overflows 64 bits");
      return sum;
    case SizeOp::multiply:
      return checked_product(a, b);
    case SizeOp::floor_divide:
      return floor_divide(a, b);
    case SizeOp::scale32:
      return scaled<float>(a, b);
    case SizeOp::scale64:
      return scaled<double>(a, b);
    case SizeOp::min:
      return std::min(a, b);
    default:
      return std::max(a, b);
  }
}

size_t byte_count(const Tensor& tensor) { return checked_product(tensor.size, item_bytes(tensor.dtype)); }

}  // namespace

int64_t floor_divide(int64_t a, int64_t b) {
  require(b != 0 && !(a == INT64_MIN && b == -1), "integer division by zero, or overflow");
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

size_t item_bytes(DType dtype) { return dtype == DType::float32 ? 4 : dtype == DType::int64 ? 8 : 1; }

int64_t Tensor::count(int first_axis, int end_axis) const {
  require(first_axis >= 0 && end_axis <= rank, "a tensor has too few axes");
  int64_t product = 1;
  for (int axis = first_axis; axis < end_axis; ++axis) product = checked_product(product, shape[axis]);
  return product;
}

const Kernels& Call::kernels() const { return program_->kernels_; }

const Tuning& Call::tuning() const { return program_->tuning_; }

void Call::evaluate_sizes() {
  sizes_.clear();
  for (const auto& [op, a, b] : program_->sizes_) {
    sizes_.push_back(op == SizeOp::constant ? a
                     : op == SizeOp::symbol ? symbols_->at(a)
                     : op == SizeOp::tokens ? static_cast<int64_t>(layout.columns.size())
                                            : combine(op, sizes_.at(a), sizes_.at(b)));
  }
}

Tensor Call::describe(TensorId id) const {
  const auto& rule = program_->tensors_.at(id);
  Tensor tensor{buffers_.at(rule.buffer).data, rule.dtype, static_cast<int>(rule.shape.size()), {}, 0};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = size(rule.shape[axis]);
    require(tensor.shape[axis] >= 0, "an axis has a negative size");
  }
  if (tile_rows_ && tensor.rank > 1) {
    tensor.shape[1] = tensor.width();
    tensor.shape[0] = tile_rows_;
    tensor.rank = 2;
  }
  tensor.size = tensor.count(0, tensor.rank);
  return tensor;
}

Tensor Call::tensor(TensorId id) const {
  const Tensor tensor = describe(id);
  require(byte_count(tensor) == buffers_[program_->tensors_[id].buffer].bytes,
          "a shape does not fit the number of elements that it is given");
  return tensor;
}

void Call::give_slot(TensorId id) {
  const size_t bytes = byte_count(describe(id));
  buffers_[program_->tensors_[id].buffer] = {team_->slot(program_->place_of(id).index, bytes), bytes};
}

Program::Program(const Kernels& kernels, Tuning tuning) : kernels_(kernels), tuning_(tuning) {
  for (const int64_t value :
       {tuning.block_rows, tuning.least_own_rows, tuning.least_chain_rows, tuning.sparse_percent})
    require(value >= 1 && value <= INT32_MAX, "the tuning is out of range");
}

SizeId Program::add_size(SizeOp op, int64_t a, int64_t b) {
  sizes_.push_back({op, a, b});
  return sizes_.size() - 1;
}

TensorId Program::add_tensor(DType dtype, std::vector<SizeId> shape, size_t buffer) {
  require(shape.size() <= kMaxRank, "a tensor has more than 8 axes");
  tensors_.push_back({dtype, std::move(shape), buffer});
  return tensors_.size() - 1;
}

void Program::add_buffer(Storage storage, size_t index) { buffers_.push_back({storage, index}); }

size_t Program::add_constant(Memory memory) {
  constants_.push_back(memory);
  return constants_.size() - 1;
}

void Program::add_step(std::string label, Step step, std::vector<TensorId> writes) {
  steps_.push_back({std::move(label), std::move(step), std::move(writes)});
}

void Program::check_memory(const Call& call, size_t memory) const {
  std::vector<size_t> slots(buffers_.size());
  for (const Entry& entry : steps_) {
    for (const TensorId id : entry.writes) {
      if (const Place& place = place_of(id); place.storage == Storage::slot)
        slots.at(place.index) = std::max(slots.at(place.index), byte_count(call.describe(id)));
    }
  }
  for (const size_t bytes : slots) {
    if (bytes > memory) throw std::bad_alloc();
    memory -= bytes;
  }
}

void Program::run(const std::vector<int64_t>& symbols, const std::vector<Memory>& inputs,
                  const std::vector<Memory>& outputs, const RunOptions& options) const {
  using Clock = std::chrono::steady_clock;
  require(options.threads >= 1, "a call needs at least one thread");
  const platform::StandardFloatMode float_mode;
  TeamLease lease(options.threads, options.cpus, options.stop_check, options.work);
  thread_local Call reused;
  Call& call = reused;
  call.program_ = this;
  call.team_ = &lease.team();
  call.symbols_ = &symbols;
  call.counts_savings = options.saved_multiply_adds;
  call.layout.offsets.assign(1, 0);
  call.layout.columns.clear();
  call.evaluate_sizes();
  call.buffers_.clear();
  for (const auto& [storage, index, is_inner] : buffers_) {
    call.buffers_.push_back(storage == Storage::input      ? inputs.at(index)
                            : storage == Storage::output   ? outputs.at(index)
                            : storage == Storage::constant ? constants_.at(index)
                                                           : Memory{nullptr, 0});
  }

  // Nearly every call is too small to be worth checking. Counting the packed tokens changes sizes, and so
  // calls for a new check.
  const size_t small = std::min(options.memory, size_t{256} << 20);
  size_t unchecked = small, tokens = 0;
  const auto give_slots = [&](const Entry& entry, bool in_tiles) {
    for (const TensorId id : entry.writes) {
      if (place_of(id).storage != Storage::slot || (in_tiles && place_of(id).is_inner)) continue;
      const size_t bytes = byte_count(call.describe(id));
      if (bytes > unchecked) check_memory(call, options.memory), unchecked = SIZE_MAX;
      unchecked -= bytes;
      call.give_slot(id);
    }
  };
  auto next_chain = chains_.begin();
  for (size_t step = 0; step < steps_.size();) {
    const Chain* chain =
        next_chain != chains_.end() && next_chain->first_step == step ? &*next_chain++ : nullptr;
    if (const int64_t tiles = chain ? count_tiles(*chain, call) : 0) {
      for (; step < chain->end_step; ++step)
        steps_[step].naming_errors([&] { give_slots(steps_[step], true); });
      run_chain(*chain, tiles, call, options.seconds);
    } else {
      const auto start = options.seconds ? Clock::now() : Clock::time_point();
      const Entry& entry = steps_[step];
      call.saved_multiply_adds = 0;
      entry.naming_errors([&] { give_slots(entry, false), entry.step.run(call); });
      if (std::exchange(tokens, call.layout.columns.size()) != call.layout.columns.size()) unchecked = small;
      if (options.seconds)
        options.seconds[step] += std::chrono::duration<double>(Clock::now() - start).count();
      if (options.saved_multiply_adds) options.saved_multiply_adds[step] += call.saved_multiply_adds;
      ++step;
    }
    lease.between_steps(step);
  }
}

}  // namespace octavo
