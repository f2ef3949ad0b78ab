// Filling the prefill kernel's stages.
#pragma once
#include "hopper/prefill_tile.cuh"

// One thread's loads: those of every COPIERS-th stage. Its scalar instructions are slow enough to hold up a narrow
// tile, so what can be is worked out once a tile, and for the first tile before the previous kernel has finished.
INLINE void copy_tiles(const Arguments& arguments, Shared& shared, const Schedule& schedule, int copier) {
  constexpr int STEP = COPIERS * SPLITS;
  const Problem& problem = arguments.problem;
  const u64 weight_policy = cache_policy(schedule.down <= SHARERS), keep = cache_policy(false);
  const u16 ranks = ((1 << SHARERS) - 1) << schedule.split * SHARERS;

  Cursor<STAGES> at{copier};
  int group = schedule.split + copier * SPLITS;
  schedule.for_each_turn([&](int turn) {
    const auto [first_token, first_row] = schedule.corner(turn, schedule.sharer);
    const bool together = SHARERS > 1 && schedule.corner(turn, schedule.sharer ^ 1).y == first_row;
    const int slice = together ? schedule.sharer * WEIGHT_SLICE : 0, first_scale = first_row / PACKED_ROWS & ~3;
    const int tokens = max(0, min(TILE_M, problem.tokens.rows - first_token));
    // Not `tokens < TILE_M`: ptxas 13.0 folds that test into the clamp above, and the result picks the wrong map.
    const bool last = u32(first_token) / TILE_M == u32(problem.tokens.rows) / TILE_M;
    const TensorMap& token_map = last ? arguments.last_tokens : arguments.tokens;

    const u32 own_bytes = problem.rows_within(first_row + slice, together ? WEIGHT_SLICE : TILE_N) * GROUP;
    const u32 weight_scale_bytes = problem.weight_scale_bytes(first_scale, WEIGHT_SCALES);
    const u32 token_scale_bytes = 16 * ceil_div(tokens, 4);
    const u32 other_bytes = tokens * GROUP + token_scale_bytes + weight_scale_bytes;
    const u32 whole_bytes = problem.rows_within(first_row, TILE_N) * GROUP + other_bytes;
    const u8* weights = problem.weights_at(group, first_row + slice);
    const float* weight_scales = problem.weight_scales_at(group, first_scale);
    const float* token_scales = problem.token_scales + group * problem.token_scale_group_stride + first_token;

#pragma unroll 1
    for (; group < problem.groups; group += STEP, at.advance(COPIERS)) {
      Stage& stage = shared.stages[at.stage];
      u8* to = shared.weights[at.stage] + slice * GROUP;
      stage.empty.wait(at.lap ^ 1);
      wait_for_previous_kernel();  // outside the loop, ptxas would move it ahead of all the above
      if (group < problem.whole_groups) {
        stage.full.arrive_expecting(whole_bytes);
        if (!together) {
          load_bytes<false>(to, weights, own_bytes, stage.full, weight_policy, 0);
        } else if (own_bytes) {
          load_bytes<true>(to, weights, own_bytes, stage.full, weight_policy, ranks);
        }
      } else {
        stage.full.arrive_expecting(TILE_N * GROUP + other_bytes);
        if (together) load_box<true>(to, problem.tail, 0, first_row + slice, stage.full, ranks);
#pragma unroll 1
        for (int row = 0; !together && row < TILE_N; row += WEIGHT_SLICE) {
          load_box<false>(to + row * GROUP, problem.tail, 0, first_row + row, stage.full, 0);
        }
      }
      if (token_scale_bytes) {
        load_box<false>(shared.tokens[at.stage], token_map, group * GROUP, first_token, stage.full, 0);
        load_bytes<false>(stage.token_scales, token_scales, token_scale_bytes, stage.full, keep, 0);
      }
      load_bytes<false>(stage.weight_scales, weight_scales, weight_scale_bytes, stage.full, keep, 0);
      weights += i64(problem.n) * (STEP * GROUP);
      weight_scales += STEP * problem.weight_scale_stride, token_scales += STEP * problem.token_scale_group_stride;
    }
    group -= schedule.groups * SPLITS;
  });
  release_next_kernel();
  if constexpr (SHARERS > 1) {  // other blocks still arrive at these barriers, so this one must outlive that
#pragma unroll 1
    for (int i = group / SPLITS; i < STAGES; i += COPIERS, at.advance(COPIERS)) {
      shared.stages[at.stage].empty.wait(at.lap ^ 1);
    }
  }
}
