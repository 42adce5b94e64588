// The product of weights in runs, for instruction sets whose `dot` takes four bytes a lane.
//
// A nibble in the top of a byte is a signed byte of 16 times the weight, so unpacking is a shift and a mask.
// A run's weights stay in registers while the rows stream past.
#pragma once

constexpr int kRunVectors = least(kPanelVectors, 2);  // 16 registers of weights
constexpr int kRunTileRows = least(kTileRows, 4);     // enough chains of `dot` to hide its latency

// Takes a whole number of tiles. With a loop for the leftover rows beside this one, GCC spills the weights.
template <int Height, bool kFromFloats, class Run>
OCTAVO_NOINLINE void add_run_tiles(const Run& run, const uint8_t* codes, const float* row_scales,
                                   int64_t rows, float* sums) {
  constexpr uint32_t kCodeCentre = kFromFloats ? 128 : 0;
  const Ints top_nibbles = splat(static_cast<int32_t>(0xF0F0F0F0));
  for (int first = 0; first < kPanelVectors; first += kRunVectors) {
    Ints quads[kScaleRun / 4][kRunVectors];
    Floats scales[kRunVectors];
    run.fetch_ahead(first, kRunVectors);
    OCTAVO_UNROLL for (int v = 0; v < kRunVectors; ++v) {
      scales[v] = load_numbers(run.scales + (first + v) * kLanes);
      OCTAVO_UNROLL for (int word = 0; word < kScaleRun * Run::kBits / 32; ++word) {
        const Ints weights = load(run.words[first + v][word]);
        if constexpr (Run::kBits == 8) {
          quads[word][v] = weights;
        } else {
          quads[2 * word][v] = shift_left(weights, 4) & top_nibbles;
          quads[2 * word + 1][v] = weights & top_nibbles;
        }
      }
    }
    Ints starts[kRunVectors];  // what makes up for the codes' centre not being the one that `dot` takes off
    OCTAVO_UNROLL for (int v = 0; v < kRunVectors; ++v) {
      Ints taken = splat(0);
      if constexpr (kDotCentre != kCodeCentre) {
        OCTAVO_UNROLL for (const auto& quad : quads) taken =
            dot(taken, splat(static_cast<int32_t>(kCodeCentre * 0x01010101)), quad[v]);
      }
      starts[v] = splat(0) - taken;
    }
    int64_t row = 0;
    do {
      Ints exact[Height][kRunVectors];
      OCTAVO_UNROLL for (int quad = 0; quad < kScaleRun / 4; ++quad) {
        OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
          const Ints word = splat(read<int32_t>(codes + (row + r) * kScaleRun + 4 * quad));
          OCTAVO_UNROLL for (int v = 0; v < kRunVectors; ++v) exact[r][v] =
              dot(quad ? exact[r][v] : starts[v], word, quads[quad][v]);
        }
      }
      OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
        OCTAVO_UNROLL for (int v = 0; v < kRunVectors; ++v) {
          float* sum = sums + (row + r) * kPanelWidth + (first + v) * kLanes;
          const Floats scale = kFromFloats ? scales[v] * splat(row_scales[row + r]) : scales[v];
          store(sum, fma(to_floats(exact[r][v]), scale, load(sum)));
        }
      }
    } while ((row += Height) < rows);
  }
}

struct Runs {
  template <bool kFromFloats, class Run>
  static void add(const Run& run, const uint8_t* codes, const float* row_scales, int64_t rows, float* sums) {
    const int64_t left = rows % kRunTileRows, whole = rows - left;
    if (whole) add_run_tiles<kRunTileRows, kFromFloats>(run, codes, row_scales, whole, sums);
    if (!left) return;
    with_count<kRunTileRows - 1>(left, [&](auto count) {
      add_run_tiles<count.value, kFromFloats>(run, codes + whole * kScaleRun, row_scales + whole, left,
                                              sums + whole * kPanelWidth);
    });
  }
};
