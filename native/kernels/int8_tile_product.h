// The dense int8 product on AMX's tiles.
//
// It reads the panels of int8_dot_product.h. Each line of those has a word of four weights for each column,
// so 16 lines of 16 columns are a tile already. A *step* is such a tile's 64 of depth.
//
// Tiles are loaded whole, with no masks. So preparing copies the rows into tiles filled up with zeros, which
// also aligns rows of any stride. Where the depth is not whole steps, the last step moves back to end with
// the panel, and its codes are zero where it overlaps the one before. No weight outside the panel is then
// read.
#pragma once

constexpr int64_t kStepDepth = kTileRowBytes, kTileColumns = kTileRowBytes / sizeof(int32_t);
constexpr int64_t kPanelWidth = PanelProduct::kWidth, kLineBytes = kPanelWidth * sizeof(int32_t);

// Two tiles of rows meet two of weights in four of sums, which takes all eight.
constexpr int64_t kStripRows = 2 * kTileRows, kStripColumns = 2 * kTileColumns, kBlockRows = 4 * kStripRows;

// A tile takes as long for one row as for sixteen. By counts of cycles, VNNI is level at about five.
bool suits_tiles(const Product& product) { return product.row_count >= 8 && product.depth >= kStepDepth; }

struct Steps {
  int64_t count, last_start;

  explicit Steps(int64_t depth)
      : count(divide_up(depth, kStepDepth)), last_start(round_up(depth, 4) - kStepDepth) {}

  int64_t start(int64_t step) const { return step < count - 1 ? step * kStepDepth : last_start; }
  // The scratch is [tile of rows][step][row][code].
  int64_t offset_of_row(int64_t row) const {
    return row / kTileRows * count * kTileBytes + row % kTileRows * kTileRowBytes;
  }
};

size_t tile_scratch_bytes(int64_t depth) {
  const size_t own = Steps(depth).offset_of_row(kBlockRows), lent = kAvx512Panels.kernel.scratch_bytes(depth);
  return own > lent ? own : lent;
}

void prepare_tiles(const Product& product) {
  if (!suits_tiles(product)) {
    if (kAvx512Panels.kernel.prepare) kAvx512Panels.kernel.prepare(product);
    return;
  }
  const Steps steps(product.depth);
  const int64_t whole = product.depth - product.depth % kStepDepth;
  for (int64_t row = 0; row < product.row_count; ++row) {
    const std::byte* codes = product.rows.data + row * product.rows.stride;
    std::byte* to = product.scratch + steps.offset_of_row(row);
    for (int64_t at = 0; at < whole; at += kStepDepth, to += kTileBytes)
      std::memcpy(to, codes + at, kStepDepth);
    if (whole == product.depth) continue;
    std::memset(to, 0, kTileRowBytes);
    std::memcpy(to + (whole - steps.last_start), codes + whole, product.depth - whole);
  }
  for (int64_t row = product.row_count; row % kTileRows; ++row) {
    for (int64_t step = 0; step < steps.count; ++step)
      std::memset(product.scratch + steps.offset_of_row(row) + step * kTileBytes, 0, kTileRowBytes);
  }
}

// Fetches the next panel, which follows this one in memory, an equal part at each of so many steps.
struct NextPanel {
  const std::byte* next;
  int64_t lines_a_step;

  NextPanel(const std::byte* panel, int64_t panel_bytes, int64_t steps)
      : next(panel + panel_bytes), lines_a_step(divide_up(panel_bytes / 64, steps)) {}

  OCTAVO_INLINE void fetch_part() {
    for (int64_t line = 0; line < lines_a_step; ++line, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

// Fills kStripColumns of a strip's sums, for its upper tile of rows and perhaps its lower one.
template <bool kHasLower>
OCTAVO_INLINE void multiply_strip(const std::byte* codes, const std::byte* weights, const Steps& steps,
                                  NextPanel& next_panel, int32_t* sums) {
  enum { kUpperLeft, kUpperRight, kLowerLeft, kLowerRight, kUpper, kLower, kLeft, kRight };
  zero_tile<kUpperLeft>();
  zero_tile<kUpperRight>();
  if constexpr (kHasLower) {
    zero_tile<kLowerLeft>();
    zero_tile<kLowerRight>();
  }
  const int64_t to_lower = steps.offset_of_row(kTileRows);
  for (int64_t step = 0; step < steps.count; ++step, codes += kTileBytes) {
    const std::byte* lines = weights + steps.start(step) / 4 * kLineBytes;
    load_tile<kUpper>(codes, kTileRowBytes);
    load_tile<kLeft>(lines, kLineBytes);
    dot_tiles<kUpperLeft, kUpper, kLeft>();
    load_tile<kRight>(lines + kTileRowBytes, kLineBytes);
    dot_tiles<kUpperRight, kUpper, kRight>();
    if constexpr (kHasLower) {
      load_tile<kLower>(codes + to_lower, kTileRowBytes);
      dot_tiles<kLowerLeft, kLower, kLeft>();
      dot_tiles<kLowerRight, kLower, kRight>();
    }
    next_panel.fetch_part();
  }
  store_tile<kUpperLeft>(sums, kLineBytes);
  store_tile<kUpperRight>(sums + kTileColumns, kLineBytes);
  if constexpr (kHasLower) {
    store_tile<kLowerLeft>(sums + kTileRows * kPanelWidth, kLineBytes);
    store_tile<kLowerRight>(sums + kTileRows * kPanelWidth + kTileColumns, kLineBytes);
  }
}

OCTAVO_INLINE void take_off_zero_points(const Rows& rows, int64_t first_row, int64_t row_count,
                                        const int32_t* __restrict weight_sums, int32_t* __restrict sums) {
  for (int64_t row = first_row; row < first_row + row_count; ++row, sums += kPanelWidth) {
    RowScale scale;
    std::memcpy(&scale, rows.scales + row * rows.scale_stride, sizeof scale);
    if (scale.zero_point == 0) continue;
    for (int64_t column = 0; column < kPanelWidth; ++column)
      sums[column] -= scale.zero_point * weight_sums[column];
  }
}

void multiply_tiles(const Product& product, int64_t panel) {
  if (!suits_tiles(product)) return kAvx512Panels.kernel.multiply(product, panel);
  const int64_t panel_bytes = kAvx512Panels.panel_bytes(product.depth);
  const std::byte* first_line = product.weights + panel * panel_bytes;  // which has the columns' sums
  const Steps steps(product.depth);
  NextPanel next_panel(
      first_line, panel_bytes,
      divide_up(product.row_count, kStripRows) * (kPanelWidth / kStripColumns) * steps.count);
  const ConfiguredTiles tiles;
  for (int64_t first = 0; first < product.row_count; first += kStripRows) {
    const int64_t left = product.row_count - first, count = left < kStripRows ? left : kStripRows;
    const std::byte* codes = product.scratch + steps.offset_of_row(first);
    alignas(64) int32_t sums[kStripRows * kPanelWidth];
    for (int64_t column = 0; column < kPanelWidth; column += kStripColumns) {
      const std::byte* weights = first_line + kLineBytes + column * sizeof(int32_t);
      if (count > kTileRows) {
        multiply_strip<true>(codes, weights, steps, next_panel, sums + column);
      } else {
        multiply_strip<false>(codes, weights, steps, next_panel, sums + column);
      }
    }
    take_off_zero_points(product.rows, first, count, reinterpret_cast<const int32_t*>(first_line), sums);
    kAvx512Panels.finish(product, panel, first, count, sums);
  }
}

constexpr ProductKernel kTileProduct = {kPanelWidth,        kTileRows,     kBlockRows,
                                        tile_scratch_bytes, prepare_tiles, multiply_tiles};
