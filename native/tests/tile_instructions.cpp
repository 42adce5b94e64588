// Each of AMX's instructions, through amx_tiles.h or, with INTRINSICS, through the compiler's own header. A
// test compares the two disassemblies, since the model of the tiles cannot see the assembly.
#include <immintrin.h>

// clang-format off
#include "isa/isa.h"
#include "isa/amx_tiles.h"
// clang-format on

void run_each(const void* shapes, void* memory, int64_t stride) {
#ifdef INTRINSICS
  _tile_loadconfig(shapes);
  _tile_zero(1);
  _tile_loadd(2, memory, stride);
  _tile_dpbusd(1, 2, 7);
  _tile_stored(1, memory, stride);
  _tile_release();
#else
  configure_tiles(shapes);
  zero_tile<1>();
  load_tile<2>(memory, stride);
  dot_tiles<1, 2, 7>();
  store_tile<1>(memory, stride);
  release_tiles();
#endif
}
