// The product for many tokens, which arrive as codes.
//
//                    PASSES x WGMMA_N weight rows       A cluster is MULTICAST tiles, one above the other, by SPLITS
//                    +----------+----------+          shares of K. Its tiles need the same weights, so each block
//     consumer 0     |  pass 0  |  pass 1  |  64      loads a slice of them for all. Where a pair is the foot of one
//                    +----------+----------+  tokens  column of tiles and the head of the next, each loads its own.
//     consumer 1     |  pass 0  |  pass 1  |  each    Without a split, clusters stay resident and take tiles in
//                    +----------+----------+          turn. With one, a cluster has a single turn.
//
//   consumer warpgroups   a pass is four wgmmas over one group of K into scratch registers; then one FMA a value adds
//                         them, scaled, to FP32 totals, while the tensor cores serve the other warpgroup
//   last warpgroup        a thread in each of PRODUCERS warps starts copies; it gives its registers to the consumers
//
// full[stage] completes on the bytes of the codes and their scales.
// empty[stage] completes on every consumer warp of the blocks that share weights, since a load overwrites them all.
//
// Macros: those of problem.cuh; CONSUMERS, PASSES, WGMMA_N, MULTICAST, SPLITS, PRODUCERS, BATCH, SHARED_BYTES;
// BOX_COLUMNS of output that leave in one copy, or 0 to store from registers; PAIRS, if N is even.
#include "sm90/prefill_producer.cuh"
#include "sm90/prefill_mainloop.cuh"

// A block asks for no more registers than it needs, so that the next layer's quantizer can start beside it.
constexpr int WANTED_REGISTERS = min_of(240, VALUES + min_of(BATCH, 2) * WGMMA_N / 2 + (SCALE_ROWS == 1 ? 64 : 48));
constexpr int PRODUCER_REGISTERS = SCALE_ROWS == 1 && BLOCK_N == 256 ? 24 : 40, WARPGROUPS = CONSUMERS + 1;
constexpr int BLOCK_REGISTERS =
    8 * min_of(ceil_div(CONSUMERS * WANTED_REGISTERS + PRODUCER_REGISTERS, 8 * WARPGROUPS), 512 / 8 / WARPGROUPS);
constexpr int CONSUMER_REGISTERS = (WARPGROUPS * BLOCK_REGISTERS - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;

INLINE void consume(const Arguments& arguments, Shared& shared, const Scheduler& scheduler, int warp) {
  const Problem& problem = arguments.problem;
  Mainloop mainloop{shared, warp, scheduler.split * MULTICAST};
  const Out out{shared_address(shared.staging) + warp * Out::BYTES};
  scheduler.for_each_tile([&](int tile_index) {
    const auto [first_token, first_row] = scheduler.corner(tile_index, scheduler.peer);
    float totals[VALUES] = {};
    mainloop.multiply(totals, first_row, scheduler.k_blocks);
    if (!shared.splits.add(totals, warp, scheduler.split, scheduler.peer, MULTICAST)) return;
    // Only this warp reads its rows of tokens, and after the last tile nothing fills them again.
    const u32 own_tokens = shared_address(shared.tokens) + warp * BorrowedStages::PIECE;
    const BorrowedStages borrowed{scheduler.is_last(tile_index) ? own_tokens : 0, sizeof(shared.tokens[0])};
    out.store<BLOCK_N>(problem, arguments.out, totals, first_token + 16 * warp, first_row, borrowed);
  });
  out.drain();
}

extern "C" __global__ __maxnreg__(BLOCK_REGISTERS) void sm90_prefill_gemm(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem& problem = arguments.problem;
  const Scheduler scheduler(problem);
  const int warp = warp_index();

  if (warp == 0) {
    for (int i = lane_index(); i < STAGES; i += 32) {
      shared.stages[i].full.init(1);
      shared.stages[i].empty.init(WARPS * MULTICAST);
    }
    if (lane_index() == 0) shared.splits.init();
    fence_barrier_init();
  } else if (warp == 1 && elect_one()) {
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
    consume(arguments, shared, scheduler, warp);
  } else {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == WARPS + 3) {
      const int2 first = scheduler.corner(blockIdx.x / CLUSTER, scheduler.peer);
      if (first.x == 0) problem.prefetch_weights(scheduler.split, SPLITS, first.y, BLOCK_N);
    }
    if (warp < WARPS + PRODUCERS && elect_one()) produce(arguments, shared, scheduler, PRODUCERS > 1 ? warp - WARPS : 0);
  }
}
