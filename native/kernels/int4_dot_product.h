// The int4 product for instruction sets whose `dot` takes four bytes a lane.
//
// A nibble in the top of a byte is a signed byte of 16 times the weight, so unpacking is a shift and a mask.
// A run's weights stay in registers while the rows stream past.
#pragma once

constexpr int kInt4Vectors = least(kPanelVectors, 2);  // 16 registers of weights
constexpr int kInt4TileRows = least(kTileRows, 4);     // enough chains of `dot` to hide its latency

// Takes a whole number of tiles. With a loop for the leftover rows beside this one, GCC spills the weights.
template <int Height, class Run>
OCTAVO_NOINLINE void add_int4_tiles(const Run& run, const uint8_t* codes, int64_t rows, float* sums) {
  const Ints top_nibbles = splat(static_cast<int32_t>(0xF0F0F0F0));
  for (int first = 0; first < kPanelVectors; first += kInt4Vectors) {
    Ints quads[kInt4Run / 4][kInt4Vectors];
    Floats scales[kInt4Vectors];
    run.fetch_ahead(first, kInt4Vectors);
    OCTAVO_UNROLL for (int v = 0; v < kInt4Vectors; ++v) {
      scales[v] = load_numbers(run.scales + (first + v) * kLanes);
      OCTAVO_UNROLL for (int word = 0; word < kInt4Run / 8; ++word) {
        const Ints nibbles = load(run.words[first + v][word]);
        quads[2 * word][v] = shift_left(nibbles, 4) & top_nibbles;
        quads[2 * word + 1][v] = nibbles & top_nibbles;
      }
    }
    Ints starts[kInt4Vectors];  // what gives back the centre that `dot` takes off each code
    OCTAVO_UNROLL for (int v = 0; v < kInt4Vectors; ++v) {
      Ints taken = splat(0);
      if constexpr (kDotCentre != 0) {
        OCTAVO_UNROLL for (const auto& quad : quads) taken = dot(taken, splat(0), quad[v]);
      }
      starts[v] = splat(0) - taken;
    }
    int64_t row = 0;
    do {
      Ints exact[Height][kInt4Vectors];
      OCTAVO_UNROLL for (int quad = 0; quad < kInt4Run / 4; ++quad) {
        OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
          const Ints word = splat(read<int32_t>(codes + (row + r) * kInt4Run + 4 * quad));
          OCTAVO_UNROLL for (int v = 0; v < kInt4Vectors; ++v) exact[r][v] =
              dot(quad ? exact[r][v] : starts[v], word, quads[quad][v]);
        }
      }
      OCTAVO_UNROLL for (int r = 0; r < Height; ++r) {
        OCTAVO_UNROLL for (int v = 0; v < kInt4Vectors; ++v) {
          float* sum = sums + (row + r) * kPanelWidth + (first + v) * kLanes;
          store(sum, fma(to_floats(exact[r][v]), scales[v], load(sum)));
        }
      }
    } while ((row += Height) < rows);
  }
}

struct Int4Runs {
  static constexpr float kGain = 16;

  template <class Run>
  static void add(const Run& run, const uint8_t* codes, int64_t rows, float* sums) {
    const int64_t left = rows % kInt4TileRows, whole = rows - left;
    if (whole) add_int4_tiles<kInt4TileRows>(run, codes, whole, sums);
    if (!left) return;
    with_count<kInt4TileRows - 1>(left, [&](auto count) {
      add_int4_tiles<count.value>(run, codes + whole * kInt4Run, left, sums + whole * kPanelWidth);
    });
  }
};

constexpr ProductKernel kInt4Product = kInt4ProductWith<Int4Runs>;
