// AMX's instructions, for the tile registers numbered 0 to 7. emulated_amx.h is a model of the same
// functions.
//
// These are assembly because GCC 12's intrinsics do not declare all the memory that they read, which lets it
// drop the stores before them.
#pragma once

// Takes the 64 bytes that give each tile's shape, and clears the tiles.
OCTAVO_INLINE void configure_tiles(const void* shapes) {
  asm volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory");
}

OCTAVO_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
OCTAVO_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

// A stride is the bytes from one row to the next.
template <int Tile>
OCTAVO_INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(stride) : "memory");
}

template <int Tile>
OCTAVO_INLINE void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(Tile), "r"(to), "r"(stride) : "memory");
}

// Sums[m][n] gains Unsigned[m][4k + i] * Signed[k][4n + i] for each k and i < 4, in 32 bits that never
// saturate.
template <int Sums, int Unsigned, int Signed>
OCTAVO_INLINE void dot_tiles() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Unsigned), "i"(Signed));
}
