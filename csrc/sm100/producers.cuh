// The tcgen05 kernel's producers. A narrow tile's K block takes the tensor cores only 128 clocks, and a lone warp
// needs several for each instruction. So codes and scales have a warp each, and their loops only advance addresses.
// tests/kernels/test_sm100_build.py counts their clocks.
#pragma once
#include "ptx/cp_async.cuh"
#include "sm100/tile.cuh"

// One warp pulls the first of the block's weights into L2, while the previous kernel finishes.
INLINE void prefetch_weights(const Problem& problem, const Scheduler& scheduler) {
  const Tile tile = scheduler.tile(scheduler.first());
  const int k_block = scheduler.split + lane_index() * SPLITS;
  if (tile.first_token > 0 || lane_index() >= problem.prefetch_k_blocks || k_block >= problem.whole_k_blocks) return;
#pragma unroll
  for (int i = 0; i < BLOCK_N; i += SLAB) {
    const int row = weight_row(problem, tile, i);
    bulk_prefetch(tile.weights_at(problem, k_block, row), min(SLAB, problem.n - row) * BLOCK_K);
  }
}

// One thread's work. Rows past the end keep whatever shared memory held, and reach only results that are never stored.
INLINE void load_codes(const Arguments& arguments, Shared& shared, const Scheduler& scheduler) {
  const Problem& problem = arguments.problem;
  const u32 token_bytes = min(BLOCK_M, problem.tokens.rows) * BLOCK_K;
  const i64 step = i64(problem.n) * (SPLITS * BLOCK_K), up = i64(problem.n) * (BLOCK_K / 2);
  PipelineState<STAGES> pipe;
  scheduler.for_each_tile([&](int index) {
    const Tile tile = scheduler.tile(index);
    const int first_row = weight_row(problem, tile, 0);
    const u32 slab_bytes = min(SLAB, problem.n - first_row) * BLOCK_K;
    const u64 policy = cache_policy(tile.token_tiles == 1);
    const u8* weights = tile.weights_at(problem, scheduler.split, first_row);
    const int offset = problem.tokens.offset;
    int column = scheduler.split * BLOCK_K - offset;  // of the tokens

    auto load_until = [&](int k_blocks, u32 weight_bytes, auto load_slab) {
#pragma unroll 1
      for (; column < k_blocks * BLOCK_K - offset; column += SPLITS * BLOCK_K, weights += step, pipe.advance()) {
        Barrier& full = shared.full[pipe.stage];
        shared.empty[pipe.stage].wait(pipe.phase ^ 1);
        full.arrive_expecting(token_bytes + weight_bytes);
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
          load_slab(slab, shared.weights[pipe.stage] + slab * SLAB * BLOCK_K, full);
        }
        tma_load_2d<false>(shared.tokens[pipe.stage], arguments.tokens, column, tile.first_token, full, 0);
      }
    };
    load_until(problem.whole_k_blocks, SLABS * slab_bytes, [&](int slab, u8* to, Barrier& full) {
      bulk_load<false>(to, weights + slab * up, slab_bytes, full, policy, 0);
    });
    load_until(problem.k_blocks, BLOCK_N * BLOCK_K, [&](int slab, u8* to, Barrier& full) {
      const int row = weight_row(problem, tile, slab * SLAB);
      if constexpr (GROUPED) {
        tma_load_3d<false>(to, arguments.tail, problem.tail_column(u32(column + offset) / BLOCK_K), row, tile.expert,
                           full, 0);
      } else {
        tma_load_2d<false>(to, arguments.tail, 0, row, full, 0);
      }
    });
  });
}

// A lane's share of COUNT scales of each K block. Word by word, they may have any strides, and exponents land swizzled.
template <int COUNT>
struct ScaleCopies {
  static constexpr int OWN = ceil_div(COUNT, 32);
  const float* from[OWN ? OWN : 1];

  template <class Find>
  INLINE explicit ScaleCopies(Find find) {
#pragma unroll
    for (int i = 0; i < OWN; ++i) from[i] = find(min(32 * i + lane_index(), COUNT - 1));
  }

  INLINE void start(u32* to, i64 step) {
    const u32 first = shared_address(to + (MX ? exponent_place(lane_index()) : lane_index()));
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const bool exists = 32 * i + 32 <= COUNT || lane_index() < COUNT % 32;
      cp_async_4(exists, first + sizeof(u32) * (MX ? exponent_place(32 * i) : 32 * i), from[i]);
      from[i] += step;
    }
  }
};

INLINE const float* token_scale(const Problem& problem, const Tile& tile, int i) {
  const int token = min(tile.first_token + i, tile.end_token - 1);
  return problem.token_scales + (token >> problem.token_scale_bits) * problem.token_scale_row_stride;
}

// A whole warp's work. Tokens and rows past the end get the last one's scale.
INLINE void load_scales(const Problem& problem, Shared& shared, const Scheduler& scheduler) {
  const i64 token_step = SPLITS * problem.token_scale_k_stride, weight_step = SPLITS * problem.weight_scale_stride;
  PipelineState<STAGES> pipe;
  scheduler.for_each_tile([&](int index) {
    const Tile tile = scheduler.tile(index);
    ScaleCopies<BLOCK_M> tokens(
        [&](int i) { return token_scale(problem, tile, i) + scheduler.split * problem.token_scale_k_stride; });
    ScaleCopies<WEIGHT_SCALES> weights([&](int i) {
      const u32 row = min(weight_row(problem, tile, i * SCALE_RUN), problem.n - 1);
      return tile.weight_scales_at(problem, scheduler.split, row / SCALE_ROWS);
    });
#pragma unroll 1
    for (int left = own_k_blocks(problem, scheduler); left > 0; --left, pipe.advance()) {
      shared.empty[pipe.stage].wait(pipe.phase ^ 1);
      tokens.start(shared.scales[pipe.stage].tokens, token_step);
      weights.start(shared.scales[pipe.stage].weights, weight_step);
      cp_async_arrive(shared.full[pipe.stage]);
    }
  });
  cp_async_commit();
  cp_async_wait<0>();
}
