#pragma once

#include <memory>
#include <optional>

#include "kernels/api.h"

namespace octavo {

// A matrix in the layout of one instruction set's product kernel.
struct PackedWeights {
  const ProductKernel* kernel;
  bool quantized, sparse;
  int64_t columns, depth, multiply_adds;  // the last for each row
  const std::byte* data;
  std::shared_ptr<const Buffer> owner;
};

// Packs a model's matrices one after another into large chunks, which can then lie on huge pages.
class WeightPacker {
 public:
  explicit WeightPacker(const Kernels& kernels) : kernels_(kernels) {}

  // For the faster of the dense and the sparse product, unless `sparse` says which.
  PackedWeights pack(const int8_t* weights, int64_t columns, int64_t depth, std::optional<bool> sparse);
  PackedWeights pack(const Int4Matrix& matrix);
  PackedWeights pack(const float* weights, int64_t columns, int64_t depth);

 private:
  std::byte* take(size_t bytes);
  std::byte* take_staged(size_t bytes);

  const Kernels& kernels_;
  std::shared_ptr<Buffer> chunk_;
  size_t used_ = 0;
  Buffer staging_;
};

}  // namespace octavo
