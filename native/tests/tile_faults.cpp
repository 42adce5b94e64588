// Runs one product on the model of AMX's tiles, with the mistake that its argument names, if any.
#include <string>

#include "isa/emulated_amx.h"

int main(int count, char** arguments) {
  using namespace octavo::emulated;
  const std::string mistake = count > 1 ? arguments[1] : "";
  uint8_t shapes[64] = {1}, memory[16 * 64] = {};
  uint8_t *row_bytes = shapes + 16, *rows = shapes + 48;
  for (int tile = 0; tile < 3; ++tile) row_bytes[2 * tile] = 64, rows[tile] = 16;
  if (mistake == "palette") shapes[0] = 2;
  if (mistake == "reserved byte") shapes[2] = 1;
  if (mistake == "ninth tile") rows[8] = 16;
  if (mistake == "too tall") rows[0] = 17;
  if (mistake == "too wide") row_bytes[1] = 1;
  if (mistake == "no width") row_bytes[0] = 0;
  if (mistake == "part of a word") row_bytes[2] = 62;
  if (mistake == "other rows") rows[1] = 8;
  if (mistake == "other depth") rows[2] = 8;
  if (mistake == "other columns") row_bytes[4] = 32;

  if (mistake != "no permission") request_amx_tiles();
  if (mistake != "not configured") configure_tiles(shapes);
  if (mistake == "configured twice") configure_tiles(shapes);
  if (mistake == "released early") release_tiles();
  if (mistake == "unused tile") zero_tile<3>();
  zero_tile<0>();
  load_tile<1>(memory, 64);
  load_tile<2>(memory, 64);
  mistake == "same tile" ? dot_tiles<0, 1, 1>() : dot_tiles<0, 1, 2>();
  store_tile<0>(memory, 64);
  if (mistake != "never released") release_tiles();
}
