// The int8 product for Arm, whose instructions take a *step* of depth from two rows that share a register.
//
// The instruction set defines PairSums, which holds two rows of a panel, with kStep, row(index) and
// add(half of the columns, codes, weights). `prepare` lays each tile of rows out as [step][row][kStep], less
// kDotCentre. A packed panel is its columns' weight sums, and then [step][column][kStep].
#pragma once

constexpr int64_t kStep = PairSums::kStep;
constexpr int64_t kPairedBlockRows = 16 * kTileRows;
static_assert(kPanelVectors == 1 && kTileRows % 2 == 0 && kLanes % kStep == 0);

constexpr int64_t int8_panel_bytes(int64_t depth) {
  return (sizeof(int32_t) + round_up(depth, kStep)) * kPanelWidth;
}

size_t pack_int8(const int8_t* weights, int64_t columns, int64_t depth, Buffer& packed) {
  const int64_t panel_bytes = int8_panel_bytes(depth);
  const size_t bytes = divide_up(columns, kPanelWidth) * panel_bytes;
  std::byte* base = packed.reserve(bytes);
  std::memset(base, 0, bytes);
  for (int64_t column = 0; column < columns; ++column) {
    const int8_t* source = weights + column * depth;
    std::byte* panel = base + column / kPanelWidth * panel_bytes;
    int32_t sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum += source[k];
    std::memcpy(panel + column % kPanelWidth * sizeof sum, &sum, sizeof sum);
    std::byte* steps = panel + kPanelWidth * sizeof sum + column % kPanelWidth * kStep;
    int64_t k = 0;
    for (; k + kStep <= depth; k += kStep) std::memcpy(steps + k * kPanelWidth, source + k, kStep);
    if (k < depth) std::memcpy(steps + k * kPanelWidth, source + k, depth - k);
  }
  return bytes;
}

size_t paired_scratch_bytes(int64_t depth) { return kPairedBlockRows * round_up(depth, kStep); }

// What lies past a row's end meets zero weights. An odd last row is paired with itself.
void prepare_pairs(const Product& product) {
  using Codes = std::conditional_t<kStep == 4, uint32_t, uint64_t>;
  constexpr Codes kCentres = ~Codes{0} / 255 * kDotCentre;
  const int64_t depth = round_up(product.depth, kStep);
  for (int64_t row = 0; row < round_up(product.row_count, 2); ++row) {
    const uint8_t* codes = row_codes(product, least(row, product.row_count - 1));
    std::byte* to = product.scratch + row / kTileRows * kTileRows * depth + row % kTileRows * kStep;
    for (int64_t k = 0; k < depth; k += kStep) {
      const Codes centred = read<Codes>(codes + k) ^ kCentres;
      std::memcpy(to + k * kTileRows, &centred, kStep);
    }
  }
}

template <int Pairs>
OCTAVO_NOINLINE void paired_tile(const uint8_t* codes, const int8_t* weights, int64_t steps,
                                 Lookahead& shared, int32_t* tile) {
  Lookahead lookahead = shared;
  PairSums sums[Pairs] = {};
  do {
    lookahead.step();
    OCTAVO_UNROLL for (int half = 0; half < 2;
                       ++half) {  // a whole step's weights would not fit beside the sums
      OCTAVO_UNROLL for (int pair = 0; pair < Pairs; ++pair) sums[pair].add(half, codes + 2 * pair * kStep,
                                                                            weights);
    }
    codes += kTileRows * kStep, weights += kPanelWidth * kStep;
  } while (--steps);
  OCTAVO_UNROLL for (int r = 0; r < 2 * Pairs; ++r) store(tile + r * kPanelWidth, sums[r / 2].row(r % 2));
  shared = lookahead;
}

void multiply_pairs(const Product& product, int64_t panel) {
  const int64_t panel_bytes = int8_panel_bytes(product.depth), steps = divide_up(product.depth, kStep);
  const std::byte* packed = product.weights + panel * panel_bytes;
  const auto* weight_sums = reinterpret_cast<const int32_t*>(packed);
  const auto* weights = reinterpret_cast<const int8_t*>(weight_sums + kPanelWidth);
  Lookahead lookahead(packed, panel_bytes, divide_up(product.row_count, kTileRows) * steps);
  for (int64_t row = 0; row < product.row_count; row += kTileRows) {
    const int64_t count = least<int64_t>(kTileRows, product.row_count - row);
    const auto* codes = reinterpret_cast<const uint8_t*>(product.scratch) + row * steps * kStep;
    alignas(64) int32_t tile[kTileRows * kPanelWidth];
    with_count<kTileRows / 2>(divide_up(count, 2), [&](auto pairs) {
      paired_tile<pairs.value>(codes, weights, steps, lookahead, tile);
    });
    for (int64_t r = 0; r < count; ++r) {
      const Ints offset = splat(kDotCentre - row_scale(product, row + r).zero_point);
      store(tile + r * kPanelWidth, load(tile + r * kPanelWidth) + offset * load(weight_sums));
    }
    finish<true>(product, panel, row, count, tile);
  }
}

constexpr ProductKernel kInt8Product = {kPanelWidth,          kTileRows,     kPairedBlockRows,
                                        paired_scratch_bytes, prepare_pairs, multiply_pairs};
