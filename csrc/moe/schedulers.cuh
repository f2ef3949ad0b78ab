// The schedulers of grouped GEMMs, which multiply each slot by its own expert's weights. common/scheduler.cuh has
// their interface.
#pragma once
#include "common/scheduler.cuh"

INLINE Tile expert_tile(const Problem& problem, int expert, int first_token, int end_token, int first_row,
                        int token_tiles) {
  const Experts& experts = problem.experts;
  return {first_token,
          end_token,
          first_row,
          token_tiles,
          expert,
          problem.weights + expert * experts.weight_stride,
          problem.weight_scales + expert * experts.scale_stride,
          problem.bias + (same<BIAS, none> ? 0 : i64(expert) * problem.n)};
}

// The tiles of sorted slots: one group after another, and each group's in raster order. Rows are positions.
template <int TILE_M, int TILE_N>
struct GroupedTiles {
  const Problem& problem;
  int across, tiles;

  // A whole warp must construct it. The shuffle shows the compiler that the loop over tiles is uniform.
  INLINE explicit GroupedTiles(const Problem& problem)
      : problem(problem),
        across(ceil_div(problem.n, TILE_N)),
        tiles(warp_uniform(*problem.experts.sorting.token_tiles) * across) {}

  INLINE int count() const { return tiles; }

  // A group's tiles have the indices from `first_tile * across` on, so a division finds one of its entries in the list.
  // An index past the end gives a tile with the last one's weights and no tokens.
  INLINE Tile operator[](int index) const {
    const u32 within = min(index, tiles - 1);
    const Group group = problem.experts.sorting.groups[within / across];
    const int down = ceil_div(group.slots, TILE_M);
    const int2 place = raster(within - group.first_tile * across, down, across, problem.band_bits);
    const int first = group.first_position + place.x * TILE_M;
    const int end = index < tiles ? group.first_position + group.slots : first;
    return expert_tile(problem, group.expert, first, end, place.y * TILE_N, down);
  }

  INLINE int input_row(const Tile& tile, int i) const {
    const int position = tile.first_token + i;
    if (position >= tile.end_token) return problem.tokens.rows;
    return problem.experts.gathers ? problem.experts.sorting.token_of[position] : position;
  }
};

// With very few tokens an expert seldom has two, so sorting gains nothing and each slot gets tiles of its own. Rows of
// the output are slots, and blockIdx.y is the slot.
template <int TILE_N, int BLOCKS>
struct SlotScheduler {
  static constexpr int K_SPLITS = BLOCKS;
  const Problem& problem;
  Routing routing = problem.experts.routing;
  const int split = blockIdx.x % K_SPLITS;

  INLINE int token() const { return blockIdx.y / routing.top_k; }
  INLINE int choices_needed() const { return blockIdx.y % routing.top_k + 1; }

  // The index is the expert.
  INLINE Tile tile(int expert) const {
    return expert_tile(problem, expert, blockIdx.y, blockIdx.y + 1, blockIdx.x / K_SPLITS * TILE_N, 1);
  }

  INLINE int input_row(const Tile&, int i) const { return i ? problem.tokens.rows : token(); }

  template <class Visit>
  INLINE void for_each_tile(Visit visit) const {
    const int expert = routing.expert_of(blockIdx.y);
    if (expert >= 0) visit(expert);
  }
};

// The GEMM that follows one under SlotScheduler. A cluster takes the same columns of all the slots of token blockIdx.y,
// and its BLOCKS share out the slots, not K. The split-K reduction then forms the token's weighted sum.
template <int TILE_N, int BLOCKS>
struct SlotSumScheduler {
  static constexpr int K_SPLITS = 1;
  const Problem& problem;
  Routing routing = problem.experts.routing;
  const int split = blockIdx.x % BLOCKS;

  INLINE int token() const { return blockIdx.y; }
  INLINE int choices_needed() const { return routing.top_k; }
  INLINE int first_row() const { return blockIdx.x / BLOCKS * TILE_N; }

  // The index is the slot.
  INLINE Tile tile(int slot) const {
    return expert_tile(problem, routing.expert_of(slot), slot, slot + 1, first_row(), 1);
  }

  INLINE int input_row(const Tile& tile, int i) const { return i ? problem.tokens.rows : tile.first_token; }

  template <class Visit>
  INLINE void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (int choice = split; choice < routing.top_k; choice += BLOCKS) {
      const int slot = blockIdx.y * routing.top_k + choice;
      if (routing.expert_of(slot) >= 0) visit(slot);
    }
  }
};

// The values of the macro SCHEDULE.
enum Schedule { DENSE, SORTED, SLOTS, SLOT_SUM };
#ifndef SCHEDULE
#define SCHEDULE DENSE
#endif
constexpr bool GROUPED = SCHEDULE != DENSE;
