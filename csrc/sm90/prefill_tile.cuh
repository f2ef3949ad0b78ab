// The sizes of the prefill kernel's tile, its shared memory, and the order of its tiles.
#pragma once
#include "sm90/split_k.cuh"
#include "sm90/epilogue.cuh"
#include "common/scheduler.cuh"

constexpr int BLOCK_M = CONSUMERS * 64, BLOCK_N = PASSES * WGMMA_N, WEIGHT_SLICE = BLOCK_N / MULTICAST;
constexpr int VALUES = BLOCK_N / 2, WARPS = 4 * CONSUMERS, CLUSTER = MULTICAST * SPLITS;
static_assert(MULTICAST <= 2);
static_assert(WGMMA_N % 16 == 0 && BLOCK_N % (8 * MULTICAST) == 0, "slices hold whole swizzle patterns");

// Passes start at multiples of WGMMA_N, so runs of this many of their weight rows always share a scale.
constexpr int SCALE_RUN = gcd(WGMMA_N, SCALE_ROWS);

// A copy starts and ends on 16 bytes, so it may bring a few scales of the tiles on either side.
constexpr bool SCALES_ALIGNED = BLOCK_N / PACKED_ROWS % 4 == 0;
constexpr int WEIGHT_SCALES = SCALES_ALIGNED ? BLOCK_N / PACKED_ROWS : 4 * ceil_div(BLOCK_N / PACKED_ROWS + 3, 4);

struct Arguments {
  Problem problem;
  TensorMap tokens;
  TensorMap last_tokens;  // boxes as tall as the last tile: the copy engine is slow to fill an overhang with zeros
  TensorMap out;
};

struct alignas(16) Stage {
  float token_scales[BLOCK_M];
  float weight_scales[WEIGHT_SCALES];
  Barrier full, empty;
};

using SplitK = SplitKReduction<SPLITS, WARPS, VALUES>;
constexpr int STAGE_BYTES = (BLOCK_M + BLOCK_N) * BLOCK_K + sizeof(Stage);

// A block's last tile leaves through the stages, so with a split no outbox is needed.
template <int ROUND>
constexpr int OUT_BYTES = SPLITS > 1 ? 0 : WARPS * Epilogue<BOX_COLUMNS, ROUND>::BYTES;
template <int ROUND>
constexpr int STAGES_BESIDE = (SHARED_BYTES - OUT_BYTES<ROUND> - sizeof(SplitK) - 48) / STAGE_BYTES;
constexpr int OUT_ROUND = STAGES_BESIDE<WGMMA_N> >= STAGES_BESIDE<64> ? WGMMA_N : 64;  // a stage is worth more rounds
constexpr int STAGES = STAGES_BESIDE<OUT_ROUND>;
using Out = Epilogue<BOX_COLUMNS, OUT_ROUND>;
static_assert(BLOCK_N * 32 <= STAGES * BorrowedStages::PIECE);

struct Shared {
  u8 tokens[STAGES][BLOCK_M * BLOCK_K];
  u8 weights[STAGES][BLOCK_N * BLOCK_K];
  u8 staging[OUT_BYTES<OUT_ROUND> + 16];
  Stage stages[STAGES];
  SplitK splits;
};
static_assert(STAGES >= 3 && STAGES >= PRODUCERS && sizeof(Shared) <= SHARED_BYTES);

// This block's place in its cluster, and the tiles that it takes.
struct Scheduler {
  int peer, split, k_blocks;  // in this block's share of K
  int down, across, band;

  INLINE explicit Scheduler(const Problem& problem)
      : peer(blockIdx.x % MULTICAST),
        split(blockIdx.x / MULTICAST % SPLITS),
        k_blocks(ceil_div(problem.k_blocks - split, SPLITS)),
        down(ceil_div(problem.tokens.rows, BLOCK_M)),
        across(ceil_div(problem.n, BLOCK_N)),
        band(problem.band) {}

  // A tile's first token and first weight row. The partner of an odd last tile lies below it, and has no tokens.
  INLINE int2 corner(int tile_index, int of_peer) const {
    const int index = tile_index * MULTICAST + of_peer;
    const int2 tile = index < down * across ? raster(index, down, across, band) : int2{down, across - 1};
    return {tile.x * BLOCK_M, tile.y * BLOCK_N};
  }

  INLINE bool has(int tile_index) const { return tile_index * MULTICAST < down * across; }
  INLINE bool is_last(int tile_index) const { return SPLITS > 1 || !has(tile_index + gridDim.x / CLUSTER); }

  template <class Visit>
  INLINE void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (int tile_index = blockIdx.x / CLUSTER; has(tile_index); tile_index += gridDim.x / CLUSTER) {
      visit(tile_index);
      if constexpr (SPLITS > 1) break;
    }
  }
};
