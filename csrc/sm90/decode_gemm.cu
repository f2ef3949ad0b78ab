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
// full[stage] completes on the bytes of the weights and their scales, and on each thread that wrote tokens.
// empty[stage] completes on the consumer's threads. One lane could arrive for its warp, but that is no faster, and
// compute-sanitizer's racecheck does not follow it.
//
// A block takes at most half an SM, so the next layer's blocks start beside it and keep DRAM busy across the boundary.
//
// Macros: those of common/epilogue.cuh and quantize/token_fragment.cuh; CODE; ALIGNED, if tokens can be read in
// vectors; BLOCK_M, WGMMAS, SPLITS, TOKEN_WARPS, BLOCKS_PER_SM, SHARED_BYTES; NORMS (norm.cuh). For a grouped
// GEMM also SCHEDULE (moe/schedulers.cuh), INTERLEAVED (weights.cuh) and those of moe/top_k.cuh. For the first GEMM of
// an MLP, those of common/activation.cuh, and HALVES (weights.cuh) if it is dense.
#include "sm90/decode_epilogue.cuh"
#include "sm90/decode_mainloop.cuh"
#include "sm90/decode_producers.cuh"

// The scheduler is a template parameter so that each branch is compiled only for the schedulers that it suits.
template <class AnyScheduler>
INLINE void consume(const Problem& problem, Shared& shared, const AnyScheduler& scheduler, int warp) {
  Mainloop mainloop{shared, warp};
  auto reduce = [&](float (&values)[VALUES]) {
    if constexpr (SPLITS > 1) cluster_wait();  // every block has started, and its inbox is ready
    float all[VALUES + 4 * NORMS] = {};        // the sums of squares are split like the totals
#pragma unroll
    for (int v = 0; v < VALUES; ++v) all[v] = values[v];
    if constexpr (NORMS) all[VALUES * NORMS] = mainloop.squares.x, all[VALUES * NORMS + 1] = mainloop.squares.y;
    if (!shared.split_k.add(all, warp, scheduler.split, 0, 1)) return false;
#pragma unroll
    for (int v = 0; v < VALUES; ++v) {
      values[v] = all[v];
      if (NORMS) values[v] *= inverse_rms(all[VALUES * NORMS + v % 2], problem.tokens.columns, problem.norm.epsilon);
    }
    return true;
  };
  float sums[VALUES] = {};
  scheduler.for_each_tile([&](int index) {
    const Tile tile = scheduler.tile(index);
    const Epilogue epilogue(problem, tile, warp);
    float weight;
    if constexpr (SCHEDULE == SLOT_SUM) weight = scheduler.routing.weights[index];
    float totals[VALUES] = {};
    for (int k_block = first_k_block(scheduler); k_block < problem.k_blocks; k_block += K_SPLITS) {
      mainloop.add_k_block(totals);
    }
    if constexpr (SCHEDULE == SLOT_SUM) {
      epilogue.add_weighted(sums, totals, weight);
    } else if (reduce(totals)) {
      // Four splits leave no registers to hold factors and biases, or the output's addresses, through the reduction.
      if constexpr (SPLITS > 2 && (ACCUMULATE || (FACTORS && HAS_BIAS))) {
        Epilogue(problem, tile, warp).store(problem, tile, totals);
      } else {
        epilogue.store(problem, tile, totals);
      }
    }
  });
  if constexpr (GROUPED) wait_for_previous_kernel();  // even a block without tiles must not finish before that kernel
  if constexpr (SCHEDULE == SLOT_SUM) {
    if (reduce(sums)) Epilogue::store_sums(problem, blockIdx.y, scheduler.first_row(), warp, sums);
  }
}

// With the router's logits, one warp first chooses the experts of this block's token.
template <class AnyScheduler>
INLINE AnyScheduler scheduler_for(const Problem& problem, auto& top_k, int warp) {
  AnyScheduler scheduler{problem};
  if constexpr (CHOOSES) {
    if (warp == 0)
      top_k.template choose<LOGITS_PER_LANE>(scheduler.routing, scheduler.token(), scheduler.choices_needed());
    __syncthreads();
    scheduler.routing = top_k.of_token(scheduler.routing, scheduler.token());
  }
  return scheduler;
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        BLOCKS_PER_SM) void sm90_decode_gemm(const
                                                                             __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem& problem = arguments.problem;
  const int warp = warp_index();

  if (!GROUPED && warp == 4 && blockIdx.y == 0) {
    const Scheduler scheduler{problem};
    prefetch_weights<BLOCK_N>(problem, scheduler.tile(0), scheduler.split, SPLITS);
  }
  if (NORMS && warp == 5 && blockIdx.x == 0) {
    for (int i = 64 * lane_index(); i < problem.tokens.columns; i += 64 * 32) prefetch_line(problem.norm.gains + i);
  }
  if (warp == 0 && elect_one()) {
    init_stages(shared.stages, 1 + 32 * (NORMS && norms_in_pairs(problem) ? 2 : PARTS), 128);
    shared.split_k.init();
    fence_barrier_init();
  }
  __syncthreads();
  if constexpr (SPLITS > 1) cluster_arrive();

  // The second GEMM of a layer of experts follows the first, which writes nothing but its tokens. So only the token
  // producers wait, and the weights start to load at once. Under SORTED the first fills every SM, and lets the second
  // take each place as soon as it is free.
  if (!GROUPED || ACTIVATES) wait_for_previous_kernel();
  const Scheduler scheduler = scheduler_for<Scheduler>(problem, shared.top_k, warp);

  if (warp < 4) {  // the consumers idle until the first loads land, so a fence costs them nothing
    if (PASSES_ROUTING_ON && (is_first_block() || (SCHEDULE == SORTED && ACTIVATES))) pass_on_to_next_kernel();
    consume(problem, shared, scheduler, warp);
  } else if (warp == 4) {
    if (elect_one()) produce_weights(arguments, shared, scheduler);
  } else if constexpr (NORMS) {
    produce_normed_tokens<INPUT>(problem, shared, scheduler, warp - 5);
  } else {
    produce_tokens(problem, shared, scheduler, warp - 5);
  }
}
