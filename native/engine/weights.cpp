#include "engine/weights.h"

#include <algorithm>
#include <cstring>

#include "engine/platform.h"
#include "engine/program.h"

namespace octavo {

std::byte* WeightPacker::take(size_t bytes) {
  constexpr size_t kChunkBytes = size_t{64} << 20;  // address space; only what is used takes memory
  if (!chunk_ || used_ + bytes > chunk_->capacity()) {
    auto chunk = std::make_shared<Buffer>();
    chunk->reserve(std::max(bytes, kChunkBytes));
    chunk_ = std::move(chunk);
    used_ = 0;
  }
  return chunk_->data() + std::exchange(used_, used_ + round_up(bytes, 64));
}

std::byte* WeightPacker::take_staged(size_t bytes) {
  return static_cast<std::byte*>(std::memcpy(take(bytes), staging_.data(), bytes));
}

PackedWeights WeightPacker::pack(const int8_t* weights, int64_t columns, int64_t depth) {
  require(depth >= 1 && depth <= kMaxInt8Depth, "an int8 product needs a depth of 1 to 65,536");
  const std::byte* data = take_staged(kernels_.pack_int8(weights, columns, depth, staging_));
  return {&kernels_.int8_product, true, columns, depth, data, chunk_};
}

PackedWeights WeightPacker::pack(const Int4Matrix& matrix) {
  const platform::StandardFloatMode mode;  // packing adds up scales
  const std::byte* data = take_staged(kernels_.pack_int4(matrix, staging_));
  return {&kernels_.int4_product, true, matrix.columns, matrix.depth, data, chunk_};
}

PackedWeights WeightPacker::pack(const float* weights, int64_t columns, int64_t depth) {
  std::byte* data = take(round_up(columns, kernels_.float_product.panel_width) * depth * sizeof(float));
  kernels_.pack_float(weights, columns, depth, depth, 1, reinterpret_cast<float*>(data));
  return {&kernels_.float_product, false, columns, depth, data, chunk_};
}

}  // namespace octavo
