// What happens before AMX's first use. This is built for any CPU.
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "engine/platform.h"
#include "engine/run_error.h"
#include "engine/weights.h"
#include "isa/amx.h"
#include "isa/isa.h"
#include "isa/select.h"

#ifdef OCTAVO_EMULATE_AVX512
#include "isa/emulated_amx.h"
#endif

namespace octavo {
namespace {

#ifdef OCTAVO_EMULATE_AVX512
using emulated::request_amx_tiles;
#else
using platform::request_amx_tiles;
#endif

void ask_for_tiles() {
  const platform::CpuFeatures cpu = usable_features();
  require(cpu.amx_int8, "this CPU lacks AMX");
  require(cpu.amx_state, "this system has not turned AMX on, which takes Linux 5.16 or later");
  if (const int error = request_amx_tiles()) {
    throw RunError("Linux refused this process the use of AMX (" + std::string(std::strerror(error)) +
                   "), as it does in some sandboxes, or if a thread has a small stack for signals");
  }
}

// The sums of one made-up product, which floats hold exactly. Its sizes take each path through the tiles:
// a strip of two and a strip of one, a last step that overlaps, and a last panel that is not full.
std::vector<float> trial_sums(const ProductKernel& kernel) {
  constexpr int64_t kRows = 41, kDepth = 150, kColumns = 100, kStride = round_up(kDepth, kLanes);
  std::minstd_rand random;
  std::vector<std::byte> codes(kRows * kStride), weights(kColumns * kDepth);
  for (std::byte& code : codes) code = static_cast<std::byte>(random() % 256);
  for (std::byte& weight : weights) weight = static_cast<std::byte>(random() % 256);
  std::vector<RowScale> scales(kRows);
  for (RowScale& scale : scales) scale = {1, static_cast<int32_t>(random() % 256)};

  const PackedWeights packed =
      WeightPacker(kAvx512VnniKernels).pack("int8", {weights.data(), nullptr, kColumns, kDepth});
  const std::vector<float> column_scales(round_up(kColumns, kernel.panel_width), 1);
  std::vector<float> sums(kRows * kColumns);
  Buffer scratch;
  Product product{};
  product.rows = {codes.data(), kStride, reinterpret_cast<const std::byte*>(scales.data()), sizeof(RowScale)};
  product.row_count = kRows;
  product.depth = kDepth;
  product.columns = kColumns;
  product.weights = packed.data;
  product.epilogue.column_scale = column_scales.data();
  product.epilogue.output = sums.data();
  product.scratch = scratch.reserve(kernel.scratch_bytes(kDepth));
  if (kernel.prepare) kernel.prepare(product);
  for (int64_t panel = 0; panel * kernel.panel_width < kColumns; ++panel) kernel.multiply(product, panel);
  return sums;
}

// The sparse product stays on VNNI. Tiles are taken to be three times as fast, which is an estimate.
int64_t most_sparse_blocks(int64_t columns, int64_t depth) {
  return kAvx512VnniKernels.most_sparse_blocks(columns, depth) / 3;
}

// AVX-512's table, with tiles wherever it has the dense int8 product.
struct AmxTable {
  Kernels kernels = kAvx512VnniKernels;
  std::vector<WeightFormat> formats{kernels.weight_formats,
                                    kernels.weight_formats + kernels.weight_format_count};

  AmxTable() {
    ask_for_tiles();
    require(trial_sums(kTileKernels.int8_product) == trial_sums(kAvx512Panels.kernel),
            "the AMX kernels failed their check, with sums that differ from those of avx512vnni");
    for (WeightFormat& format : formats) {
      if (format.pack == kAvx512Panels.pack) format.product = kTileKernels.int8_product;
    }
    kernels.name = kAmxName;
    kernels.weight_formats = formats.data();
    kernels.most_sparse_blocks = most_sparse_blocks;
    kernels.spin_at_limit = kTileKernels.spin_at_limit;
  }
};

}  // namespace

const Kernels& start_amx() {
  static const AmxTable* const table = new AmxTable;  // never freed, since threads may still run at exit
  return table->kernels;
}

}  // namespace octavo
