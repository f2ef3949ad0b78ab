// The prefill kernel's producer, which fills the pipeline stages by TMA.
#pragma once
#include "common/pipeline.cuh"
#include "sm90/prefill_tile.cuh"

// One thread's loads: those of every PRODUCERS-th stage. Its scalar instructions are slow enough to hold up a narrow
// tile, so addresses are worked out once for each tile, and for the first tile before the previous kernel has finished.
//
// Rows past the end of the weights keep whatever shared memory held. They reach only results that are never stored.
INLINE void produce(const Arguments& arguments, Shared& shared, const Scheduler& scheduler, int producer) {
  constexpr int STEP = PRODUCERS * SPLITS;
  constexpr bool COPIES_SCALES = !UNSCALED && !QUANTIZES;  // the tokens'
  const Problem& problem = arguments.problem;
  const u64 keep = cache_policy(false);
  const u16 ranks = ((1 << MULTICAST) - 1) << scheduler.split * MULTICAST;

  PipelineState<STAGES> pipe{producer};
  PipelineState<POSTS> post;
  int k_block = scheduler.split + producer * SPLITS;
  scheduler.for_each_tile([&](int index) {
    const Tile tile = scheduler.tile(index);
    const int first_token = tile.first_token, first_row = tile.first_row;
    if (k_block == scheduler.split) shared.posted[post.stage] = {first_token, tile.end_token, first_row, tile.expert};
    post.advance();
    const u64 weight_policy = cache_policy(tile.token_tiles <= MULTICAST);
    const Tile other = scheduler.peer_tile(index);
    const bool multicast = MULTICAST > 1 && other.first_row == first_row && other.expert == tile.expert;
    const int slice = multicast ? scheduler.peer * WEIGHT_SLICE : 0, first_scale = first_row / SLABS / PACKED_ROWS & ~3;
    const int tokens = GATHERS ? 0 : max(0, min(BLOCK_M, tile.end_token - first_token));
    // Not `tokens < BLOCK_M`: ptxas 13.0 folds that test into the clamp above, and the result picks the wrong map.
    const bool last = GROUPED ? u32(tile.end_token - first_token) <= BLOCK_M - SHORT_BOX
                              : u32(first_token) / BLOCK_M == u32(tile.end_token) / BLOCK_M;
    const int boxes = GROUPED && last ? ceil_div(tokens, SHORT_BOX) : 1;
    const int token_rows = !GROUPED || GATHERS ? tokens : last ? boxes * SHORT_BOX : BLOCK_M;
    const TensorMap& token_map = last ? arguments.last_tokens : arguments.tokens;

    const u32 own_bytes = problem.rows_within(first_row + slice, multicast ? WEIGHT_SLICE : BLOCK_N) * BLOCK_K;
    const u32 scale_bytes = SCALE_ROWS ? weight_scale_bytes(problem, first_scale, WEIGHT_SCALES) : 0;
    const u32 token_scale_bytes = !COPIES_SCALES ? 0 : 16 * SCALE_FLOATS * ceil_div(tokens, 4);
    const u32 other_bytes = token_rows * PANELS * BLOCK_K + token_scale_bytes + scale_bytes;
    const u32 whole_bytes = problem.rows_within(first_row, BLOCK_N) * BLOCK_K + other_bytes;
    const u8* weights = tile.weights_at(problem, k_block, weight_row<BLOCK_N>(problem, tile, slice));
    const float* weight_scales = tile.weight_scales_at(problem, k_block, first_scale);
    const float* token_scales =
        problem.token_scales + k_block * problem.token_scale_k_stride + SCALE_FLOATS * first_token;

#pragma unroll 1
    for (; k_block < problem.k_blocks; k_block += STEP, pipe.advance(PRODUCERS)) {
      Stage& stage = shared.stages[pipe.stage];
      u8* to = shared.weights[pipe.stage] + slice * BLOCK_K;
      stage.empty.wait(pipe.phase ^ 1);
      wait_for_previous_kernel();  // outside the loop, ptxas would move it ahead of all the above
      if (k_block < problem.whole_k_blocks) {
        stage.full.arrive_expecting(whole_bytes);
        if (!multicast) {
          load_slabs(to, weights, own_bytes, i64(problem.n) * BLOCK_K, stage.full, weight_policy);
        } else if (own_bytes) {
          bulk_load<true>(to, weights, own_bytes, stage.full, weight_policy, ranks);
        }
      } else {
        stage.full.arrive_expecting(BLOCK_N * BLOCK_K + other_bytes);
        if (multicast)
          load_tail<true>(to, arguments.tail, problem, tile, k_block, first_row + slice, stage.full, ranks);
#pragma unroll 1
        for (int row = 0; !multicast && row < BLOCK_N; row += WEIGHT_SLICE) {
          load_tail<false>(to + row * BLOCK_K, arguments.tail, problem, tile, k_block, first_row + row, stage.full, 0);
        }
      }
      if (COPIES_SCALES ? token_scale_bytes : tokens) {
#pragma unroll 1
        for (int row = 0; row < boxes * SHORT_BOX; row += SHORT_BOX) {
#pragma unroll
          for (int panel = 0; panel < PANELS; ++panel) {
            u8* box = shared.tokens[pipe.stage * PANELS + panel] + row * BLOCK_K;
            const int column = k_block * BLOCK_K + panel * (BLOCK_K / PANELS);
            tma_load_2d<false>(box, token_map, column, first_token + row, stage.full, 0);
          }
        }
        if (COPIES_SCALES) bulk_load<false>(stage.token_scales, token_scales, token_scale_bytes, stage.full, keep, 0);
      }
      if (SCALE_ROWS)
        load_slabs(stage.weight_scales, weight_scales, scale_bytes, 4 * problem.weight_scale_stride, stage.full, keep);
      weights += i64(problem.n) * (STEP * BLOCK_K);
      weight_scales += STEP * problem.weight_scale_stride, token_scales += STEP * problem.token_scale_k_stride;
    }
    k_block -= own_k_blocks(problem, scheduler) * SPLITS;  // the producers keep their turns from one tile to the next
  });
  if constexpr (!GROUPED) release_next_kernel();
  if constexpr (MULTICAST > 1) {  // the peer still arrives at these barriers, so this block must outlive that
#pragma unroll 1
    for (int i = k_block / SPLITS; i < STAGES; i += PRODUCERS, pipe.advance(PRODUCERS)) {
      shared.stages[pipe.stage].empty.wait(pipe.phase ^ 1);
    }
  }
}
