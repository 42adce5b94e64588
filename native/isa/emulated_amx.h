// Test builds only: amx_tiles.h in software. It aborts wherever the CPU would fault, and also if a thread
// fails to release its tiles. It reads and writes whole rows, as the CPU does, so that AddressSanitizer sees
// them.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace octavo::emulated {

constexpr int kTileCount = 8, kMostRows = 16, kMostRowBytes = 64;

inline void fault_if(bool happened, const char* what) {
  if (!happened) return;
  std::fprintf(stderr, "AMX fault: %s\n", what);
  std::abort();
}

struct Tile {
  int rows, row_bytes;
  uint8_t bytes[kMostRows][kMostRowBytes];
};

struct ThreadTiles {
  bool configured = false;
  Tile tiles[kTileCount];

  ~ThreadTiles() { fault_if(configured, "a thread ended without releasing its tiles"); }
};

inline thread_local ThreadTiles thread_tiles;
inline std::atomic<bool> tiles_permitted{false};

// Stands in for platform::request_amx_tiles.
inline int request_amx_tiles() {
  tiles_permitted = true;
  return 0;
}

// So that tests can see wrong sums being caught: the products after this many are each off by one.
inline bool product_goes_wrong() {
  static const char* const setting = std::getenv("OCTAVO_SOUND_TILE_PRODUCTS");
  static std::atomic<int64_t> done{0};
  return setting && done++ >= std::atoll(setting);
}

inline Tile& usable_tile(int number) {
  fault_if(!tiles_permitted, "the system has not given permission");
  fault_if(!thread_tiles.configured, "the tiles are not configured");
  fault_if(number < 0 || number >= kTileCount || !thread_tiles.tiles[number].rows, "a tile has no shape");
  return thread_tiles.tiles[number];
}

inline Tile& tile_of_words(int number) {
  Tile& tile = usable_tile(number);
  fault_if(tile.row_bytes % 4, "a tile's rows are not whole words");
  return tile;
}

// Reads the bytes by Intel's offsets, and not through the kernel's struct, which is thus checked too.
inline void configure_tiles(const void* shapes) {
  constexpr int kWidthsAt = 16, kRowsAt = 48;
  uint8_t bytes[64];
  std::memcpy(bytes, shapes, sizeof bytes);
  fault_if(thread_tiles.configured, "the tiles were not released");
  fault_if(bytes[0] != 1, "the palette is not 1");
  for (int at = 1; at < 64; ++at) {
    const bool is_shape =
        (at >= kWidthsAt && at < kWidthsAt + 2 * kTileCount) || (at >= kRowsAt && at < kRowsAt + kTileCount);
    fault_if(!is_shape && bytes[at], "a reserved byte, or the starting row, is not zero");
  }
  for (int number = 0; number < kTileCount; ++number) {
    const int rows = bytes[kRowsAt + number];
    const int row_bytes = bytes[kWidthsAt + 2 * number] | bytes[kWidthsAt + 2 * number + 1] << 8;
    fault_if(rows > kMostRows || row_bytes > kMostRowBytes || !rows != !row_bytes,
             "a tile's shape is out of range");
    thread_tiles.tiles[number] = {rows, row_bytes, {}};
  }
  thread_tiles.configured = true;
}

inline void release_tiles() { thread_tiles.configured = false; }

template <int Number>
void zero_tile() {
  std::memset(usable_tile(Number).bytes, 0, sizeof(Tile::bytes));
}

template <int Number>
void load_tile(const void* from, int64_t stride) {
  Tile& tile = tile_of_words(Number);
  for (int row = 0; row < tile.rows; ++row)
    std::memcpy(tile.bytes[row], static_cast<const uint8_t*>(from) + row * stride, tile.row_bytes);
}

template <int Number>
void store_tile(void* to, int64_t stride) {
  const Tile& tile = tile_of_words(Number);
  for (int row = 0; row < tile.rows; ++row)
    std::memcpy(static_cast<uint8_t*>(to) + row * stride, tile.bytes[row], tile.row_bytes);
}

template <int Sums, int Unsigned, int Signed>
void dot_tiles() {
  fault_if(Sums == Unsigned || Sums == Signed || Unsigned == Signed, "a product's tiles are not distinct");
  Tile& sums = tile_of_words(Sums);
  const Tile &left = tile_of_words(Unsigned), &right = tile_of_words(Signed);
  fault_if(sums.rows != left.rows || sums.row_bytes != right.row_bytes || left.row_bytes != 4 * right.rows,
           "a product's shapes do not fit");
  const uint32_t error = product_goes_wrong();
  for (int m = 0; m < sums.rows; ++m) {
    for (int n = 0; n < sums.row_bytes / 4; ++n) {
      uint32_t sum;
      std::memcpy(&sum, &sums.bytes[m][4 * n], sizeof sum);
      for (int k = 0; k < right.rows; ++k) {
        for (int i = 0; i < 4; ++i)
          sum += left.bytes[m][4 * k + i] * static_cast<int8_t>(right.bytes[k][4 * n + i]);
      }
      sum += error;
      std::memcpy(&sums.bytes[m][4 * n], &sum, sizeof sum);
    }
  }
}

}  // namespace octavo::emulated
