// Weight matrices in the layouts that one instruction set's GEMM kernels read.
#pragma once

#include <memory>
#include <string>

#include "engine/tuning.h"
#include "kernels/api.h"

namespace octavo {

struct PackedWeights {
  const WeightFormat* format;
  int64_t columns, depth;
  int64_t multiply_adds;  // for each row of input
  const std::byte* data;  // aligned to a cache line
  size_t bytes;
  std::shared_ptr<const void> owner;  // keeps `data` alive

  // Whether the rows that it multiplies are codes.
  bool quantized() const { return format->bits != 32 && !format->rounds_rows; }
};

const WeightFormat& weight_format(const Kernels& kernels, const std::string& name);

// Whether so many of an int8 matrix's 4x1 blocks are zero that the sparse product beats the dense one.
bool sparse_is_faster(const Kernels& kernels, const Matrix& matrix, const Tuning& tuning);

// Packs a model's matrices one after another into large chunks, which can then lie on huge pages.
class WeightPacker {
 public:
  explicit WeightPacker(const Kernels& isa) : kernels(isa) {}

  PackedWeights pack(const std::string& format_name, const Matrix& matrix);

  const Kernels& kernels;

 private:
  std::byte* take(size_t bytes);

  std::shared_ptr<Buffer> chunk_;
  size_t used_ = 0;
  Buffer staging_;
};

}  // namespace octavo
