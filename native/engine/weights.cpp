#include "engine/weights.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "engine/platform.h"
#include "engine/run_error.h"

namespace octavo {

namespace {

// The 4x1 blocks that are not zero. It stops counting at `enough`.
int64_t count_blocks(const int8_t* weights, int64_t columns, int64_t depth, int64_t enough) {
  int64_t blocks = 0;
  for (int64_t column = 0; column < columns && blocks < enough; column += kBlockColumns) {
    const int8_t* rows[kBlockColumns];
    for (int c = 0; c < kBlockColumns; ++c) rows[c] = weights + std::min(column + c, columns - 1) * depth;
    int32_t kept = 0;
    for (int64_t k = 0; k < depth; ++k) kept += (rows[0][k] | rows[1][k] | rows[2][k] | rows[3][k]) != 0;
    blocks += kept;
  }
  return blocks;
}

}  // namespace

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

PackedWeights WeightPacker::pack(const int8_t* weights, int64_t columns, int64_t depth,
                                 std::optional<bool> sparse) {
  require(depth >= 1 && depth <= kMaxInt8Depth, "an int8 product needs a depth of 1 to 65,536");
  const int64_t most = kernels_.most_sparse_blocks(columns, depth);
  const int64_t blocks = count_blocks(weights, columns, depth, sparse ? INT64_MAX : most);
  if (sparse.value_or(blocks < most)) {
    const std::byte* data = take_staged(kernels_.pack_sparse(weights, columns, depth, staging_));
    return {&kernels_.sparse_product, true, true, columns, depth, blocks * kBlockColumns, data, chunk_};
  }
  const std::byte* data = take_staged(kernels_.pack_int8(weights, columns, depth, staging_));
  return {&kernels_.int8_product, true, false, columns, depth, columns * depth, data, chunk_};
}

PackedWeights WeightPacker::pack(const Int4Matrix& matrix) {
  const platform::StandardFloatMode mode;  // packing adds up scales
  const std::byte* data = take_staged(kernels_.pack_int4(matrix, staging_));
  return {&kernels_.int4_product,        true, false, matrix.columns, matrix.depth,
          matrix.columns * matrix.depth, data, chunk_};
}

PackedWeights WeightPacker::pack(const float* weights, int64_t columns, int64_t depth) {
  std::byte* data = take(round_up(columns, kernels_.float_product.panel_width) * depth * sizeof(float));
  kernels_.pack_float(weights, columns, depth, depth, 1, reinterpret_cast<float*>(data));
  return {&kernels_.float_product, false, false, columns, depth, columns * depth, data, chunk_};
}

}  // namespace octavo
