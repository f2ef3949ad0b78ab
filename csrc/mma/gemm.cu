// The product on mma.sync, for any number of tokens and every GPU from sm_80.
//
// The instruction's rows come in 16s and its columns in 8s, so the weights take the rows and the tokens the columns:
//
//                         WARPS_M x MMAS_M x 8 tokens
//                         +--------+--------+                    A block has one tile, and SPLITS crews of warps laid
//     WARPS_N x         | warp 0 | warp 2 |                    out like this. Crew s takes groups s, s + SPLITS, ...
//     MMAS_N x 16      +--------+--------+                    of K. Many tokens get one large crew. Few get many
//     weight rows         | warp 1 | warp 3 |                    crews, as small as a warp, on a tile so narrow that
//                         +--------+--------+                    every SM has weights to stream.
//
// Every warp copies and multiplies. Each crew has its own ring of STAGES. One turn is:
//
//   1. if the tokens come unquantized, quantize this group's and start loading the next one's into registers
//   2. wait for this thread's copies of the group, then at the barrier for the rest of the crew's
//   3. multiply, and refill the stage of the turn before, which the barrier has shown to be free
//
// An EAGER crew instead meets again after multiplying and refills this turn's stage, so its whole ring is in flight.
// Crews of one warp run freely. Larger ones share the block's barrier, and so all take the same number of turns.
// At the end the crews add their totals in a fixed order.
//
// Macros
//   types     INPUT, CODE, OUTPUT, BIAS; ACCUMULATE
//   operands  WIDENED: the codes become 16-bit values in registers and the tokens are used as they come
//             SCALED_INPUT: the tokens come with scales, each for TOKEN_SCALE_ROWS of them
//             ROTATED, ALIGNED: see quantize/token_fragment.cuh; ALIGNED_OUT: see problem.cuh
//             SCALE_ROWS: the weight rows that share a scale; MX: the scales are E8M0, one for each 32 columns,
//             and so are the tokens' unless WIDENED
//             BLOCK_SCALED: the chip has the FP8 instruction that applies such scales
//   form      those above; BLOCKS_PER_SM; SHARED_BYTES
#include "mma/loads.cuh"
#include "mma/epilogue.cuh"
#include "mma/mainloop.cuh"

constexpr int LEAD = EAGER ? STAGES : STAGES - 1;  // turns from the start of a copy to its use
// After a product the warps are out of step and their copies do not queue, but two stages cannot wait that long.
constexpr bool REFILL_FIRST = !EAGER && STAGES == 2;
constexpr bool IN_STEP = SLICE_WARPS > 1 && SPLITS > 1;
static_assert(LEAD >= 1);

INLINE void sync_slice() {
  if constexpr (SLICE_WARPS == 1) {
    __syncwarp();
  } else {
    __syncthreads();
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void mma_gemm(
    const __grid_constant__ Problem problem) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Work work(problem);
  if (work.first_token >= problem.tokens.rows) return;  // the last band may overhang
  Stages& stages = shared.slices[work.split];

  RawTokens raw;
  if constexpr (FUSED) raw.load(problem, work, work.split);
  Loader loader(problem, work, stages);
#pragma unroll 1
  for (int stage = 0; stage < LEAD; ++stage) loader.start(stage), loader.commit();

  Mainloop mainloop(problem, work);
  int stage = 0;
#pragma unroll 1
  while (loader.k_block - (IN_STEP ? work.split : 0) < problem.k_blocks + LEAD * SPLITS) {
    if constexpr (FUSED) {
      raw.quantize_into(problem, work, stages);
      raw.load(problem, work, loader.k_block - (LEAD - 1) * SPLITS);
    }
    cp_async_wait<LEAD - 1>();
    sync_slice();

    const int free_stage = EAGER ? stage : (stage ? stage : STAGES) - 1;
    if constexpr (REFILL_FIRST) loader.start(free_stage);
    if (!IN_STEP || loader.k_block < problem.k_blocks + LEAD * SPLITS) mainloop.add_k_block(stages, stage, FUSED ? 0 : stage);
    if constexpr (EAGER) sync_slice();
    if constexpr (!REFILL_FIRST) loader.start(free_stage);
    loader.commit();
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
  epilogue(problem, work, shared, mainloop.totals);
}
