// How both Hopper kernels find and prefetch packed weights. fp8linear/kernels/sm90/weight_scales.py packs the scales.
#pragma once
#include "moe/schedulers.cuh"
#include "ptx/tma.cuh"

// Defined and true if the weight rows alternate between eight of a gate and eight of an up projection. A block's scale
// then serves every other eight.
#ifndef INTERLEAVED
#define INTERLEAVED false
#endif

// Weight rows that one packed scale serves. A block's scale is repeated so that tiles of any width find their own.
constexpr int PACKED_ROWS = SCALE_ROWS == 1 ? 1 : INTERLEAVED ? 8 : 16;

// Where a row's scale is packed. Scales of single rows are ordered so that the four columns in each 16 of a wgmma
// result that one lane holds lie side by side.
INLINE int scale_place(int row) {
  return SCALE_ROWS == 1 ? (row & ~14) | (row & 6) << 1 | (row & 8) >> 2 : u32(row) / PACKED_ROWS;
}

// The size of a bulk copy of up to `count` scales of one K block. Each K block's run is a multiple of 16 bytes.
INLINE u32 weight_scale_bytes(const Problem& problem, int place, int count) {
  return 4 * max(0, min(count, problem.weight_scale_stride - place));
}

// Loads a K block of the tail for a box of weight rows. TMA fills the rest of the box with zeros.
template <bool TO_CLUSTER>
INLINE void load_tail(void* to, const TensorMap& map, const Problem& problem, const Tile& tile, int k_block, int row,
                      Barrier& barrier, u16 ranks) {
  if constexpr (GROUPED) {
    tma_load_3d<TO_CLUSTER>(to, map, problem.tail_column(k_block), row, tile.expert, barrier, ranks);
  } else {
    tma_load_2d<TO_CLUSTER>(to, map, 0, row, barrier, ranks);
  }
}

// One warp pulls the first of a tile's K blocks into L2: `k_block`, `k_block + step`, and so on.
INLINE void prefetch_weights(const Problem& problem, const Tile& tile, int width, int k_block, int step) {
  const int end = min(problem.whole_k_blocks, k_block + problem.prefetch_k_blocks * step);
  const int first = tile.first_row, rows = problem.rows_within(first, width);
#pragma unroll 1
  for (k_block += lane_index() * step; k_block < end && first < problem.n; k_block += 32 * step) {
#pragma unroll 1
    for (int row = 0; row < rows; row += 32 * PACKED_ROWS) {
      prefetch_line(tile.weight_scales_at(problem, k_block, (first + row) / PACKED_ROWS));
    }
    bulk_prefetch(tile.weights_at(problem, k_block, first), rows * BLOCK_K);
  }
}
