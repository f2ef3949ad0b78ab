// The second half of an adapter, out += h B'. Its time is that of reading and writing `out`.
//
// A block takes a tile of tokens and a run of one part's columns. It adds up the splits of h, and keeps the sums in
// shared memory, rounded to 16 bits. Each warp then takes 32 columns at a time, by four MMAs whose rows are the tokens.
// Their columns interleave, so that a lane ends up with eight neighbours, which it loads and stores as one vector:
//
//    column of `out`     0 1  2 3  4 5  6 7    8 9 ...
//    MMA                  0    1    2    3      0
//    its column          0 1  0 1  0 1  0 1    2 3 ...
//
// Macros: those of lora/tile.cuh.
#include "lora/tile.cuh"
#include "ptx/grid.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"

constexpr int WORDS = RANK >= 32 ? 4 : 2;  // the pairs of ranks that a lane loads at once
constexpr int RANK_STEPS = ceil_div(RANK, 8 * WORDS), STRIDE = 32 * WARPS;
constexpr int SPLITS_AT_ONCE = RANK >= 32 ? 8 : 16;

struct Arguments {
  Assignment assignment;
  const float* shrunk;                                              // [split][m][part][RANK]
  const INPUT* weights[MOST_PARTS];                                 // each [adapter][the part's columns][RANK]
  INPUT* out;                                                       // [m][n]
  int first_columns[MOST_PARTS + 1], first_blocks[MOST_PARTS + 1];  // of each part, and past the last
  int parts, splits;
  int run;  // the columns that a block takes
};

using Ranks = Vector<u32, WORDS>;
using Shrunk = Ranks[TILE_TOKENS][4 * (RANK_STEPS | 1)];  // the padding spreads the tokens over the banks

// A block's part of the problem. Columns count from the first of the layer's part.
struct Work {
  int part = 0, begin, end;
  const INPUT* weights;
  INPUT* rows[TILE_TOKENS / 8];  // of `out`, for the lane's tokens; null for one that does not exist

  INLINE Work(const Arguments& arguments, const Tile& tile, int block) {
    while (block >= arguments.first_blocks[part + 1]) ++part;
    const int first_column = arguments.first_columns[part], width = arguments.first_columns[part + 1] - first_column;
    begin = (block - arguments.first_blocks[part]) * arguments.run, end = min(begin + arguments.run, width);
    weights = arguments.weights[part] + i64(tile.adapter) * width * RANK;
#pragma unroll
    for (int h = 0; h < TILE_TOKENS / 8; ++h) {
      const int token = tile.token(8 * h + lane_index() / 4);
      rows[h] =
          token < 0 ? nullptr : arguments.out + i64(token) * arguments.first_columns[arguments.parts] + first_column;
    }
  }

  INLINE uint4* vector_at(int h, int first) const {
    const int column = first + 8 * (lane_index() % 4);
    return rows[h] && column < end ? reinterpret_cast<uint4*>(rows[h] + column) : nullptr;
  }
};

// A warp's 32 columns of B, for one step along the ranks.
struct Weights {
  Ranks ranks[4];

  INLINE void load(const Work& work, int first, int step) {
    const int g = lane_index() / 4, rank = 2 * WORDS * (4 * step + lane_index() % 4);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int column = first + g / 2 * 8 + 2 * j + g % 2;
      const bool exists = rank < RANK && column < work.end;
      ranks[j] = exists ? *reinterpret_cast<const Ranks*>(work.weights + (column * RANK + rank)) : Ranks{};
    }
  }
};

// A warp's 32 columns.
struct Step {
  uint4 before[TILE_TOKENS / 8];
  Weights weights;

  INLINE void load(const Work& work, int first) {
#pragma unroll
    for (int h = 0; h < TILE_TOKENS / 8; ++h)
      before[h] = work.vector_at(h, first) ? *work.vector_at(h, first) : uint4{};
    weights.load(work, first, 0);
  }

  // The order of the ranks within an MMA is free, since both operands have the same.
  INLINE void add(const Work& work, const Shrunk& shrunk, int first) {
    const int g = lane_index() / 4, t = lane_index() % 4;
    float sums[TILE_TOKENS / 16][4][4] = {};
#pragma unroll 1
    for (int step = 0; step < RANK_STEPS; ++step) {
      const Weights now = weights;
      if (step + 1 < RANK_STEPS) weights.load(work, first, step + 1);
#pragma unroll
      for (int i = 0; i < TILE_TOKENS / 16; ++i) {
        const Ranks low = shrunk[16 * i + g][4 * step + t], high = shrunk[16 * i + 8 + g][4 * step + t];
#pragma unroll
        for (int w = 0; w < WORDS; w += 2) {
          const u32 tokens[4] = {low.values[w], high.values[w], low.values[w + 1], high.values[w + 1]};
#pragma unroll
          for (int j = 0; j < 4; ++j)
            mma<INPUT>(sums[i][j], tokens, {now.ranks[j].values[w], now.ranks[j].values[w + 1]});
        }
      }
    }
#pragma unroll
    for (int h = 0; h < TILE_TOKENS / 8; ++h) {
      const u32 words[4] = {before[h].x, before[h].y, before[h].z, before[h].w};
      auto total = [&](int e) { return widen_element<INPUT>(words, e) + sums[h / 2][e / 2][h % 2 * 2 + e % 2]; };
      if (uint4* to = work.vector_at(h, first)) store_vector<8>(reinterpret_cast<INPUT*>(to), total);
    }
  }
};

// A thread takes half as many ranks as a lane loads later. What does not exist becomes zero.
INLINE void add_splits(const Arguments& arguments, const Tile& tile, int part, Shrunk& shrunk) {
  using Sums = Vector<float, WORDS>;
  constexpr int PER_TOKEN = 8 * RANK_STEPS;
  const int rows = arguments.parts * RANK;
  const i64 per_split = i64(arguments.assignment.m) * rows / WORDS;
#pragma unroll 1
  for (int index = threadIdx.x; index < TILE_TOKENS * PER_TOKEN; index += THREADS) {
    const int place = index / PER_TOKEN, rank = index % PER_TOKEN * WORDS;
    const int token = tile.token(place), splits = token >= 0 && rank < RANK ? arguments.splits : 0;
    const Sums* from = reinterpret_cast<const Sums*>(arguments.shrunk + i64(token) * rows + part * RANK + rank);
    float totals[WORDS] = {};
#pragma unroll 1
    for (int first = 0; first < splits; first += SPLITS_AT_ONCE) {
      Sums sums[SPLITS_AT_ONCE];
#pragma unroll
      for (int i = 0; i < SPLITS_AT_ONCE; ++i) sums[i] = first + i < splits ? from[(first + i) * per_split] : Sums{};
#pragma unroll
      for (int i = 0; i < SPLITS_AT_ONCE * WORDS; ++i) totals[i % WORDS] += sums[i / WORDS].values[i % WORDS];
    }
    store_vector<WORDS>(reinterpret_cast<INPUT*>(shrunk[place]) + rank, [&](int e) { return totals[e]; });
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void lora_expand(const __grid_constant__ Arguments arguments) {
  __shared__ alignas(16) Shrunk shrunk;
  const int across = arguments.first_blocks[arguments.parts];
  release_next_kernel();
  const Tile tile(arguments.assignment, blockIdx.x / across);
  if (!tile.count) {
    if (is_first_block()) wait_for_previous_kernel();  // one block's wait holds back the next kernel
    return;
  }
  const Work work(arguments, tile, blockIdx.x % across);
  if (threadIdx.x == 0) bulk_prefetch(work.weights + work.begin * RANK, 2 * RANK * (work.end - work.begin));
  wait_for_previous_kernel();

  Step step;
  int first = work.begin + 32 * warp_index();
  step.load(work, first);
  add_splits(arguments, tile, work.part, shrunk);
  __syncthreads();
#pragma unroll 1
  for (; first < work.end; first += STRIDE) {
    step.add(work, shrunk, first);
    step.load(work, first + STRIDE);
  }
}
