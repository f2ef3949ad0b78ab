// Adding up the crews' totals, and storing them with the bias.
#pragma once
#include "mma/tile.cuh"

// The crews share out the tokens, and each adds the parts of its own in the order of the crews.
INLINE void epilogue(const Problem& problem, const Work& work, Shared& shared, const Totals& totals) {
  constexpr int SLOTS = 2 * MMAS_M;
  const Columns<RUN> columns(problem, work.first_row + work.warp_row + lane_index() / 4 * RUN);
  auto token = [&](int slot) {  // slots number the lane's tokens as Totals does
    return work.first_token + work.warp_token + slot / 2 * 8 + lane_index() % 4 * 2 + slot % 2;
  };
  if constexpr (SPLITS == 1) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) columns.store(problem, token(slot), totals[slot]);
  } else {
    __syncthreads();  // the parts overwrite the rings
#pragma unroll
    for (int i = 0; i < SLOTS * MMAS_N; ++i) {
      const float* pair = totals[i / MMAS_N] + i % MMAS_N * 2;
      shared.parts[work.split][i][work.thread] = {pair[0], pair[1]};
    }
    __syncthreads();
    for (int slot = work.split; slot < SLOTS; slot += SPLITS) {
      float sums[RUN] = {};
#pragma unroll
      for (int i = 0; i < SPLITS * MMAS_N; ++i) {
        const int r = i % MMAS_N;
        const float2 part = shared.parts[i / MMAS_N][slot * MMAS_N + r][work.thread];
        sums[2 * r] += part.x, sums[2 * r + 1] += part.y;
      }
      columns.store(problem, token(slot), sums);
    }
  }
}
