// The unit that has AMX's instructions. amx.h says how it builds on AVX-512's.
#include "isa/amx.h"

#include "isa/isa.h"

#ifdef OCTAVO_EMULATE_AVX512
#include "isa/emulated_amx.h"
#endif

namespace octavo {
namespace {

#ifdef OCTAVO_EMULATE_AVX512
using namespace emulated;
#else
#include "isa/amx_tiles.h"
#endif

// Every tile has the largest shape: 16 rows of 64 codes, or of 16 sums.
constexpr int64_t kTileRows = 16, kTileRowBytes = 64, kTileBytes = kTileRows * kTileRowBytes;

// Gives this thread its tiles for a scope. They are not kept any longer, since other libraries set their own
// shapes, and the system saves 8 KB at each switch from a thread that holds them.
struct ConfiguredTiles {
  ConfiguredTiles() {
    struct alignas(64) Shapes {
      uint8_t palette, reserved[15];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    static constexpr Shapes kShapes = {
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    configure_tiles(&kShapes);
  }
  ConfiguredTiles(const ConfiguredTiles&) = delete;
  ~ConfiguredTiles() { release_tiles(); }
};

#include "kernels/int8_tile_product.h"

int64_t spin_at_limit(int64_t rounds) {
  // Four products take 64 cycles, which hides the latency of each, and is about ten rounds of another set's.
  const int64_t turns = divide_up(rounds, 10);
  const ConfiguredTiles tiles;
  for (int64_t turn = 0; turn < turns; ++turn) {
    dot_tiles<0, 4, 6>();
    dot_tiles<1, 4, 7>();
    dot_tiles<2, 5, 6>();
    dot_tiles<3, 5, 7>();
  }
  return turns * 4 * kTileRows * kTileColumns * kStepDepth;
}

}  // namespace

const TileKernels kTileKernels = {kTileProduct, spin_at_limit};

}  // namespace octavo
