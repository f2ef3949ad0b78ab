// Hopper's GEMM for few tokens, which takes as long as reading the weights once.
//
// wgmma's rows come in 64s and its columns in 8s, so the operands are swapped: the weights take the rows and the tokens
// the columns. One token then costs 8 columns instead of 64 rows.
//
//                     BLOCK_M tokens         A cluster of SPLITS blocks shares one tile by split-K. Block s takes K
//                      +---------+           blocks s, s + SPLITS, and so on, so the whole grid reads the packed weight
//     64 weight rows   | wgmma 0 |           from front to back.
//     64 weight rows   | wgmma 1 |
//                      +---------+
//
//   warps 0-3    the consumer: main loop, split-K reduction and epilogue
//   warp 4       the weight producer: one thread loads codes and scales by TMA
//   the others   the token producers: they load tokens, quantize them unless they are codes already, and write them to
//                the stage. That saves the launch of a quantizer.
//
// full[stage] completes on the bytes of the weights and their scales, and on one arrival for each eight tokens.
// empty[stage] completes on the four consumer warps.
//
// A block takes at most half an SM, so the next layer's blocks start beside it and keep DRAM busy across the boundary.
//
// Macros: those of common/epilogue.cuh and quantize/token_fragment.cuh; CODE; ALIGNED, if tokens can be read in
// vectors; BLOCK_M, WGMMAS, SPLITS, TOKEN_WARPS, BLOCKS_PER_SM, SHARED_BYTES.
#include "sm90/decode_epilogue.cuh"
#include "sm90/decode_mainloop.cuh"
#include "sm90/decode_producers.cuh"

INLINE void consume(const Problem& problem, Shared& shared, const Scheduler& scheduler, int warp) {
  Mainloop mainloop{shared, warp};
  scheduler.for_each_tile([&](int index) {
    const Tile tile = scheduler.tile(index);
    const Epilogue epilogue(problem, tile, warp);
    float totals[VALUES] = {};
    for (int k_block = scheduler.split; k_block < problem.k_blocks; k_block += SPLITS) mainloop.add_k_block(totals);
    if constexpr (SPLITS > 1) cluster_wait();  // every block has started, and its inbox is ready
    if (shared.split_k.add(totals, warp, scheduler.split, 0, 1)) epilogue.store(problem, tile, totals);
  });
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        BLOCKS_PER_SM) void sm90_decode_gemm(const
                                                                             __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem& problem = arguments.problem;
  const Scheduler scheduler{problem};
  const int warp = warp_index();

  if (warp == 4 && blockIdx.y == 0) prefetch_weights(problem, scheduler.tile(0), BLOCK_N, scheduler.split, SPLITS);
  if (warp == 0) {
    for (int i = lane_index(); i < STAGES; i += 32) {
      shared.stages[i].full.init(1 + PARTS);
      shared.stages[i].empty.init(4);
    }
    if (lane_index() == 0) shared.split_k.init();
    fence_barrier_init();
  }
  __syncthreads();
  if constexpr (SPLITS > 1) cluster_arrive();
  wait_for_previous_kernel();

  if (warp < 4) {
    consume(problem, shared, scheduler, warp);
  } else if (warp == 4) {
    if (elect_one()) produce_weights(arguments, shared, scheduler);
  } else {
    produce_tokens(problem, shared, scheduler, warp - 5);
  }
}
