// The shape of the tcgen05 kernel's tile, its warps and its shared memory. sm100/gemm.cu draws them.
#pragma once
#include "common/epilogue.cuh"
#include "common/pipeline.cuh"
#include "common/split_k.cuh"
#include "moe/schedulers.cuh"
#include "ptx/tma.cuh"
#include "sm100/descriptors.cuh"

// One operand's rows are the lanes of tensor memory, and the other's are its columns.
constexpr int COLUMNS = SWAPPED ? BLOCK_M : BLOCK_N;
static_assert((SWAPPED ? BLOCK_N : BLOCK_M) == TENSOR_LANES && COLUMNS <= 256);

constexpr int WARPS = COLUMNS >= 64 && COLUMNS % 32 == 0 ? 8 : 4;
constexpr int CODE_WARP = WARPS, SCALE_WARP = WARPS + 1, MMA_WARP = WARPS + 2;
constexpr int STRIP = COLUMNS / (WARPS / 4);  // the columns of one thread
static_assert(STRIP % 16 == 0);

// The names of barriers. Each quarter of the lanes has one, for its two epilogue warps.
constexpr int TENSOR_BARRIER = 1, FIRST_QUARTER_BARRIER = 2;

// With a gate, a tile's weights are a slab of gate rows and the same slab of up rows, and a thread has a piece of each.
constexpr int SLABS = GATED ? 2 : 1, SLAB = BLOCK_N / SLABS, PIECE = STRIP / SLABS;
static_assert(!GATED || (!SWAPPED && SLAB == BLOCK_K && SPLITS == 1 && OUT_VECTOR == 8));
static_assert(ACTIVATES == GATED && (GATED || !QUANTIZES));

constexpr bool INTEGERS = same<INPUT, s8>;
constexpr bool PROMOTES = !MX && !PER_TOKEN;  // each K block's sums leave tensor memory to be scaled
constexpr bool HAS_SCALES = MX || PROMOTES;   // in the stages
static_assert(!PER_TOKEN || SHARING_ROWS == 0);

// The weight rows that one scale in a stage serves. Pieces start at multiples of their width.
constexpr int SCALE_RUN = gcd(SWAPPED ? BLOCK_N : PIECE, SHARING_ROWS);
constexpr int WEIGHT_SCALES = SHARING_ROWS ? BLOCK_N / SCALE_RUN : 0;

// Exponents are copied to tensor memory 128 rows at a time.
constexpr int words_for(int scales) { return MX ? 128 * ceil_div(scales, 128) : HAS_SCALES && scales ? scales : 4; }
constexpr int TOKEN_WORDS = words_for(BLOCK_M), WEIGHT_WORDS = words_for(WEIGHT_SCALES);

struct alignas(MX ? 128 : 16) Scales {
  u32 tokens[TOKEN_WORDS], weights[WEIGHT_WORDS];
};

// Whether results leave through shared memory and TMA, as boxes of 32 tokens by BOX_BYTES.
constexpr bool STAGED = !SWAPPED && sizeof(OUTPUT) == 2 && OUT_VECTOR == 8;
constexpr int BOX_BYTES = BLOCK_N % 64 ? 32 : 64;

struct Arguments {
  TensorMap tokens;  // in boxes of up to BLOCK_M rows
  TensorMap tail;    // of the weights, in boxes of SLAB rows
  TensorMap out;     // if STAGED
  Problem problem;
};

// What the epilogue needs for each of a warp's columns. If SWAPPED, these factors are the tokens' scales.
constexpr bool COLUMN_FACTORS = SWAPPED ? PER_TOKEN : FACTORS, COLUMN_BIASES = !SWAPPED && HAS_BIAS;
struct alignas(16) ColumnTable {
  float factors[COLUMN_FACTORS ? STRIP : 4], biases[COLUMN_BIASES ? STRIP : 4];
};

struct EpilogueMemory {
  ColumnTable tables[WARPS];
  float maxima[QUANTIZES ? 32 * WARPS : 4];
  SplitKReduction<SPLITS, WARPS, STRIP> split_k;
};

// Stages come first. If there is room left, a warp fills a second box while TMA reads its first.
constexpr int ROOM = SHARED_BYTES - sizeof(EpilogueMemory) - 512, BOX_SIZE = STAGED ? 32 * BOX_BYTES : 16;
constexpr int STAGE_BYTES = (BLOCK_M + BLOCK_N) * BLOCK_K + sizeof(Scales);
constexpr int STAGES = min_of(8, (ROOM - WARPS * BOX_SIZE) / STAGE_BYTES);
constexpr int BOXES = min_of(2, (ROOM - STAGES * STAGE_BYTES) / (WARPS * BOX_SIZE));

// Each stage's exponents have columns of their own, since a copy need not wait for the MMAs before it.
constexpr int EXPONENT_COLUMNS = MX ? (TOKEN_WORDS + WEIGHT_WORDS) / 32 : 0;
constexpr int BUFFERS =
    min_of(PROMOTES ? 4 : 2, (TENSOR_COLUMNS / BLOCKS_PER_SM - STAGES * EXPONENT_COLUMNS) / COLUMNS);

constexpr int power_of_two_from(int least) { return least <= 32 ? 32 : 2 * power_of_two_from(ceil_div(least, 2)); }
constexpr int OWN_COLUMNS = power_of_two_from(BUFFERS * COLUMNS + STAGES * EXPONENT_COLUMNS);

struct Shared {
  u8 tokens[STAGES][BLOCK_M * BLOCK_K];
  u8 weights[STAGES][BLOCK_N * BLOCK_K];
  u8 boxes[WARPS][BOXES][BOX_SIZE];
  EpilogueMemory epilogue;
  Scales scales[STAGES];
  Barrier full[STAGES], empty[STAGES], summed[BUFFERS], drained[BUFFERS];
  u32 tensor_memory;
};
static_assert(STAGES >= 3 && BUFFERS >= (PROMOTES ? 2 : 1) && sizeof(Shared) <= SHARED_BYTES);

// Blocks that waited for each other's tensor memory could deadlock two clusters. Shared memory keeps them apart.
constexpr int SM_SHARED_BYTES = 228 * 1024;
static_assert(BLOCKS_PER_SM <= 2 && SHARED_BYTES > (BLOCKS_PER_SM == 2 ? 1 : 2) * SM_SHARED_BYTES / 3);

using Tiles = Conditional<GROUPED, GroupedTiles<BLOCK_M, BLOCK_N>, DenseTiles<BLOCK_M, BLOCK_N>>;
using Scheduler = PersistentScheduler<Tiles, 1, SPLITS>;

// At least one: the host never splits K more ways than it has K blocks.
INLINE int own_k_blocks(const Problem& problem, const Scheduler& scheduler) {
  return u32(problem.k_blocks - scheduler.split + SPLITS - 1) / SPLITS;
}

// The row of the weights that is a tile's row `i`.
INLINE int weight_row(const Problem& problem, const Tile& tile, int i) {
  return GATED ? u32(tile.first_row) / 2 + i / SLAB * (u32(problem.n) / 2) + i % SLAB : tile.first_row + i;
}
