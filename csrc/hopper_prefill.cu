// The product for many tokens, which arrive as codes.
//
//                    PASSES x WIDTH weight rows       A cluster is SHARERS tiles, one above the other, by SPLITS
//                    +----------+----------+          shares of K. Its tiles need the same weights, so each block
//     consumer 0     |  pass 0  |  pass 1  |  64      loads a slice of them for all. Where a pair is the foot of one
//                    +----------+----------+  tokens  column of tiles and the head of the next, each loads its own.
//     consumer 1     |  pass 0  |  pass 1  |  each    Without a split, clusters stay resident and take tiles in
//                    +----------+----------+          turn. With one, a cluster has a single turn.
//
//   consumer warpgroups   a pass is four wgmmas over one group of K into scratch registers; then one FMA a value adds
//                         them, scaled, to FP32 totals, while the tensor cores serve the other warpgroup
//   last warpgroup        a thread in each of COPIERS warps starts copies; it gives its registers to the consumers
//
// full[stage] completes on the bytes of the codes and their scales.
// empty[stage] completes on every consumer warp of the blocks that share weights, since a load overwrites them all.
//
// Macros: those of problem.cuh; CONSUMERS, PASSES, WIDTH, SHARERS, SPLITS, COPIERS, BATCH, SHARED_BYTES;
// BOX_COLUMNS of output that leave in one copy, or 0 to store from registers; PAIRS, if N is even.
#include "hopper/prefill_copy.cuh"
#include "hopper/prefill_multiply.cuh"

// A block asks for no more registers than it needs, so that the next layer's quantizer can start beside it.
constexpr int WANTED_REGISTERS = least(240, VALUES + least(BATCH, 2) * WIDTH / 2 + (SCALE_ROWS == 1 ? 64 : 48));
constexpr int COPIER_REGISTERS = SCALE_ROWS == 1 && TILE_N == 256 ? 24 : 40, WARPGROUPS = CONSUMERS + 1;
constexpr int BLOCK_REGISTERS =
    8 * least(ceil_div(CONSUMERS * WANTED_REGISTERS + COPIER_REGISTERS, 8 * WARPGROUPS), 512 / 8 / WARPGROUPS);
constexpr int CONSUMER_REGISTERS = (WARPGROUPS * BLOCK_REGISTERS - COPIER_REGISTERS) / CONSUMERS / 8 * 8;

INLINE void consume(const Arguments& arguments, Shared& shared, const Schedule& schedule, int warp) {
  const Problem& problem = arguments.problem;
  Multiplier multiplier{shared, warp, schedule.split * SHARERS};
  const Out out{shared_address(shared.outboxes) + warp * Out::BYTES};
  schedule.for_each_turn([&](int turn) {
    const auto [first_token, first_row] = schedule.corner(turn, schedule.sharer);
    float totals[VALUES] = {};
    multiplier.multiply(totals, first_row, schedule.groups);
    if (!shared.splits.add(totals, warp, schedule.split, schedule.sharer, SHARERS)) return;
    // Only this warp reads its rows of tokens, and after the last tile nothing fills them again.
    const u32 own_tokens = shared_address(shared.tokens) + warp * Loan::PIECE;
    const Loan loan{schedule.is_last(turn) ? own_tokens : 0, sizeof(shared.tokens[0])};
    out.store<TILE_N>(problem, arguments.out, totals, first_token + 16 * warp, first_row, loan);
  });
  out.drain();
}

extern "C" __global__ __maxnreg__(BLOCK_REGISTERS) void hopper_prefill(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem& problem = arguments.problem;
  const Schedule schedule(problem);
  const int warp = warp_index();

  if (warp == 0) {
    for (int i = lane_index(); i < STAGES; i += 32) {
      shared.stages[i].full.init(1);
      shared.stages[i].empty.init(WARPS * SHARERS);
    }
    if (lane_index() == 0) shared.splits.init();
    publish_barriers();
  } else if (warp == 1 && elect_one()) {
    prefetch_map(arguments.tokens);
    prefetch_map(arguments.last_tokens);
    if constexpr (BOX_COLUMNS > 0) prefetch_map(arguments.out);
  }
  __syncthreads();
  if constexpr (CLUSTER > 1) {
    cluster_arrive();
    cluster_wait();
  }

  if (warp < WARPS) {
    grow_registers<CONSUMER_REGISTERS>();
    wait_for_previous_kernel();
    consume(arguments, shared, schedule, warp);
  } else {
    shrink_registers<COPIER_REGISTERS>();
    if (warp == WARPS + 3) {
      const int2 first = schedule.corner(blockIdx.x / CLUSTER, schedule.sharer);
      if (first.x == 0) problem.prefetch_weights(schedule.split, SPLITS, first.y, TILE_N);
    }
    if (warp < WARPS + COPIERS && elect_one()) copy_tiles(arguments, shared, schedule, COPIERS > 1 ? warp - WARPS : 0);
  }
}
