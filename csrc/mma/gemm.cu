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
// A layer with too few tiles for the SMs also has several blocks on each tile (split-K, see mma/split_k.cuh). Their
// slices then share out the K blocks as if they belonged to one block.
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
//   operands  WIDENED: the codes become 16-bit values in registers; the tokens are used as they come, or if they are
//             INT8 codes are widened too
//             SCALED_INPUT: the tokens come with scales, each for TOKEN_SCALE_ROWS of them
//             FACTORS: the weights have a scale a row, and no other; PER_TOKEN: the tokens likewise
//             INTEGER_LOOP: both, in INT8; see mma/integer_loop.cuh
//             ROTATED, ALIGNED: see quantize/token_fragment.cuh
//             MX: the scales are E8M0, one for each 32 columns, and so are the tokens' unless WIDENED
//             BLOCK_SCALED: the chip has the FP8 instruction that applies such scales
//   config    those in the picture; STAGES, EAGER, BLOCKS_PER_SM, SHARED_BYTES
//   SwiGLU    those of common/activation.cuh. The first N / 2 rows are the gate's, and a multiple of 128.
//   experts   SCHEDULE, which is SORTED for a grouped GEMM
#include "mma/epilogue.cuh"
#include "mma/integer_loop.cuh"
#include "mma/loads.cuh"
#include "mma/mainloop.cuh"

constexpr int LEAD = EAGER ? STAGES : STAGES - 1;  // iterations from the start of a copy to its use
// After multiplying, the warps are out of step and their copies do not queue, but two stages cannot wait that long.
constexpr bool REFILL_FIRST = !EAGER && STAGES == 2;
constexpr int REFILL_PARTS = STAGES == 2 ? 1 : 4;  // the integer loop's copies go between its first so many steps
constexpr bool IN_STEP = SLICE_WARPS > 1 && SLICES > 1;
// With registers to spare, the epilogue's loads start before the main loop. Rotating in 128 of them leaves room for
// six.
constexpr int SPARE_REGISTERS = ROTATED && THREADS * BLOCKS_PER_SM > 256 ? 6 : 16;
constexpr bool EARLY_EPILOGUE = MMAS_N * MMAS_M <= 4 && LANE_ROWS * (FACTORS + HAS_BIAS) <= SPARE_REGISTERS;
static_assert(LEAD >= 1);

INLINE void sync_slice() {
  if constexpr (SLICE_WARPS == 1) {
    __syncwarp();
  } else {
    __syncthreads();
  }
}

// The loop is a template parameter so that each branch is compiled only for the loop that it suits.
template <class Loop>
INLINE void run(const Arguments& arguments, const Work& work, Shared& shared) {
  const Problem& problem = arguments.problem;
  Stages& stages = shared.slices[work.slice];
  RawTokens raw;
  Loader loader(problem, work, stages);
  if constexpr (!GROUPED) wait_for_previous_kernel();

  // A wait for unquantized tokens is one for the roll's answer too, so that must not queue behind the weights.
  Roll<MESSAGES> roll{problem.workspace, arguments.split_k, work.split, arguments.splits() > 1 && threadIdx.x == 0};
  if constexpr (FUSED) roll.sign(), raw.load(problem, work, work.first_k_block());
#pragma unroll 1
  for (int stage = 0; stage < LEAD; ++stage) loader.start(stage), loader.commit();
  if constexpr (!FUSED) roll.sign();
  Epilogue epilogue;
  if constexpr (EARLY_EPILOGUE) epilogue.load(problem, work);

  Loop loop(problem, work);
  const int end = problem.k_blocks + LEAD * work.k_step;  // of the loader, which runs ahead
  int stage = 0;
  auto previous = [&] { return (stage ? stage : STAGES) - 1; };
  auto advance = [&] { loader.commit(), stage = stage + 1 == STAGES ? 0 : stage + 1; };
  if constexpr (!same<Loop, Mainloop> && !EAGER) {  // as below, with no branch between the barrier and the MMAs
#pragma unroll 1
    for (; loader.k_block - work.slice + SLICES <= loader.interior_k_blocks; advance()) {
      cp_async_wait<LEAD - 1>();
      sync_slice();
      loop.add_steps(stages, stage, [&](int step) { loader.start_part<REFILL_PARTS>(previous(), step); });
    }
  }
#pragma unroll 1
  for (; loader.k_block - (IN_STEP ? work.slice : 0) < end; advance()) {
    if constexpr (FUSED) {
      raw.quantize_into(problem, work, stages);
      raw.load(problem, work, loader.k_block - (LEAD - 1) * work.k_step);
    }
    cp_async_wait<LEAD - 1>();
    sync_slice();

    if constexpr (REFILL_FIRST) loader.start(previous());
    if (!IN_STEP || loader.k_block < end) loop.add_k_block(stages, stage, FUSED ? 0 : stage);
    if constexpr (EAGER) sync_slice();
    if constexpr (!REFILL_FIRST) loader.start(EAGER ? stage : previous());
  }
  release_next_kernel();
  if constexpr (!EARLY_EPILOGUE) epilogue.load(problem, work);
  epilogue.run(arguments, work, shared, loop.finish(), roll.close_if_last());
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        BLOCKS_PER_SM) void mma_gemm(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) u8 memory[];
  if constexpr (GROUPED) {
    wait_for_previous_kernel();  // an earlier kernel lists the tiles
    if (is_first_block()) pass_on_to_next_kernel();
  }
  const Work work(arguments);
  if (work.tile.first_token >= work.tile.end_token) return;
  if constexpr (!GROUPED && __CUDA_ARCH__ >= 900) prefetch_weights(arguments, work);
  run<Conditional<INTEGER_LOOP, IntegerLoop<>, Mainloop>>(arguments, work, *reinterpret_cast<Shared*>(memory));
}
