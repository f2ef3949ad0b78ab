// Filling the prefill kernel's stages.
#pragma once
#include "sm90/prefill_tile.cuh"

// One thread's loads: those of every PRODUCERS-th stage. Its scalar instructions are slow enough to hold up a narrow
// tile, so what can be is worked out once a tile, and for the first tile before the previous kernel has finished.
INLINE void produce(const Arguments& arguments, Shared& shared, const Scheduler& scheduler, int producer) {
  constexpr int STEP = PRODUCERS * SPLITS;
  const Problem& problem = arguments.problem;
  const u64 weight_policy = cache_policy(scheduler.down <= MULTICAST), keep = cache_policy(false);
  const u16 ranks = ((1 << MULTICAST) - 1) << scheduler.split * MULTICAST;

  PipelineState<STAGES> pipe{producer};
  int k_block = scheduler.split + producer * SPLITS;
  scheduler.for_each_tile([&](int tile_index) {
    const auto [first_token, first_row] = scheduler.corner(tile_index, scheduler.peer);
    const bool together = MULTICAST > 1 && scheduler.corner(tile_index, scheduler.peer ^ 1).y == first_row;
    const int slice = together ? scheduler.peer * WEIGHT_SLICE : 0, first_scale = first_row / PACKED_ROWS & ~3;
    const int tokens = max(0, min(BLOCK_M, problem.tokens.rows - first_token));
    // Not `tokens < BLOCK_M`: ptxas 13.0 folds that test into the clamp above, and the result picks the wrong map.
    const bool last = u32(first_token) / BLOCK_M == u32(problem.tokens.rows) / BLOCK_M;
    const TensorMap& token_map = last ? arguments.last_tokens : arguments.tokens;

    const u32 own_bytes = problem.rows_within(first_row + slice, together ? WEIGHT_SLICE : BLOCK_N) * BLOCK_K;
    const u32 weight_scale_bytes = problem.weight_scale_bytes(first_scale, WEIGHT_SCALES);
    const u32 token_scale_bytes = 16 * ceil_div(tokens, 4);
    const u32 other_bytes = tokens * BLOCK_K + token_scale_bytes + weight_scale_bytes;
    const u32 whole_bytes = problem.rows_within(first_row, BLOCK_N) * BLOCK_K + other_bytes;
    const u8* weights = problem.weights_at(k_block, first_row + slice);
    const float* weight_scales = problem.weight_scales_at(k_block, first_scale);
    const float* token_scales = problem.token_scales + k_block * problem.token_scale_k_stride + first_token;

#pragma unroll 1
    for (; k_block < problem.k_blocks; k_block += STEP, pipe.advance(PRODUCERS)) {
      Stage& stage = shared.stages[pipe.stage];
      u8* to = shared.weights[pipe.stage] + slice * BLOCK_K;
      stage.empty.wait(pipe.phase ^ 1);
      wait_for_previous_kernel();  // outside the loop, ptxas would move it ahead of all the above
      if (k_block < problem.whole_k_blocks) {
        stage.full.arrive_expecting(whole_bytes);
        if (!together) {
          bulk_load<false>(to, weights, own_bytes, stage.full, weight_policy, 0);
        } else if (own_bytes) {
          bulk_load<true>(to, weights, own_bytes, stage.full, weight_policy, ranks);
        }
      } else {
        stage.full.arrive_expecting(BLOCK_N * BLOCK_K + other_bytes);
        if (together) tma_load_2d<true>(to, problem.tail, 0, first_row + slice, stage.full, ranks);
#pragma unroll 1
        for (int row = 0; !together && row < BLOCK_N; row += WEIGHT_SLICE) {
          tma_load_2d<false>(to + row * BLOCK_K, problem.tail, 0, first_row + row, stage.full, 0);
        }
      }
      if (token_scale_bytes) {
        tma_load_2d<false>(shared.tokens[pipe.stage], token_map, k_block * BLOCK_K, first_token, stage.full, 0);
        bulk_load<false>(stage.token_scales, token_scales, token_scale_bytes, stage.full, keep, 0);
      }
      bulk_load<false>(stage.weight_scales, weight_scales, weight_scale_bytes, stage.full, keep, 0);
      weights += i64(problem.n) * (STEP * BLOCK_K);
      weight_scales += STEP * problem.weight_scale_stride, token_scales += STEP * problem.token_scale_k_stride;
    }
    k_block -= scheduler.k_blocks * SPLITS;
  });
  release_next_kernel();
  if constexpr (MULTICAST > 1) {  // other blocks still arrive at these barriers, so this one must outlive that
#pragma unroll 1
    for (int i = k_block / SPLITS; i < STAGES; i += PRODUCERS, pipe.advance(PRODUCERS)) {
      shared.stages[pipe.stage].empty.wait(pipe.phase ^ 1);
    }
  }
}
