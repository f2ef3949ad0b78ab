// Hopper's GEMM for many tokens. It is persistent and warp-specialised.
//
//                   PASSES x WGMMA_N weight rows
//                    +----------+----------+          A cluster is MULTICAST tiles, one above the other, by SPLITS
//     consumer 0     |  pass 0  |  pass 1  |  64      shares of K. Two blocks share a weight tile by TMA multicast,
//                    +----------+----------+  tokens  each loading half of it. If their tiles need different weights,
//     consumer 1     |  pass 0  |  pass 1  |  each    each loads its own.
//                    +----------+----------+
//
//   consumer warpgroups   A pass is four wgmmas over one K block, into scratch registers. One FMA for each value then
//                         adds them, scaled, to FP32 totals, while the tensor cores serve the other warpgroup.
//                         If UNSCALED, there are no passes: the wgmmas accumulate over all of K.
//                         Tokens arrive as codes, or in 16 bits for the consumers to quantize.
//   last warpgroup        One thread in each of PRODUCERS warps issues the loads. This warpgroup gives most of its
//                         registers to the consumers.
//
// full[stage] completes on the bytes of the operands and their scales, and on each thread that gathers.
// empty[stage] completes on every consumer warp of both blocks of a pair, since a multicast overwrites both.
//
// Macros: those of common/epilogue.cuh; CODE; INPUT, which is CODE or has 16 bits; CONSUMERS, PASSES, WGMMA_N,
// MULTICAST, SPLITS, PRODUCERS, BATCH, SHARED_BYTES; BOX_COLUMNS, the output columns in one TMA store, or 0 to store
// from registers; UNSCALED, if tokens and weight rows have one scale each. For a grouped GEMM also SCHEDULE (SORTED),
// INTERLEAVED (weights.cuh) and GATHERS (prefill_gather.cuh). For the first GEMM of an MLP, those of
// common/activation.cuh, and HALVES (weights.cuh) if it is dense. With no BOX_COLUMNS its epilogue then quantizes. On
// either side of a norm, FEEDS or DIVIDES (norm.cuh).
#include "sm90/prefill_gather.cuh"
#include "sm90/prefill_mainloop.cuh"
#include "sm90/prefill_producer.cuh"
#include "sm90/prefill_quantizing_mainloop.cuh"
#include "sm90/prefill_unscaled_mainloop.cuh"

// A block asks for no more registers than it needs, so that the next layer's quantizer can start beside it.
constexpr int SCRATCH_REGISTERS = UNSCALED ? VALUES / 2 : min_of(BATCH, 2) * WGMMA_N / 2;
constexpr bool MANY_SCALES = SCALE_ROWS == 1 || SCALE_ROWS == 16;
constexpr int WANTED_REGISTERS = min_of(240, VALUES + SCRATCH_REGISTERS + (MANY_SCALES ? 64 : 48) + 48 * QUANTIZES);
constexpr int PRODUCER_REGISTERS = SCALE_ROWS == 1 && BLOCK_N == 256 ? 24 : 40, WARPGROUPS = CONSUMERS + 1;
constexpr int MEAN_REGISTERS = ceil_div(CONSUMERS * WANTED_REGISTERS + PRODUCER_REGISTERS, WARPGROUPS);
constexpr int WGMMA_REGISTERS = (UNSCALED ? BLOCK_N : WGMMA_N) / 2 + 26;  // ptxas wants these before any are traded
constexpr int BLOCK_REGISTERS =
    8 * min_of(ceil_div(MEAN_REGISTERS > WGMMA_REGISTERS ? MEAN_REGISTERS : WGMMA_REGISTERS, 8), 512 / 8 / WARPGROUPS);
constexpr int CONSUMER_REGISTERS = min_of(256, (WARPGROUPS * BLOCK_REGISTERS - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8);

using AnyMainloop =
    Conditional<UNSCALED, UnscaledMainloop, Conditional<QUANTIZES, QuantizingMainloop<INPUT>, Mainloop>>;

INLINE void consume(const Arguments& arguments, Shared& shared, const Scheduler& scheduler, int warp) {
  const Problem& problem = arguments.problem;
  AnyMainloop mainloop{shared, warp, scheduler.split * MULTICAST};
  const Epilogue epilogue{shared_address(shared.staging) + warp * Epilogue::BYTES};
  PipelineState<POSTS> post{-1};
  scheduler.for_each_tile([&](int index) {
    post.advance();
    shared.stages[mainloop.pipe.stage].full.wait(mainloop.pipe.phase);
    Tile tile = shared.posted[post.stage].read(problem);
    if (tile.end_token - tile.first_token <= warp / 4 * 64)
      return skip_tile(shared, mainloop.pipe, mainloop.first_peer, own_k_blocks(problem, scheduler));
    if constexpr (FEEDS) FeedingEpilogue::prefetch<BLOCK_N>(problem, tile, tile.first_token + 16 * warp);
    prefetch_columns<BLOCK_N>(problem, tile);
    float totals[TOTALS] = {};
    mainloop.multiply(totals, problem, tile, own_k_blocks(problem, scheduler));
    tile = shared.posted[post.stage].read(problem);  // again, since the main loop has no registers for it
    if (tile.first_token + 16 * warp >= tile.end_token) return;
    if (!shared.split_k.add(totals, warp, scheduler.split, scheduler.peer, MULTICAST)) return;
    if constexpr (DIVIDES) {
      const float own = inverse_rms(totals[VALUES * DIVIDES], problem.tokens.columns, problem.norm.epsilon);
      const float factors[2] = {__shfl_sync(~0u, own, lane_index() / 4), __shfl_sync(~0u, own, lane_index() / 4 + 8)};
#pragma unroll
      for (int i = 0; i < VALUES; ++i) totals[i] *= factors[i / 2 % 2];
    }
    // Only this warp reads its rows of tokens, and after the last tile nothing fills them again.
    const u32 own_tokens = shared_address(shared.tokens) + warp * IdleStages::PIECE;
    const IdleStages idle{scheduler.is_last(index) ? own_tokens : 0, sizeof(shared.tokens[0])};
    epilogue.store<BLOCK_N>(problem, arguments.out, tile, tile.first_token + 16 * warp, totals, idle);
  });
  epilogue.drain();
}

extern "C" __global__ __maxnreg__(BLOCK_REGISTERS) void sm90_prefill_gemm(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem& problem = arguments.problem;
  const int warp = warp_index();

  if (warp == 0 && elect_one()) {
    init_stages(shared.stages, 1 + GATHER_THREADS, WARPS * MULTICAST);
    shared.split_k.init();
    fence_barrier_init();
  } else if (!GATHERS && warp == 1 && elect_one()) {
    prefetch_tensor_map(arguments.tokens);
    prefetch_tensor_map(arguments.last_tokens);
    if constexpr (BOX_COLUMNS > 0) prefetch_tensor_map(arguments.out);
  }
  __syncthreads();
  if constexpr (CLUSTER > 1) {
    cluster_arrive();
    cluster_wait();
  }

  if (warp < WARPS) {
    grow_registers<CONSUMER_REGISTERS>();
    wait_for_previous_kernel();
    if constexpr (GROUPED) pass_on_to_next_kernel();  // whose blocks then take each SM as soon as it is free
    consume(arguments, shared, Scheduler(problem), warp);
  } else {
    shrink_registers<PRODUCER_REGISTERS>();
    // A grouped GEMM follows a kernel that has passed the routing on, so the tiles are known before its own wait.
    const Scheduler scheduler(problem);
    if (warp == WARPS + 3 && scheduler.has(scheduler.first())) {
      const Tile first = scheduler.tile(scheduler.first());
      if (GROUPED || first.first_token == 0) prefetch_weights<BLOCK_N>(problem, first, scheduler.split, SPLITS);
    }
    if (warp < WARPS + PRODUCERS && elect_one())
      produce(arguments, shared, scheduler, PRODUCERS > 1 ? warp - WARPS : 0);
    if (GATHERS && warp >= WARPS + PRODUCERS)
      gather(problem, shared, scheduler, threadIdx.x - 32 * (WARPS + PRODUCERS));
  }
}
