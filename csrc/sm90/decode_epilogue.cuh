// The decode kernel's epilogue. The operands are swapped, so a thread holds a few tokens of single output columns.
#pragma once
#include "common/epilogue.cuh"
#include "sm90/decode_tile.cuh"

struct Epilogue {
  ColumnEpilogue<1> columns[WGMMAS][2];

  INLINE Epilogue(const Problem& problem, const Tile& tile, int warp) {
#pragma unroll
    for (int i = 0; i < 2 * WGMMAS; ++i) {
      columns[i / 2][i % 2] = {problem, tile, tile.first_row + row_of(warp, i / 2, i % 2)};
    }
  }

  INLINE void store(const Problem& problem, const Tile& tile, const float (&totals)[VALUES]) const {
#pragma unroll
    for (int v = 0; v < VALUES; ++v) {
      const int w = v / (BLOCK_M / 2), i = v % (BLOCK_M / 2);
      if (SPLITS > 2 && v % 8 == 0) __syncwarp();  // or all addresses are worked out at once, and spill
      const int token = tile.first_token + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      columns[w][i / 2 % 2].store(problem, tile, token, totals + v);
    }
  }
};
