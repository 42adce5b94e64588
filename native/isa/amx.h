// AMX, the matrix tiles of Xeons from Sapphire Rapids on. It has never run on real hardware, so it is used
// only when asked for by name.
//
// Its kernels are those of AVX-512, but for the dense int8 product. That one reads the same packed weights
// and ends in the same epilogue, so nothing is compiled twice.
#pragma once

#include "kernels/api.h"

namespace octavo {

// What the AVX-512 unit lends of its dense int8 product.
struct PanelProduct {
  static constexpr int64_t kWidth = 64;

  ProductKernel kernel;
  decltype(WeightFormat::pack) pack;
  int64_t (*panel_bytes)(int64_t depth);
  void (*finish)(const Product&, int64_t panel, int64_t first_row, int64_t row_count, const int32_t* sums);
};
extern const PanelProduct kAvx512Panels;

// All the code that has tile instructions.
struct TileKernels {
  ProductKernel int8_product;
  int64_t (*spin_at_limit)(int64_t rounds);
};
extern const TileKernels kTileKernels;

constexpr const char* kAmxName = "amx";

// The first call asks the system for the tiles, and checks their sums against VNNI's. Throws a RunError that
// says why, if they cannot be used.
const Kernels& start_amx();

}  // namespace octavo
