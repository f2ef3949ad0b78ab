// The sizes of the mma.sync kernel's tile, and where things lie in shared memory.
#pragma once
#include "mma/split_k.cuh"
#include "moe/schedulers.cuh"

constexpr bool FUSED = !WIDENED && !SCALED_INPUT;
constexpr bool COPIES_TOKEN_SCALES = SCALED_INPUT && !PER_TOKEN;
constexpr bool OWN_TOKEN_SCALES = (FUSED || COPIES_TOKEN_SCALES) && TOKEN_SCALE_ROWS == 1;  // in each K block
constexpr bool MX_TOKENS = MX && !WIDENED;
using Token = Conditional<WIDENED, INPUT, CODE>;  // as shared memory holds it
constexpr int TOKEN_BYTES = BLOCK_K * sizeof(Token);

// A GATED tile has two halves: rows of the gate, and then the same rows of the up projection.
constexpr int HALVES = GATED ? 2 : 1;
constexpr int LANE_ROWS = 2 * MMAS_N, RUN = LANE_ROWS / HALVES;  // a lane's weight rows, and its neighbouring columns
constexpr int WARP_N = 8 * RUN, WARP_M = 8 * MMAS_M;
constexpr int COLUMNS = WARPS_N * WARP_N;  // of the output
constexpr int BLOCK_N = HALVES * COLUMNS, BLOCK_M = WARPS_M * WARP_M;
constexpr int SLICE_WARPS = WARPS_N * WARPS_M, SLICE_THREADS = 32 * SLICE_WARPS, THREADS = SLICES * SLICE_THREADS;
constexpr int SCALE_RUN = min_of(WARP_N, SCALE_ROWS), WEIGHT_SCALES = BLOCK_N / SCALE_RUN;
constexpr int TOKEN_RUN = min_of(WARP_M, TOKEN_SCALE_ROWS), TOKEN_SCALES = BLOCK_M / TOKEN_RUN;
static_assert(TOKEN_SCALE_ROWS % TOKEN_RUN == 0);
static_assert((RUN & (RUN - 1)) == 0 && (SLICE_THREADS & (SLICE_THREADS - 1)) == 0, "places are worked out by XOR");
static_assert(SCALE_ROWS == 1 || !MX);
static_assert(!PER_TOKEN || (FACTORS && SCALED_INPUT && TOKEN_SCALE_ROWS == 1));

constexpr bool CAN_SPLIT = SLICES > 1 && !GROUPED;

struct Arguments {
  Problem problem;
  SplitK split_k;

  INLINE int splits() const { return CAN_SPLIT ? split_k.splits : 1; }
};

// Which of a tile's weight rows is a lane's row i, counted from its first.
constexpr int lane_row(int i) { return i / RUN * COLUMNS + i % RUN; }

// Which row of the matrix is a tile's row, counted from its first. Both functions are sums over the bits of the row.
INLINE int matrix_row(const Problem& problem, u32 row) {
  return GATED ? row % COLUMNS + row / COLUMNS * (problem.n / 2) : row;
}

// The grid of a grouped GEMM has room for as many tiles as any routing can have. A block beyond them gets no tokens.
// Under split-K there is only one band of tiles, and blockIdx.y is the split.
INLINE Tile own_tile(const Problem& problem, int splits) {
  if constexpr (GROUPED) {
    const GroupedTiles<BLOCK_M, BLOCK_N> tiles(problem);
    return blockIdx.x < tiles.count() ? tiles[blockIdx.x] : Tile{};
  } else {
    Tile tile = GridScheduler<BLOCK_M, COLUMNS, 1>{problem}.tile();
    if (splits > 1) {
      tile.token_tiles = 1 << problem.band_bits;
      tile.first_token = blockIdx.x % (1u << problem.band_bits) * BLOCK_M;
    }
    return tile;
  }
}

// Tokens that the kernel quantizes are written just before their use, and need only one stage.
constexpr int TOKEN_STAGES = FUSED ? 1 : STAGES;
static_assert(!FUSED || EAGER, "only the second barrier frees the tokens' one stage");

struct alignas(128) Stages {
  u8 weights[STAGES][BLOCK_N * BLOCK_K];
  u8 tokens[TOKEN_STAGES][BLOCK_M * TOKEN_BYTES];
  float token_scales[TOKEN_STAGES][BLOCK_M];
  u32 weight_scales[STAGES][WEIGHT_SCALES];
};

using Totals = float[2 * MMAS_M][LANE_ROWS];  // a lane's: tokens 8j + 2 (lane % 4) + e at [2j + e]

union Shared {
  Stages slices[SLICES];
  float2 parts[SLICES][SLICES > 1 ? 2 * MMAS_M * MMAS_N : 1][SLICE_THREADS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Where byte `column` of a weight row lies in its stage. The eight rows of one ldmatrix are RUN apart.
constexpr u32 weight_place(u32 row, u32 column) { return row * BLOCK_K + (column ^ row / RUN % 8 * 16); }

// The same for a token. Lanes read four values each, and the tokens that are read together fall in different banks.
constexpr u32 token_place(u32 row, u32 column) { return row * TOKEN_BYTES + (column ^ row * 16 * sizeof(Token) % 128); }

// The value, as if it could have changed since it was last looked at.
INLINE int opaque(int value) {
  asm volatile("mov.b32 %0, %0;" : "+r"(value));
  return value;
}

// A thread's place in its block's tile.
struct Work {
  Tile tile;
  int split, slice;
  int k_step;                // from one of the slice's K blocks to its next
  u32 thread;                // within the slice
  int warp_row, warp_token;  // within the tile

  INLINE explicit Work(const Arguments& arguments) : tile(own_tile(arguments.problem, arguments.splits())) {
    split = arguments.splits() > 1 ? blockIdx.y : 0;
    k_step = arguments.splits() * SLICES;
    slice = SLICES == 1 ? 0 : warp_index() / SLICE_WARPS;
    thread = threadIdx.x % SLICE_THREADS;
    warp_row = thread / 32 % WARPS_N * WARP_N;
    warp_token = thread / 32 / WARPS_N * WARP_M;
  }

  INLINE int first_k_block() const { return split * SLICES + slice; }
};
