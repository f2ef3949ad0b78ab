// The sizes of the prefill kernel's tile, and its shared memory.
#pragma once
#include "common/pipeline.cuh"
#include "common/split_k.cuh"
#include "sm90/prefill_feeding_epilogue.cuh"
#include "sm90/prefill_quantizing_epilogue.cuh"
#include "sm90/weights.cuh"

constexpr int BLOCK_M = CONSUMERS * 64, BLOCK_N = PASSES * WGMMA_N;
constexpr int WEIGHT_SLICE = BLOCK_N / MULTICAST;  // the rows that each block of a pair loads for both
constexpr int VALUES = BLOCK_N / 2, WARPS = 4 * CONSUMERS, CLUSTER = MULTICAST * SPLITS;
static_assert(MULTICAST <= 2);
static_assert(WGMMA_N % 16 == 0 && BLOCK_N % (8 * MULTICAST) == 0, "slices hold whole swizzle patterns");

using Tiles = Conditional<GROUPED, GroupedTiles<BLOCK_M, BLOCK_N>, DenseTiles<BLOCK_M, BLOCK_N>>;
using Scheduler = PersistentScheduler<Tiles, MULTICAST, SPLITS>;
static_assert(!INTERLEAVED || BLOCK_K % WGMMA_N == 0, "a pass has one scale of the gate, and one of the up projection");

#ifndef UNSCALED
#define UNSCALED false
#endif
static_assert(!UNSCALED || (SCALE_ROWS == 0 && !GROUPED && !DIVIDES));
static_assert(!HALVES || (BLOCK_N % BLOCK_K == 0 && !GROUPED));

// Tokens of 16 bits are quantized by the consumers. A K block of them is two panels, whose rows have 128 bytes.
constexpr int PANELS = sizeof(INPUT);
constexpr bool QUANTIZES = PANELS == 2;
static_assert(!QUANTIZES || (!UNSCALED && !GROUPED && !DIVIDES && !ROTATED && BATCH == 1));

#ifndef GATHERS
#define GATHERS false
#endif
constexpr int GATHER_THREADS = GATHERS ? 32 * (4 - PRODUCERS) : 0;  // see prefill_gather.cuh
static_assert(!GATHERS || (GROUPED && SPLITS == 1));

// A group's last tile is loaded in boxes of this many tokens, as many as it needs.
constexpr int SHORT_BOX = BLOCK_M / 4;

template <int ROUND>
using EpilogueOf =
    Conditional<BOX_COLUMNS != 0, TmaEpilogue<BOX_COLUMNS, ROUND>,
                Conditional<ACTIVATES, QuantizingEpilogue, Conditional<FEEDS, FeedingEpilogue, DirectEpilogue>>>;

// Passes start at multiples of WGMMA_N, so runs of this many of their weight rows always share a scale.
constexpr int SCALE_RUN = gcd(gcd(WGMMA_N, BLOCK_N / SLABS), SCALE_ROWS);

// A bulk copy starts and ends on 16 bytes, so it may bring a few scales of the tiles on either side.
constexpr bool SCALES_ALIGNED = BLOCK_N / PACKED_ROWS % 4 == 0;
constexpr int WEIGHT_SCALES = SCALES_ALIGNED ? BLOCK_N / PACKED_ROWS : 4 * ceil_div(BLOCK_N / PACKED_ROWS + 3, 4);

struct Arguments {
  TensorMap tail;
  TensorMap tokens;
  TensorMap last_tokens;  // with shorter boxes, because TMA is slow to fill an overhang with zeros
  TensorMap out;
  Problem problem;
};

constexpr int SCALE_FLOATS = 1 + DIVIDES;  // for one token: its scale, and then its sum of squares

struct alignas(16) Stage {
  float token_scales[SCALE_FLOATS * BLOCK_M];
  float weight_scales[WEIGHT_SCALES];
  Barrier full, empty;
};

// A producer finds each tile, and posts it for the consumers before its first stage. Finding it takes divisions, and
// for an expert a load, during which the tensor cores would idle.
struct alignas(16) PostedTile {
  int first_token, end_token, first_row, expert;

  INLINE Tile read(const Problem& problem) const {
    const PostedTile own = *this;
    const int first = warp_uniform(own.first_token), row = warp_uniform(own.first_row);
    if constexpr (!GROUPED) return dense_tile(problem, first, row, 0);
    return expert_tile(problem, own.expert, first, warp_uniform(own.end_token), row, 0);
  }
};

// With tiles of one K block, the producers can be this many tiles and a whole ring ahead of an epilogue.
constexpr int POSTS_BEYOND_RING = PRODUCERS + 1;

constexpr int TOTALS = VALUES + 4 * DIVIDES;  // the one after the values is a sum of squares, which is split like them
using SplitK = SplitKReduction<SPLITS, WARPS, TOTALS>;
constexpr int STAGE_BYTES = (PANELS * BLOCK_M + BLOCK_N) * BLOCK_K + sizeof(Stage) + sizeof(PostedTile);
constexpr int FIXED_BYTES = sizeof(SplitK) + POSTS_BEYOND_RING * sizeof(PostedTile) + 48;

// With split-K a block has one tile, whose epilogue reuses the stages, so it needs no staging buffer of its own.
template <int ROUND>
constexpr int STAGING_BYTES = SPLITS > 1 ? 0 : WARPS * EpilogueOf<ROUND>::BYTES;
template <int ROUND>
constexpr int STAGES_BESIDE = (SHARED_BYTES - STAGING_BYTES<ROUND> - FIXED_BYTES) / STAGE_BYTES;

// The epilogue takes more rounds through a smaller buffer if that frees shared memory for one more stage.
constexpr int OUT_ROUND = STAGES_BESIDE<WGMMA_N> >= STAGES_BESIDE<64> ? WGMMA_N : 64;
constexpr int STAGES = STAGES_BESIDE<OUT_ROUND>, POSTS = STAGES + POSTS_BEYOND_RING;
using Epilogue = EpilogueOf<OUT_ROUND>;
static_assert(BLOCK_N * 32 <= STAGES * PANELS * IdleStages::PIECE);

struct Shared {
  u8 tokens[STAGES * PANELS][BLOCK_M * BLOCK_K];
  u8 weights[STAGES][BLOCK_N * BLOCK_K];
  u8 staging[STAGING_BYTES<OUT_ROUND> + 16];
  Stage stages[STAGES];
  PostedTile posted[POSTS];
  SplitK split_k;
};
static_assert(STAGES >= 3 && STAGES >= PRODUCERS && sizeof(Shared) <= SHARED_BYTES);

// A consumer warp is done with a stage, which it says to the producers of both blocks of a pair.
INLINE void free_stage(Stage& stage, int first_peer, Reads reads) {
  __syncwarp();
  if constexpr (MULTICAST == 1) {
    if (lane_index() == 0) stage.empty.arrive(reads);
  } else {
    if (lane_index() < MULTICAST) stage.empty.arrive_at(first_peer + lane_index(), reads);
  }
}

// For a tile in which a warpgroup has no tokens: it only frees the stages, and leaves the tensor cores to the others.
INLINE void skip_tile(Shared& shared, PipelineState<STAGES>& pipe, int first_peer, int k_blocks) {
#pragma unroll 1
  for (; k_blocks > 0; --k_blocks, pipe.advance()) {
    shared.stages[pipe.stage].full.wait(pipe.phase);
    free_stage(shared.stages[pipe.stage], first_peer, Reads{0});
  }
}

// How many K blocks of each tile fall to this block.
INLINE int own_k_blocks(const Problem& problem, const Scheduler& scheduler) {
  return ceil_div(problem.k_blocks - scheduler.split, SPLITS);
}
