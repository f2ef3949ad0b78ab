// The mma.sync kernel's epilogue: it adds up the slices' totals, and hands each thread's columns to ColumnEpilogue.
#pragma once
#include "common/epilogue.cuh"
#include "mma/tile.cuh"

// The slices share out the tokens. Each adds the parts of its own tokens in the order of the slices, so the sum does
// not depend on timing.
INLINE void epilogue(const Problem& problem, const Work& work, Shared& shared, const Totals& totals) {
  constexpr int SLOTS = 2 * MMAS_M;
  const Tile& tile = work.tile;
  const ColumnEpilogue<RUN> columns(problem, tile, tile.first_row + work.warp_row + lane_index() / 4 * RUN);
  auto token = [&](int slot) {  // slots number the lane's tokens as Totals does
    return tile.first_token + work.warp_token + slot / 2 * 8 + lane_index() % 4 * 2 + slot % 2;
  };
  if constexpr (SLICES == 1) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) columns.store(problem, tile, token(slot), totals[slot]);
  } else {
    __syncthreads();  // the parts overwrite the stages
#pragma unroll
    for (int i = 0; i < SLOTS * MMAS_N; ++i) {
      const float* pair = totals[i / MMAS_N] + i % MMAS_N * 2;
      shared.parts[work.slice][i][work.thread] = {pair[0], pair[1]};
    }
    __syncthreads();
    for (int slot = work.slice; slot < SLOTS; slot += SLICES) {
      float sums[RUN] = {};
#pragma unroll
      for (int i = 0; i < SLICES * MMAS_N; ++i) {
        const int r = i % MMAS_N;
        const float2 part = shared.parts[i / MMAS_N][slot * MMAS_N + r][work.thread];
        sums[2 * r] += part.x, sums[2 * r + 1] += part.y;
      }
      columns.store(problem, tile, token(slot), sums);
    }
  }
}
