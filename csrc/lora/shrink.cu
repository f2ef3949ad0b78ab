// The first half of an adapter, h = x A'. The parts' matrices A count as one, with all of their rows.
//
// A block takes a tile of tokens, 16 x ROW_TILES of those rows, and one split's share of K. Its warps take turns along
// K, and load straight into the fragments of MMAs, whose columns are the tokens. They add their sums through shared
// memory, and expand.cu adds those of the splits, both in a fixed order.
//
// Macros: those of lora/tile.cuh; ROW_TILES.
#include "lora/tile.cuh"
#include "ptx/grid.cuh"
#include "ptx/mma.cuh"

constexpr int ROWS = 16 * ROW_TILES, TOKEN_TILES = TILE_TOKENS / 8;
constexpr int DEPTH = ROW_TILES == 1 ? 3 : 2;  // the steps along K that a thread has in flight
constexpr int BLOCKS_PER_SM = ROW_TILES < 3 ? 3 : 2;
constexpr int STRIDE = 32 * WARPS;  // the columns of one step of all warps
static_assert(TILE_TOKENS * ROWS % (4 * THREADS) == 0, "each thread stores whole vectors of four sums");

struct Arguments {
  Assignment assignment;
  const INPUT* tokens;               // [m][k]
  const INPUT* weights[MOST_PARTS];  // each [adapter][RANK][k]
  float* shrunk;                     // [split][m][rows]
  int k, rows;
  int splits, share;  // a split takes `share` columns
};

// Where a thread reads. Tokens and rows past the end repeat others, and their results are not stored.
struct Sources {
  const INPUT* tokens[TOKEN_TILES];
  const INPUT* rows[2 * ROW_TILES];
  int token_count, end;
};

// A thread's eight columns of each of its tokens and rows.
struct Step {
  uint4 tokens[TOKEN_TILES], rows[2 * ROW_TILES];

  INLINE void load(const Sources& from, int column) {
    auto at = [&](const INPUT* row) {
      return column < from.end ? *reinterpret_cast<const uint4*>(row + column) : uint4{};
    };
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) rows[i] = at(from.rows[i]);
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) tokens[j] = 8 * j < from.token_count ? at(from.tokens[j]) : uint4{};
  }

  // The order of the columns within an MMA is free, since both operands have the same.
  INLINE void multiply(float (&sums)[ROW_TILES][TOKEN_TILES][4]) const {
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i) {
      const uint4 low = rows[2 * i], high = rows[2 * i + 1];
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j) {
        mma<INPUT>(sums[i][j], {low.x, high.x, low.y, high.y}, {tokens[j].x, tokens[j].y});
        mma<INPUT>(sums[i][j], {low.z, high.z, low.w, high.w}, {tokens[j].z, tokens[j].w});
      }
    }
  }
};

// Blocks that read the same tokens are neighbours, so that those come from DRAM once.
extern "C" __global__ __launch_bounds__(THREADS,
                                        BLOCKS_PER_SM) void lora_shrink(const __grid_constant__ Arguments arguments) {
  __shared__ alignas(16) float partial_sums[WARPS][TILE_TOKENS][ROWS + 4];
  const int block = blockIdx.x - 1, across = ceil_div(arguments.rows, ROWS), first_row = block % across * ROWS;
  const int split = block / across % arguments.splits, k = arguments.k, begin = split * arguments.share;
  const int warp = warp_index(), g = lane_index() / 4, t = lane_index() % 4;
  wait_for_previous_kernel();
  pass_on_to_next_kernel();      // expand.cu reads the assignment and its weights before it waits
  if (is_first_block()) return;  // its fence would delay a tile
  const Tile tile(arguments.assignment, block / across / arguments.splits);
  if (!tile.count) return;

  Sources from{.token_count = tile.count, .end = min(begin + arguments.share, k)};
#pragma unroll
  for (int i = 0; i < 2 * ROW_TILES; ++i) {
    const int row = min(first_row + 8 * i + g, arguments.rows - 1);
    from.rows[i] = arguments.weights[row / RANK] + i64(tile.adapter * RANK + row % RANK) * k;
  }
#pragma unroll
  for (int j = 0; j < TOKEN_TILES; ++j) from.tokens[j] = arguments.tokens + i64(max(tile.token(8 * j + g), 0)) * k;

  Step steps[DEPTH];
  float sums[ROW_TILES][TOKEN_TILES][4] = {};
  const int start = begin + 32 * warp;
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) steps[i].load(from, start + i * STRIDE + 8 * t);
#pragma unroll 1
  for (int first = start; first < from.end; first += DEPTH * STRIDE) {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      steps[i].multiply(sums);
      steps[i].load(from, first + (DEPTH + i) * STRIDE + 8 * t);
    }
  }

#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i) {
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) {
#pragma unroll
      for (int e = 0; e < 4; ++e) partial_sums[warp][8 * j + 2 * t + e % 2][16 * i + g + e / 2 * 8] = sums[i][j][e];
    }
  }
  __syncthreads();
#pragma unroll
  for (int first = 0; first < TILE_TOKENS * ROWS; first += 4 * THREADS) {
    const int place = (first + 4 * threadIdx.x) / ROWS, row = (first + 4 * threadIdx.x) % ROWS;
    const int token = tile.token(place);
    if (token < 0 || first_row + row >= arguments.rows) continue;
    float* to = arguments.shrunk + (i64(split) * arguments.assignment.m + token) * arguments.rows + first_row + row;
    store_vector<4>(to, [&](int e) {
      float total = 0.0f;
#pragma unroll
      for (int each = 0; each < WARPS; ++each) total += partial_sums[each][place][row + e];
      return total;
    });
  }
}
