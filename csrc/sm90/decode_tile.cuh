// The sizes of the decode kernel's tile, and its shared memory.
#pragma once
#include "common/split_k.cuh"
#include "moe/top_k.cuh"
#include "sm90/norm.cuh"
#include "sm90/weights.cuh"

constexpr int BLOCK_N = 64 * WGMMAS;
constexpr int PARTS = BLOCK_M / 8;            // a token warp handles one part of eight tokens at a time
constexpr int VALUES = WGMMAS * BLOCK_M / 2;  // the sums that one consumer thread holds
constexpr int THREADS = 32 * (5 + TOKEN_WARPS);
constexpr int WEIGHT_SCALES = BLOCK_N / PACKED_ROWS;

using Scheduler = Conditional<
    SCHEDULE == DENSE, GridScheduler<BLOCK_M, BLOCK_N, SPLITS, false>,
    Conditional<SCHEDULE == SORTED, PersistentScheduler<GroupedTiles<BLOCK_M, BLOCK_N>>,
                Conditional<SCHEDULE == SLOTS, SlotScheduler<BLOCK_N, SPLITS>, SlotSumScheduler<BLOCK_N, SPLITS>>>>;
constexpr int K_SPLITS = Scheduler::K_SPLITS;
constexpr bool PASSES_ROUTING_ON = GROUPED && SCHEDULE != SLOT_SUM;  // which is the last of its chain
static_assert(SCHEDULE != SORTED || SPLITS == 1);
static_assert(!HALVES || (WGMMAS == 2 && !GROUPED));

INLINE int first_k_block(const Scheduler& scheduler) { return K_SPLITS > 1 ? scheduler.split : 0; }

struct Arguments {
  TensorMap tail;
  Problem problem;
};

struct alignas(16) Stage {
  float token_scales[(1 + NORMS) * BLOCK_M];  // if NORMS, the tokens' sums of squares follow
  float weight_scales[WEIGHT_SCALES];
  Barrier full, empty;
};

static_assert(!NORMS || (BLOCK_M == 8 && !GROUPED));

// If NORMS, a token warp has registers for only four tokens, so more take a pair of warps for each stage.
INLINE bool norms_in_pairs(const Problem& problem) { return problem.tokens.rows > TOKENS_PER_WARP; }

using SplitK = SplitKReduction<SPLITS, 4, VALUES + 4 * NORMS>;
constexpr int STAGES =
    (SHARED_BYTES - sizeof(SplitK) - 16 - CHOOSES * sizeof(TopK)) / ((BLOCK_N + BLOCK_M) * BLOCK_K + sizeof(Stage));

struct Shared {
  u8 weights[STAGES][BLOCK_N * BLOCK_K];
  u8 tokens[STAGES][BLOCK_M * BLOCK_K];
  Stage stages[STAGES];
  SplitK split_k;
  Conditional<CHOOSES, TopK, none> top_k;
};
static_assert(STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES);

// The weight row, within the tile, of a consumer thread's sums in half `h` of one wgmma's result.
INLINE int row_of(int warp, int wgmma_index, int h) { return wgmma_index * 64 + warp * 16 + h * 8 + lane_index() / 4; }
