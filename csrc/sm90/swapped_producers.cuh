// The swapped kernel's producers: one thread loads the codes by TMA, and three warps prepare the scales.
#pragma once
#include "common/pipeline.cuh"
#include "ptx/widen.cuh"
#include "sm90/swapped_tile.cuh"

// Tokens and weight rows past the end keep whatever shared memory held. They reach only results that are never stored.
INLINE void produce_codes(const Arguments& arguments, Shared& shared) {
  const Problem& problem = arguments.problem;
  PipelineState<STAGES> pipe;
  for_each_share(arguments, [&](const Share& share) {
    const Tile tile = Tiles(problem)[share.index];
    const Tile other = Tiles(problem)[share.index ^ 1];
    const bool multicast = MULTICAST > 1 && !share.is_split() && other.first_row == tile.first_row;
    const u64 policy = cache_policy(tile.token_tiles <= (multicast ? 2 : 1));
    const int tokens = max(0, min(BLOCK_M, tile.end_token - tile.first_token));
    const TensorMap& token_map = tokens < BLOCK_M ? arguments.last_tokens : arguments.tokens;
    const int slice = multicast ? blockIdx.x % 2 * (BLOCK_N / 2) : 0;
    const u32 token_bytes = tokens * PANELS * BLOCK_K;
    const u32 weight_bytes = problem.rows_within(tile.first_row, BLOCK_N) * BLOCK_K;
    const u32 own_bytes = problem.rows_within(tile.first_row + slice, multicast ? BLOCK_N / 2 : BLOCK_N) * BLOCK_K;
#pragma unroll 1
    for (int k_block = share.first_k_block; k_block < problem.k_blocks; k_block += share.step, pipe.advance()) {
      Stage& stage = shared.stages[pipe.stage];
      Codes& to = shared.codes[pipe.stage];
      stage.empty.wait(pipe.phase ^ 1);
      wait_for_previous_kernel();  // outside the loop, ptxas would move it ahead of all the above
      if (k_block < problem.whole_k_blocks) {
        stage.full.arrive_expecting(weight_bytes + token_bytes);
        const u8* weights = tile.weights_at(problem, k_block, tile.first_row + slice);
        if (!multicast) {
          bulk_load<false>(to.weights, weights, own_bytes, stage.full, policy, 0);
        } else if (own_bytes) {
          bulk_load<true>(to.weights + slice * BLOCK_K, weights, own_bytes, stage.full, policy, 0b11);
        }
      } else {
        stage.full.arrive_expecting(sizeof(to.weights) + token_bytes);
        load_tail<false>(to.weights, arguments.tail, problem, tile, k_block, tile.first_row, stage.full, 0);
      }
#pragma unroll
      for (int panel = 0; tokens && panel < PANELS; ++panel) {
        const int column = k_block * BLOCK_K + panel * (BLOCK_K / PANELS) - problem.tokens.offset;
        tma_load_2d<false>(to.tokens[panel], token_map, column, tile.first_token, stage.full, 0);
      }
    }
  });
  release_next_kernel();
  if constexpr (MULTICAST > 1) {  // the peer still arrives at these barriers, so this block must outlive that
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i, pipe.advance()) shared.stages[pipe.stage].empty.wait(pipe.phase ^ 1);
  }
}

constexpr int SCALE_WARPS = 3;
static_assert(SCALE_WARPS <= STAGES, "or a warp could mistake an earlier phase of a barrier for its own");

// One K block's scales, on their way from global to shared memory. A lane holds every 32nd.
struct StageScales {
  static constexpr int OF_WEIGHTS = SCALE_ROWS ? BLOCK_N / SCALE_RUN : 0, TOKEN_TURNS = ceil_div(BLOCK_M, 32);
  float tokens[TOKEN_TURNS], weights[OF_WEIGHTS / 32 + 1];

  INLINE void load(const Problem& problem, const Tile& tile, int k_block, bool has_tokens) {
#pragma unroll
    for (int i = 0; i < OF_WEIGHTS; i += 32) {
      const int row = tile.first_row + min(i + lane_index(), OF_WEIGHTS - 1) * SCALE_RUN;
      weights[i / 32] = *tile.weight_scales_at(problem, k_block, scale_place(min(row, problem.n - 1)));
    }
    const int first = tile.first_token + lane_index();
    const float* scales = problem.token_scales + k_block * problem.token_scale_k_stride + first;
#pragma unroll
    for (int turn = 0; has_tokens && turn < TOKEN_TURNS; ++turn) {
      tokens[turn] = first < tile.end_token - 32 * turn ? scales[32 * turn] : 0.0f;
    }
  }

  INLINE void store(Stage& stage, bool has_tokens) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < OF_WEIGHTS; i += 32) {
      const u32 word = __float_as_uint(weights[i / 32]);
      auto widened = [&](int run) { return __float_as_uint(widen_exponent(word, run)); };
#pragma unroll
      for (int pair = 0; pair <= MX && i + lane < OF_WEIGHTS; ++pair) {
        stage.row_scales[i + lane].values[pair] =
            MX ? __byte_perm(widened(2 * pair), widened(2 * pair + 1), 0x7632) : word;
      }
    }
#pragma unroll
    for (int turn = 0; has_tokens && turn < TOKEN_TURNS; ++turn) {
      if (32 * turn + lane < BLOCK_M) stage.token_scales[32 * turn + lane_order(lane)] = tokens[turn];
    }
  }
};

// The scale warps take stages in turn. If tokens have one scale each, only a share's last stage gets those.
INLINE void produce_scales(const Arguments& arguments, Shared& shared, int warp) {
  const Problem& problem = arguments.problem;
  PipelineState<STAGES> pipe{warp};
  int skipped = warp;  // of the next share's K blocks
  wait_for_previous_kernel();
  for_each_share(arguments, [&](const Share& share) {
    const Tile tile = Tiles(problem)[share.index];
    int i = skipped;
#pragma unroll 1
    for (; i < share.k_blocks; i += SCALE_WARPS, pipe.advance(SCALE_WARPS)) {
      const bool has_tokens = TOKEN_SCALES || (UNSCALED && i == share.k_blocks - 1);
      StageScales scales;
      scales.load(problem, tile, share.first_k_block + i * share.step, has_tokens);
      Stage& stage = shared.stages[pipe.stage];
      stage.empty.wait(pipe.phase ^ 1);
      scales.store(stage, has_tokens);
      stage.full.arrive();
    }
    skipped = i - share.k_blocks;
  });
}
