// Hopper's GEMM for tokens that keep their 16 bits, and for numbers of tokens that fill the prefill kernel's tiles
// badly if each weight row has scales of its own. It is persistent and warp-specialised.
//
// The operands are swapped, as in the decode kernel: the weights take wgmma's rows and the tokens its columns. Tiles
// then come in steps of 16 tokens. And only the rows' operand can come from registers, where the weights can be
// widened.
//
//                       BLOCK_M tokens
//                    +--------+--------+        A cluster has SPLITS blocks. They take tiles of their own, and then
//     consumer 0     | pass 0 | pass 1 |  64    split a tile of the last wave along K. With MULTICAST, each block of
//                    +--------+--------+ weight a pair loads half of the weights for both, if their tiles need the
//     consumer 1     | pass 0 | pass 1 |  rows  same.
//                    +--------+--------+  each
//
//   consumer warpgroups   the main loop, the split-K reduction and the epilogue
//   last warpgroup        one thread loads codes, and three warps scales; most of its registers go to the consumers
//
// full[stage] completes on the bytes of the codes, and on the lanes of the warp that wrote the scales.
// empty[stage] completes on every consumer warp, and with MULTICAST on those of both blocks.
//
// Macros: those of common/epilogue.cuh, with a 16-bit OUTPUT whose rows are aligned to 16 bytes; INPUT, which is CODE
// or has 16 bits; UNSCALED, if tokens and weight rows have one scale each; MX, if a row's scale for a K block is four
// E8M0 bytes; PLAIN_SCALES (weights.cuh); BLOCK_M, CONSUMERS, PASSES, SPLITS, MULTICAST, SHARED_BYTES.
#include "sm90/swapped_epilogue.cuh"
#include "sm90/swapped_mainloop.cuh"
#include "sm90/swapped_producers.cuh"

// A block asks for no more registers than it needs, so that the next layer's quantizer can start beside it.
constexpr int WARPGROUPS = CONSUMERS + 1, PRODUCER_REGISTERS = 40;
constexpr int SCALE_REGISTERS = TOKEN_SCALES || (UNSCALED && same<CODE, s8>) ? PASS_TOKENS / 4 : 0;
constexpr int WANTED_REGISTERS = VALUES + PROMOTES * PASS_TOKENS / 2 + SCALE_REGISTERS + (WIDENED ? 96 : 72);
constexpr int MEAN_REGISTERS = ceil_div(CONSUMERS * WANTED_REGISTERS + PRODUCER_REGISTERS, WARPGROUPS);
constexpr int WGMMA_REGISTERS = PASS_TOKENS / 2 + 30;  // ptxas wants these before any are traded
constexpr int BLOCK_REGISTERS =
    8 * min_of(ceil_div(MEAN_REGISTERS > WGMMA_REGISTERS ? MEAN_REGISTERS : WGMMA_REGISTERS, 8), 512 / 8 / WARPGROUPS);
constexpr int CONSUMER_REGISTERS = min_of(256, (WARPGROUPS * BLOCK_REGISTERS - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8);

INLINE void consume(const Arguments& arguments, Shared& shared, int warp) {
  Mainloop mainloop{{shared, warp}};
  Epilogue epilogue{shared, warp};
  for_each_share(arguments, [&](const Share& share) {
    float totals[VALUES] = {};
    mainloop.multiply(totals, share);
    epilogue.store(arguments, share, totals);
  });
}

extern "C" __global__ __maxnreg__(BLOCK_REGISTERS) void sm90_swapped_gemm(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem& problem = arguments.problem;
  const int warp = warp_index();

  if (warp == 0 && elect_one()) {
    init_stages(shared.stages, 1 + 32 * HAS_SCALES, WARPS * MULTICAST);
    for (Barrier& barrier : shared.arrived) barrier.init(1);
    shared.all_idle.init(WARPS * SPLITS);
    fence_barrier_init();
  } else if (warp == 1 && elect_one()) {
    prefetch_tensor_map(arguments.tokens), prefetch_tensor_map(arguments.last_tokens);
    prefetch_tensor_map(arguments.out);
  }
  __syncthreads();
  cluster_arrive(), cluster_wait();

  if (warp < WARPS) {
    grow_registers<CONSUMER_REGISTERS>();
    wait_for_previous_kernel();
    consume(arguments, shared, warp);
  } else {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == WARPS && elect_one()) produce_codes(arguments, shared);
    if (warp == WARPS + SCALE_WARPS && problem.prefetch_k_blocks) {
      bool first = true;
      for_each_share(arguments, [&](const Share& share) {
        const Tile tile = Tiles(problem)[share.index];
        if (first && tile.first_token == 0) prefetch_weights<BLOCK_N>(problem, tile, share.first_k_block, share.step);
        first = false;
      });
    }
    if (warp > WARPS && HAS_SCALES) produce_scales(arguments, shared, warp - WARPS - 1);
  }
}
