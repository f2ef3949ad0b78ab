// The sizes of the prefill kernel's tile, its shared memory, and the order of its tiles.
#pragma once
#include "hopper/split_sum.cuh"
#include "hopper/store_strip.cuh"
#include "tile_order.cuh"

constexpr int TILE_M = CONSUMERS * 64, TILE_N = PASSES * WIDTH, WEIGHT_SLICE = TILE_N / SHARERS;
constexpr int VALUES = TILE_N / 2, WARPS = 4 * CONSUMERS, CLUSTER = SHARERS * SPLITS;
static_assert(SHARERS <= 2);
static_assert(WIDTH % 16 == 0 && TILE_N % (8 * SHARERS) == 0, "slices hold whole swizzle patterns");

// Passes start at multiples of WIDTH, so runs of this many of their weight rows always share a scale.
constexpr int SCALE_RUN = gcd(WIDTH, SCALE_ROWS);

// A copy starts and ends on 16 bytes, so it may bring a few scales of the tiles on either side.
constexpr bool SCALES_ALIGNED = TILE_N / PACKED_ROWS % 4 == 0;
constexpr int WEIGHT_SCALES = SCALES_ALIGNED ? TILE_N / PACKED_ROWS : 4 * ceil_div(TILE_N / PACKED_ROWS + 3, 4);

struct Arguments {
  Problem problem;
  TensorMap tokens;
  TensorMap last_tokens;  // boxes as tall as the last tile: the copy engine is slow to fill an overhang with zeros
  TensorMap out;
};

struct alignas(16) Stage {
  float token_scales[TILE_M];
  float weight_scales[WEIGHT_SCALES];
  Barrier full, empty;
};

using Splits = SplitSum<SPLITS, WARPS, VALUES>;
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * GROUP + sizeof(Stage);

// A block's last tile leaves through the stages, so with a split no outbox is needed.
template <int ROUND>
constexpr int OUT_BYTES = SPLITS > 1 ? 0 : WARPS * Outbox<BOX_COLUMNS, ROUND>::BYTES;
template <int ROUND>
constexpr int STAGES_BESIDE = (SHARED_BYTES - OUT_BYTES<ROUND> - sizeof(Splits) - 48) / STAGE_BYTES;
constexpr int OUT_ROUND = STAGES_BESIDE<WIDTH> >= STAGES_BESIDE<64> ? WIDTH : 64;  // a stage is worth more rounds
constexpr int STAGES = STAGES_BESIDE<OUT_ROUND>;
using Out = Outbox<BOX_COLUMNS, OUT_ROUND>;
static_assert(TILE_N * 32 <= STAGES * Loan::PIECE);

struct Shared {
  u8 tokens[STAGES][TILE_M * GROUP];
  u8 weights[STAGES][TILE_N * GROUP];
  u8 outboxes[OUT_BYTES<OUT_ROUND> + 16];
  Stage stages[STAGES];
  Splits splits;
};
static_assert(STAGES >= 3 && STAGES >= COPIERS && sizeof(Shared) <= SHARED_BYTES);

// This block's place in its cluster, and the tiles that it takes.
struct Schedule {
  int sharer, split, groups;  // in this block's share of K
  int down, across, band;

  INLINE explicit Schedule(const Problem& problem)
      : sharer(blockIdx.x % SHARERS),
        split(blockIdx.x / SHARERS % SPLITS),
        groups(ceil_div(problem.groups - split, SPLITS)),
        down(ceil_div(problem.tokens.rows, TILE_M)),
        across(ceil_div(problem.n, TILE_N)),
        band(problem.band) {}

  // A tile's first token and first weight row. The partner of an odd last tile lies below it, and has no tokens.
  INLINE int2 corner(int turn, int of_sharer) const {
    const int index = turn * SHARERS + of_sharer;
    const int2 tile = index < down * across ? tile_of_turn(index, down, across, band) : int2{down, across - 1};
    return {tile.x * TILE_M, tile.y * TILE_N};
  }

  INLINE bool has(int turn) const { return turn * SHARERS < down * across; }
  INLINE bool is_last(int turn) const { return SPLITS > 1 || !has(turn + gridDim.x / CLUSTER); }

  template <class Visit>
  INLINE void for_each_turn(Visit visit) const {
#pragma unroll 1
    for (int turn = blockIdx.x / CLUSTER; has(turn); turn += gridDim.x / CLUSTER) {
      visit(turn);
      if constexpr (SPLITS > 1) break;
    }
  }
};
