// The order in which resident blocks take tiles.
#pragma once
#include "types.cuh"

// A tile's row and column. Going down a band of rows before going across keeps the band's tokens in L2.
INLINE int2 tile_of_turn(u32 turn, int down, int across, int band) {
  const u32 top = turn / (band * across) * band, within = turn - top * across, height = min(band, down - int(top));
  return {int(top + within % height), int(within / height)};
}
