// Blackwell's GEMM on tcgen05, for tokens that arrive as codes. It is persistent and warp-specialised.
//
//                   COLUMNS of tensor memory
//                     +--------+--------+        The lanes are 128 tokens and the columns are weight rows. With few
//       32 of its     | warp 0 | warp 4 |        tokens the two are SWAPPED, since columns come in steps of 16. The
//       128 lanes     +--------+--------+        SPLITS blocks of a cluster may share a tile by split-K. Narrow tiles
//                     :  four times this tall    may have only four epilogue warps.
//
// The tensor cores sum into a ring of BUFFERS accumulators. With FP32 scales for each K block, a buffer takes one K
// block, and is promoted into registers while the next one fills. With MX the tensor cores apply the scales, and with
// PER_TOKEN the epilogue does. A buffer then takes all of K, and the main loop has no scaling inside.
//
//   epilogue warps   each thread holds one lane's FP32 totals for a strip of columns, and stores them
//   code warp        one thread loads the codes by TMA
//   scale warp       all lanes copy scales, word by word and in any layout
//   MMA warp         owns the tensor memory, and issues the MMAs
//
// full[stage]      completes on the bytes of the codes, and on each lane of the scale warp once its scales have landed
// empty[stage]     on the MMAs that read it and, with promotion, on every epilogue warp
// summed[buffer]   on the MMAs that wrote it
// drained[buffer]  on every epilogue warp
//
// Macros
//   types     those of common/epilogue.cuh
//   operands  MX: both operands' scales are E8M0. PER_TOKEN: a token has one scale. SHARING_ROWS: the weight rows whose
//             scales are known to be equal, a power of two; or 0 if a row has only its factor
//   config    BLOCK_M, BLOCK_N, SWAPPED, SPLITS, BLOCKS_PER_SM, SHARED_BYTES
//   gate      those of common/activation.cuh, if the weights' first half is a gate and its second the up projection;
//             QUANTIZES, to store the result as the next GEMM's input, in the scheme of this one's
//   experts   SCHEDULE, which is SORTED for a grouped GEMM
#include "sm100/epilogue.cuh"

INLINE void consume(const Arguments& arguments, Shared& shared, const Scheduler& scheduler, int warp,
                    u32 tensor_memory) {
  const Strip strip(warp);
  Accumulators accumulators{shared, strip, tensor_memory + tensor_place(warp % 4 * 32, strip.first_column)};
  Epilogue epilogue{arguments, shared, warp, strip};
  scheduler.for_each_tile([&](int index) {
    epilogue.prepare(scheduler.tile(index));
    float totals[STRIP] = {};
    accumulators.sum(totals, own_k_blocks(arguments.problem, scheduler));
    if (!shared.epilogue.split_k.add(totals, warp, scheduler.split, 0, 1)) return;
    epilogue.store(scheduler.tile(index + hidden_zero()), totals);  // found again: the loop has no registers to spare
  });
  epilogue.wait_for_stores<0>();
}

// A barrier for the warps that use tensor memory: the MMA warp and the epilogue warps.
INLINE void sync_tensor_warps() {
  __syncwarp();
  tensor_fence_before_barrier();
  sync_threads_at(TENSOR_BARRIER, 32 * (WARPS + 1));
  tensor_fence_after_barrier();
}

// An allocation blocks until columns are free. So a block holds none while it waits for the previous kernel, and lets
// the next kernel start only once it has its own.
INLINE u32 share_tensor_memory(Shared& shared, int warp) {
  if (warp == MMA_WARP) allocate_tensor_memory(shared.tensor_memory, OWN_COLUMNS);
  sync_tensor_warps();
  if constexpr (BLOCKS_PER_SM > 1) release_next_kernel();  // its blocks can start beside these, and prefetch
  return warp_uniform(shared.tensor_memory);
}

extern "C" __global__ __launch_bounds__(32 * (MMA_WARP + 1),
                                        BLOCKS_PER_SM) void sm100_gemm(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem& problem = arguments.problem;
  const int warp = warp_index(), lane = lane_index();

  if (warp == CODE_WARP) {
    if (lane < STAGES) shared.full[lane].init(1 + 32 * HAS_SCALES), shared.empty[lane].init(1 + WARPS * PROMOTES);
    if (lane < BUFFERS) shared.summed[lane].init(1), shared.drained[lane].init(WARPS);
    if (lane == 0) shared.epilogue.split_k.init(), prefetch_tensor_map(arguments.tokens);
    fence_barrier_init();
  } else if (!GROUPED && warp == SCALE_WARP) {
    prefetch_weights(problem, Scheduler(problem));
  }
  __syncthreads();
  if constexpr (SPLITS > 1) cluster_arrive(), cluster_wait();
  wait_for_previous_kernel();
  if (GROUPED && is_first_block()) pass_on_to_next_kernel();

  const Scheduler scheduler(problem);
  if (warp == CODE_WARP) {
    if (elect_one()) load_codes(arguments, shared, scheduler);
  } else if (warp == SCALE_WARP) {
    if constexpr (HAS_SCALES) load_scales(problem, shared, scheduler);
  } else {
    const u32 tensor_memory = share_tensor_memory(shared, warp);
    if (warp == MMA_WARP) {
      issue_mmas(problem, shared, scheduler, tensor_memory);
      release_next_kernel();
    } else {
      consume(arguments, shared, scheduler, warp, tensor_memory);
    }
    sync_tensor_warps();
    if (warp == MMA_WARP) free_tensor_memory(tensor_memory, OWN_COLUMNS);
  }
}
