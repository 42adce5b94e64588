// One generated case: seeded numbers, a program over them, and a hash of its results.
//
// C++ leaves the order of a call's arguments open, so no call here or in the cases draws twice in its
// arguments.
#pragma once

#include <cfenv>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <iterator>

#include "steps/steps.h"

namespace octavo {

class Trial {
 public:
  using Shape = std::vector<int64_t>;

  Trial(const Kernels& kernels, uint64_t seed) : packer(kernels), program_(kernels), state_(seed) {}

  // From `least` to `most`, both included.
  int64_t between(int64_t least, int64_t most) {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return least + static_cast<int64_t>((state_ >> 24) % static_cast<uint64_t>(most - least + 1));
  }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int64_t>(choices.size()) - 1)];
  }

  std::vector<float> numbers(int64_t count, float reach, float middle = 0) {
    std::vector<float> values(count);
    for (float& value : values) value = middle + static_cast<float>(between(-9999, 9999)) / 9999 * reach;
    return values;
  }
  std::vector<int8_t> codes(int64_t count) {
    const bool only_extremes = one_in(4);
    std::vector<int8_t> values(count);
    for (int8_t& value : values)
      value = static_cast<int8_t>(only_extremes ? among({-128, 127}) : between(-128, 127));
    return values;
  }

  TensorId blank(DType dtype, const Shape& shape) {
    std::vector<SizeId> sizes;
    size_t bytes = item_bytes(dtype);
    for (const int64_t size : shape)
      sizes.push_back(program_.add_size(SizeOp::constant, size, 0)), bytes *= size;
    program_.add_buffer(Storage::output, memory_.size());
    memory_.emplace_back(bytes);
    return program_.add_tensor(dtype, sizes, memory_.size() - 1);
  }
  template <class T>
  TensorId given(DType dtype, const Shape& shape, const std::vector<T>& values) {
    const TensorId id = blank(dtype, shape);
    require(memory_[id].size() == values.size() * sizeof(T), "a case's values do not fit their shape");
    std::copy_n(reinterpret_cast<const std::byte*>(values.data()), memory_[id].size(), memory_[id].data());
    return id;
  }
  // `awkward` ones have a few values at which instruction sets are known to differ.
  TensorId floats(const Shape& shape, float reach = 3, bool awkward = false) {
    int64_t count = 1;
    for (const int64_t size : shape) count *= size;
    std::vector<float> values = numbers(count, reach);
    for (int left = awkward ? 6 : 0; left > 0; --left) {
      const int64_t place = between(0, count - 1);
      values[place] =
          among({0.0f, -0.0f, 0.5f, -2.5f, 1e-41f, -FLT_MIN, 3e9f, FLT_MAX, INFINITY, -INFINITY, NAN});
    }
    return given(DType::float32, shape, values);
  }
  TensorId result(const Shape& shape, DType dtype = DType::float32) {
    results_.push_back({blank(dtype, shape), dtype});
    return results_.back().first;
  }

  void add(Step step) { program_.add_step("step", std::move(step), {}); }

  // Adds the results to an FNV-1a hash.
  void run(int threads, uint64_t& hash) {
    std::vector<Memory> outputs;
    for (std::vector<std::byte>& buffer : memory_) outputs.push_back({buffer.data(), buffer.size()});
    std::fesetround(FE_UPWARD);  // which the call must not inherit
    program_.run({}, {}, outputs, {threads, threads});
    std::fesetround(FE_TONEAREST);
    for (const auto& [id, dtype] : results_) {
      for (size_t at = 0; at < memory_[id].size(); at += sizeof(uint32_t)) {
        uint32_t word = 0;
        std::memcpy(&word, &memory_[id][at], std::min(sizeof word, memory_[id].size() - at));
        // Which NaN an operation gives is the CPU's choice.
        if (dtype == DType::float32 && (word & 0x7FFFFFFF) > 0x7F800000) word = 0x7FC00000;
        hash = (hash ^ word) * 0x100000001B3;
        hash ^= hash >> 32;
      }
    }
  }

  WeightPacker packer;

 private:
  Program program_;
  uint64_t state_;
  std::vector<std::vector<std::byte>> memory_;  // a tensor's id is its index
  std::vector<std::pair<TensorId, DType>> results_;
};

}  // namespace octavo
