// The prefill kernel's main loop for tokens and weight rows that have one scale each, for one consumer warp.
//
// Nothing is scaled until all of K is summed, so one wgmma as wide as the tile accumulates in place, and the next K
// block's wgmmas queue behind the last one's. INT8 sums are exact. FP8 sums keep the tensor cores' own precision,
// about 14 bits.
#pragma once
#include "common/pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/prefill_tile.cuh"

struct UnscaledMainloop {
  Shared& shared;
  const int warp, first_peer;
  PipelineState<STAGES> pipe;

  // Starts the next K block's wgmmas, and returns its stage. Were ADDS not a constant, ptxas would keep the last tile's
  // sums alive through its epilogue, and spill.
  template <bool ADDS>
  INLINE int start(Sum<CODE> (&sums)[VALUES]) {
    const int stage = pipe.stage;
    const u32 tokens = describe_tile(shared.tokens[stage] + warp / 4 * 64 * BLOCK_K);
    const u32 weights = describe_tile(shared.weights[stage]);
    shared.stages[stage].full.wait(pipe.phase);
    fence_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += 32) wgmma(sums, tokens + k / 16, weights + k / 16, ADDS || k);
    wgmma_commit();
    pipe.advance();
    return stage;
  }

  // Gives the sums times their tokens' scales. The weight rows' scales are the epilogue's factors.
  INLINE void multiply(float (&totals)[TOTALS], const Problem& problem, const Tile& tile, int k_blocks) {
    float token_scales[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int token = min(tile.first_token + 16 * warp + 8 * h + lane_index() / 4, problem.tokens.rows - 1);
      token_scales[h] = problem.token_scales[token * problem.token_scale_row_stride];
    }
    // Reading one factor of every 32 bytes now leaves them all in L1 for the epilogue.
    const float factor =
        *tile.weight_scales_at(problem, 0, weight_row<BLOCK_N>(problem, tile, 8 * lane_index() % BLOCK_N));

    Sum<CODE> sums[VALUES];
    int previous = start<false>(sums);
#pragma unroll 1
    while (--k_blocks > 0) {
      const int stage = start<true>(sums);
      wgmma_wait<1>();
      free_stage(shared.stages[previous], first_peer, Reads{0});
      previous = stage;
    }
    Reads reads;
    reads.add(factor);  // which keeps its load
    wgmma_wait<0>();
    fence_registers(sums);
    free_stage(shared.stages[previous], first_peer, reads);
#pragma unroll
    for (int i = 0; i < VALUES; ++i) totals[i] = float(sums[i]) * token_scales[i / 2 % 2];
  }
};
