// The sizes of the swapped kernel's tile, its scheduler and its shared memory.
#pragma once
#include "ptx/grid.cuh"
#include "sm90/weights.cuh"

constexpr int BLOCK_N = 64 * CONSUMERS, WARPS = 4 * CONSUMERS, VALUES = BLOCK_M / 2;
constexpr int PASS_TOKENS = BLOCK_M / PASSES;
static_assert(BLOCK_M % (16 * PASSES) == 0 && BLOCK_M <= 256 && !GROUPED && sizeof(OUTPUT) == 2);
static_assert(SPLITS > 1);
static_assert(MULTICAST == 1 || (MULTICAST == 2 && SPLITS == 2));

constexpr bool WIDENED = sizeof(INPUT) == 2;
constexpr int PANELS = sizeof(INPUT);  // of 128 bytes a token, in a K block
constexpr bool TOKEN_SCALES = !WIDENED && !UNSCALED;
constexpr bool PROMOTES = SCALE_ROWS && !MX;
static_assert(!TOKEN_SCALES || SCALE_ROWS == 1);
static_assert(PROMOTES || PASSES == 1);
static_assert(!MX || (same<INPUT, bf16> && SCALE_ROWS == 1));

// The epilogue and the split-K reduction take this many tokens at a time.
constexpr int ROUND = 32, ROUNDS = ceil_div(BLOCK_M, ROUND);

struct Arguments {
  TensorMap tail;
  TensorMap tokens;
  TensorMap last_tokens;  // with a shorter box, because TMA is slow to fill an overhang with zeros
  TensorMap out;
  Problem problem;
  int tiles, whole_tiles;
};

// A tile, and the K blocks of it that fall to this block: so many, from the first and `step` apart.
struct Share {
  int index, first_k_block, step, k_blocks;
  bool is_last;

  INLINE bool is_split() const { return step > 1; }
};

using Tiles = DenseTiles<BLOCK_M, BLOCK_N>;

// Blocks take whole tiles in turn. The last wave's tiles, if they are no more than the clusters, are split along K
// within each cluster. The blocks of a cluster always run together, so none waits for a block that has not started.
template <class Visit>
INLINE void for_each_share(const Arguments& arguments, Visit visit) {
  const int k_blocks = arguments.problem.k_blocks, split_index = arguments.whole_tiles + blockIdx.x / SPLITS;
  const bool has_split = split_index < arguments.tiles;
#pragma unroll 1
  for (int index = blockIdx.x;; index += gridDim.x) {
    const bool splits = index >= arguments.whole_tiles;
    if (splits && !has_split) return;
    const int first = splits ? blockIdx.x % SPLITS : 0;
    const bool is_last = splits || (index + gridDim.x >= arguments.whole_tiles && !has_split);
    visit(Share{splits ? split_index : index, first, splits ? SPLITS : 1,
                splits ? ceil_div(k_blocks - first, SPLITS) : k_blocks, is_last});
    if (is_last) return;
  }
}

constexpr int SCALE_RUN = SCALE_ROWS == 1 ? 1 : 16;  // a stage holds one scale for so many weight rows
constexpr bool HAS_SCALES = !WIDENED || SCALE_ROWS;

struct alignas(16) Stage {
  float token_scales[WIDENED ? 4 : BLOCK_M];                             // in the order of `lane_order`
  Vector<u32, 1 + MX> row_scales[SCALE_ROWS ? BLOCK_N / SCALE_RUN : 4];  // FP32, or with MX four of BF16
  Barrier full, empty;
};

struct Codes {
  u8 tokens[PANELS][BLOCK_M * BLOCK_K];
  u8 weights[BLOCK_N * BLOCK_K];
};

using Box = u8[ROUND * BLOCK_K];  // of results: a round's tokens, by a warpgroup's 64 weight rows
constexpr int STAGES =
    (SHARED_BYTES - 2 * CONSUMERS * sizeof(Box) - (WARPS + 1) * sizeof(Barrier)) / (sizeof(Codes) + sizeof(Stage));

// What the stages hold after a block's last main loop.
struct Idle {
  Box boxes[CONSUMERS][ROUNDS];
  float4 inbox[ceil_div(ROUNDS, SPLITS)][SPLITS - 1][ROUND / 8][32 * WARPS];
};

struct Shared {
  union {
    Codes codes[STAGES];
    Idle idle;
  };
  Box staging[CONSUMERS][2];
  Stage stages[STAGES];
  Barrier all_idle, arrived[WARPS];
};
static_assert(STAGES >= 3 && sizeof(Idle) <= STAGES * sizeof(Codes) && sizeof(Shared) <= SHARED_BYTES);
