// The prefill kernel's second producer, for a grouped GEMM whose input has a row for each token.
//
// TMA cannot gather rows, and sorted copies of the tokens would be top-k times as large and fall out of L2. So the
// producer warpgroup's spare warps copy each tile's tokens and their scales with cp.async, eight lanes to a row.
#pragma once
#include "common/pipeline.cuh"
#include "ptx/cp_async.cuh"
#include "sm90/prefill_tile.cuh"

INLINE void gather(const Problem& problem, Shared& shared, const Scheduler& scheduler, int thread) {
  constexpr int THREADS = GATHERS ? GATHER_THREADS : 32, ROW_STEP = THREADS / 8;
  constexpr int ROWS = ceil_div(BLOCK_M, ROW_STEP), SCALES = ceil_div(BLOCK_M, THREADS);
  const int own_row = thread / 8, own_byte = thread % 8 * 16;
  PipelineState<STAGES> pipe;
  scheduler.for_each_tile([&](int index) {
    const Tile tile = scheduler.tile(index);
    const int count = min(BLOCK_M, tile.end_token - tile.first_token);
    const int* token_of = problem.experts.sorting.token_of + tile.first_token;
    u32 rows[ROWS], scaled[SCALES];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) rows[i] = own_row < count - i * ROW_STEP ? token_of[own_row + i * ROW_STEP] : 0;
#pragma unroll
    for (int i = 0; i < SCALES; ++i) scaled[i] = thread < count - i * THREADS ? token_of[thread + i * THREADS] : 0;
    const u8* codes = reinterpret_cast<const u8*>(problem.tokens.values) + own_byte;
    const float* scales = problem.token_scales;
    wait_for_previous_kernel();

#pragma unroll 1
    for (int k_block = 0; k_block < problem.k_blocks; ++k_block, pipe.advance()) {
      Stage& stage = shared.stages[pipe.stage];
      const u32 first = shared_address(shared.tokens[pipe.stage]) + swizzle(own_row * BLOCK_K + own_byte);
      stage.empty.wait(pipe.phase ^ 1);
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        static_assert(ROW_STEP % 4 == 0, "a step of four rows flips one bit of the swizzle");
        const u32 to = (first ^ i * ROW_STEP % 8 * 16) + i * ROW_STEP * BLOCK_K;
        cp_async_16(own_row < count - i * ROW_STEP, to, codes + u64(rows[i]) * u32(problem.tokens.stride));
      }
#pragma unroll
      for (int i = 0; i < SCALES; ++i) {
        cp_async_4(thread < count - i * THREADS, shared_address(stage.token_scales + thread + i * THREADS),
                   scales + scaled[i]);
      }
      cp_async_arrive(stage.full);
      codes += BLOCK_K, scales += problem.token_scale_k_stride;
    }
  });
  cp_async_commit();
  cp_async_wait<0>();
}
