// The order in which resident blocks take tiles.
#pragma once
#include "common/types.cuh"

// A tile's row and column. Going down a band of rows before going across keeps the band's tokens in L2.
INLINE int2 raster(u32 tile_index, int down, int across, int band) {
  const u32 top = tile_index / (band * across) * band, within = tile_index - top * across, height = min(band, down - int(top));
  return {int(top + within % height), int(within / height)};
}
