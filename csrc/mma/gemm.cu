// The GEMM on mma.sync, for any number of tokens and every GPU from sm_80.
//
// The instruction's rows come in 16s and its columns in 8s, so the weights take the rows and the tokens the columns:
//
//                  WARPS_M x MMAS_M x 8 tokens
//                      +--------+--------+       A block has one tile, and SLICES sets of warps laid out like this.
//     WARPS_N x        | warp 0 | warp 2 |       Slice s takes K blocks s, s + SLICES, and so on (sliced-K). Many
//     MMAS_N x 16      +--------+--------+       tokens get one large slice. Few tokens get many slices, as small as a
//     weight rows      | warp 1 | warp 3 |       warp, on a tile so narrow that every SM has weights to stream.
//                      +--------+--------+
//
// Every warp both loads and multiplies, and each slice has its own pipeline of STAGES. One iteration does this:
//
//   1. If the tokens come unquantized, quantize this K block's and start loading the next one's into registers.
//   2. Wait for this thread's cp.async copies of the K block, then at the barrier for the rest of the slice's.
//   3. Multiply, and refill the previous iteration's stage, which the barrier has shown to be free.
//
// An EAGER slice instead synchronises again after multiplying and refills this iteration's stage, so that all its
// stages are in flight. Slices of one warp run freely. Larger ones share the block's barrier, and so all take the same
// number of iterations.
//
// Macros
//   types     those of common/epilogue.cuh; CODE
//   operands  WIDENED: the codes become 16-bit values in registers, and the tokens are used as they come
//             SCALED_INPUT: the tokens come with scales, each for TOKEN_SCALE_ROWS of them
//             ROTATED, ALIGNED: see quantize/token_fragment.cuh
//             MX: the scales are E8M0, one for each 32 columns, and so are the tokens' unless WIDENED
//             BLOCK_SCALED: the chip has the FP8 instruction that applies such scales
//   config    those in the picture; STAGES, EAGER, BLOCKS_PER_SM, SHARED_BYTES
//   experts   SCHEDULE, which is SORTED for a grouped GEMM
#include "mma/epilogue.cuh"
#include "mma/loads.cuh"
#include "mma/mainloop.cuh"

constexpr int LEAD = EAGER ? STAGES : STAGES - 1;  // iterations from the start of a copy to its use
// After multiplying, the warps are out of step and their copies do not queue, but two stages cannot wait that long.
constexpr bool REFILL_FIRST = !EAGER && STAGES == 2;
constexpr bool IN_STEP = SLICE_WARPS > 1 && SLICES > 1;
static_assert(LEAD >= 1);

INLINE void sync_slice() {
  if constexpr (SLICE_WARPS == 1) {
    __syncwarp();
  } else {
    __syncthreads();
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void mma_gemm(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Work work(own_tile(problem));
  if (work.tile.first_token >= work.tile.end_token) return;
  Stages& stages = shared.slices[work.slice];

  RawTokens raw;
  if constexpr (FUSED) raw.load(problem, work, work.slice);
  Loader loader(problem, work, stages);
#pragma unroll 1
  for (int stage = 0; stage < LEAD; ++stage) loader.start(stage), loader.commit();

  Mainloop mainloop(problem, work);
  int stage = 0;
#pragma unroll 1
  while (loader.k_block - (IN_STEP ? work.slice : 0) < problem.k_blocks + LEAD * SLICES) {
    if constexpr (FUSED) {
      raw.quantize_into(problem, work, stages);
      raw.load(problem, work, loader.k_block - (LEAD - 1) * SLICES);
    }
    cp_async_wait<LEAD - 1>();
    sync_slice();

    const int free_stage = EAGER ? stage : (stage ? stage : STAGES) - 1;
    if constexpr (REFILL_FIRST) loader.start(free_stage);
    if (!IN_STEP || loader.k_block < problem.k_blocks + LEAD * SLICES)
      mainloop.add_k_block(stages, stage, FUSED ? 0 : stage);
    if constexpr (EAGER) sync_slice();
    if constexpr (!REFILL_FIRST) loader.start(free_stage);
    loader.commit();
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
  epilogue(problem, work, shared, mainloop.totals);
}
