#include "engine/weights.h"

#include <algorithm>
#include <cstring>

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

PackedWeights WeightPacker::pack(const int8_t* weights, int64_t columns, int64_t depth) {
  require(depth >= 1 && depth <= kMaxInt8Depth, "an int8 product needs a depth of 1 to 65,536");
  const size_t bytes = kernels_.pack_int8(weights, columns, depth, staging_);
  std::byte* data = take(bytes);
  std::memcpy(data, staging_.data(), bytes);
  return {&kernels_, true, columns, depth, data, chunk_};
}

PackedWeights WeightPacker::pack(const float* weights, int64_t columns, int64_t depth) {
  std::byte* data = take(round_up(columns, kernels_.float_product.panel_width) * depth * sizeof(float));
  kernels_.pack_float(weights, columns, depth, depth, 1, reinterpret_cast<float*>(data));
  return {&kernels_, false, columns, depth, data, chunk_};
}

}  // namespace octavo
