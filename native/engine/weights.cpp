#include "engine/weights.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "engine/platform.h"
#include "engine/run_error.h"

namespace octavo {

namespace {

// The 4x1 blocks that are not zero. It stops counting at `enough`.
int64_t count_blocks(const Matrix& matrix, int64_t enough) {
  const auto* weights = static_cast<const int8_t*>(matrix.values);
  const int64_t columns = matrix.columns, depth = matrix.depth;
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

const WeightFormat& weight_format(const Kernels& kernels, const std::string& name) {
  for (int index = 0; index < kernels.weight_format_count; ++index) {
    if (name == kernels.weight_formats[index].name) return kernels.weight_formats[index];
  }
  throw RunError("there is no kernel for " + name + " weights");
}

bool sparse_is_faster(const Kernels& kernels, const Matrix& matrix, const Tuning& tuning) {
  const int64_t most = kernels.most_sparse_blocks(matrix.columns, matrix.depth) * tuning.sparse_percent / 100;
  return count_blocks(matrix, most) < most;
}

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

PackedWeights WeightPacker::pack(const std::string& format_name, const Matrix& matrix) {
  const WeightFormat& format = weight_format(kernels, format_name);
  if (matrix.depth < 1 || matrix.depth > format.most_depth) {
    throw RunError("a product of " + format_name + " weights cannot have a depth of " +
                   std::to_string(matrix.depth));
  }
  const platform::StandardFloatMode mode;  // packing may add up scales
  const size_t bytes = format.pack(matrix, staging_);
  std::byte* data = take(bytes);
  std::memcpy(data, staging_.data(), bytes);
  const int64_t multiply_adds = format_name == "sparse int8" ? count_blocks(matrix, INT64_MAX) * kBlockColumns
                                                             : matrix.columns * matrix.depth;
  return {&format, matrix.columns, matrix.depth, multiply_adds, data, bytes, chunk_};
}

}  // namespace octavo
