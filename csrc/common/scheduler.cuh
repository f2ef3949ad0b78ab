// Schedulers: which tiles of the output a thread block computes, and in which order.
//
// Both orders go down a band of 2^band_bits tiles of tokens before they move on to the next weight rows. The band's
// tokens and the few weight tiles in use at one time then fit in L2.
//
//     weight rows ->
//     0  2  4  6     one band of two
//     1  3  5  7
//     8 10 12 14     the next
//     9 11 13 15
//
// A scheduler offers `for_each_tile(visit)`, which passes an index; `tile(index)`; `input_row(tile, i)`, the row of the
// input that is the tile's token i, or one past the last row if it has none; and `split`, which of the SPLITS blocks of
// a cluster this is when they share a tile by split-K. Block s takes K blocks s, s + SPLITS, and so on.
#pragma once
#include "common/problem.cuh"

// The place (down, across) of the tile with this index, within a band and among all tiles.
INLINE int2 in_band(u32 index, u32 height) { return {int(index % height), int(index / height)}; }

INLINE int2 raster(u32 index, int down, int across, int band_bits) {
  const u32 top = index / (across << band_bits) << band_bits, within = index - top * across;
  const int2 place = in_band(within, min(1 << band_bits, down - int(top)));
  return {int(top) + place.x, place.y};
}

INLINE Tile dense_tile(const Problem& problem, int first_token, int first_row, int token_tiles) {
  return {first_token,     problem.tokens.rows,   first_row,   token_tiles, 0,
          problem.weights, problem.weight_scales, problem.bias};
}

// The tiles of one matrix of weights, numbered in raster order.
template <int TILE_M, int TILE_N>
struct DenseTiles {
  const Problem& problem;
  int down, across;

  INLINE explicit DenseTiles(const Problem& problem)
      : problem(problem), down(ceil_div(problem.tokens.rows, TILE_M)), across(ceil_div(problem.n, TILE_N)) {}

  INLINE int count() const { return down * across; }

  // An index past the end gives a tile with the last one's weights and no tokens.
  INLINE Tile operator[](int index) const {
    int2 place = {down, across - 1};
    if (index < count()) {  // a single band saves a division, for which a kernel's first load would wait
      const bool has_bands = down > 1 << problem.band_bits;
      place = has_bands ? raster(index, down, across, problem.band_bits) : in_band(index, down);
    }
    return dense_tile(problem, place.x * TILE_M, place.y * TILE_N, down);
  }
};

// For a grid with one cluster for each tile, where the hardware balances the load. It needs no division, which would
// delay a short kernel's first load. The last band may overhang, and its tiles then have no tokens. Few tokens need no
// BANDS.
template <int TILE_M, int TILE_N, int BLOCKS, bool BANDS = true>
struct GridScheduler {
  static constexpr int K_SPLITS = BLOCKS;
  const Problem& problem;
  const int split = blockIdx.x % K_SPLITS;

  INLINE Tile tile(int = 0) const {
    const u32 x = blockIdx.x / K_SPLITS, bits = BANDS ? problem.band_bits : 0;
    const int down = (blockIdx.y << bits) + x % (1u << bits);
    return dense_tile(problem, down * TILE_M, (x >> bits) * TILE_N, gridDim.y << bits);
  }

  INLINE int input_row(const Tile& tile, int i) const { return tile.first_token + i; }

  template <class Visit>
  INLINE void for_each_tile(Visit visit) const {
    visit(0);
  }
};

// For a grid whose clusters stay resident and take tiles in turn. The PEERS blocks of a cluster take neighbouring
// tiles, which usually share their weights. With split-K the grid has a cluster for each tile instead.
template <class Tiles, int PEERS = 1, int BLOCKS = 1>
struct PersistentScheduler {
  static constexpr int K_SPLITS = BLOCKS;
  const Tiles tiles;
  const int peer = blockIdx.x % PEERS, split = blockIdx.x / PEERS % K_SPLITS;

  INLINE explicit PersistentScheduler(const Problem& problem) : tiles(problem) {}

  INLINE Tile tile(int index) const { return tiles[index * PEERS + peer]; }
  INLINE Tile peer_tile(int index) const { return tiles[index * PEERS + (peer ^ 1)]; }
  INLINE int input_row(const Tile& tile, int i) const { return tiles.input_row(tile, i); }

  INLINE int first() const { return blockIdx.x / (PEERS * K_SPLITS); }
  INLINE int next(int index) const { return index + gridDim.x / (PEERS * K_SPLITS); }
  INLINE bool has(int index) const { return index * PEERS < tiles.count(); }
  INLINE bool is_last(int index) const { return K_SPLITS > 1 || !has(next(index)); }

  template <class Visit>
  INLINE void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (int index = first(); has(index); index = next(index)) {
      visit(index);
      if constexpr (K_SPLITS > 1) break;
    }
  }
};
