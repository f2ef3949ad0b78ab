// How the Hopper kernels find and prefetch packed weights. fp8linear/kernels/sm90/weight_scales.py packs the scales.
#pragma once
#include "moe/schedulers.cuh"
#include "ptx/tma.cuh"

// Defined and true if the weight rows alternate between eight of a gate and eight of an up projection. A block's scale
// then serves every other eight.
#ifndef INTERLEAVED
#define INTERLEAVED false
#endif

// Defined and true if the weights' first half is a gate and their second an up projection, as in a dense MLP. A tile
// then takes the same rows of each half, so that its epilogue can join them. The tiles must cover the weights exactly,
// and there must be no tail.
#ifndef HALVES
#define HALVES false
#endif
constexpr int SLABS = HALVES ? 2 : 1;  // the runs of neighbouring weight rows in a tile

// The row of the weights that is row `i` of a tile of WIDTH rows.
template <int WIDTH>
INLINE int weight_row(const Problem& problem, const Tile& tile, int i) {
  if constexpr (!HALVES) return tile.first_row + i;
  return tile.first_row / 2 + i % (WIDTH / 2) + i / (WIDTH / 2) * (problem.n / 2);
}

// Defined and true if the scales are packed as for the mma.sync kernel, with which a path shares them.
#ifndef PLAIN_SCALES
#define PLAIN_SCALES false
#endif

// Weight rows that one packed scale serves. A block's scale is repeated so that tiles of any width find their own.
constexpr int PACKED_ROWS = SCALE_ROWS == 1 || (PLAIN_SCALES && SCALE_ROWS) ? SCALE_ROWS : INTERLEAVED ? 8 : 16;

// An order of wgmma's columns in which the four of each 16 that one lane holds lie side by side.
INLINE int lane_order(int column) { return (column & ~14) | (column & 6) << 1 | (column & 8) >> 2; }

// Where a row's scale is packed.
INLINE int scale_place(int row) { return SCALE_ROWS == 1 && !PLAIN_SCALES ? lane_order(row) : u32(row) / PACKED_ROWS; }

// The size of a bulk copy of up to `count` scales of one K block. Each K block's run is a multiple of 16 bytes.
INLINE u32 weight_scale_bytes(const Problem& problem, int place, int count) {
  return 4 * max(0, min(count, problem.weight_scale_stride - place));
}

// Copies `bytes` of one K block's codes or scales for a tile. All the weight rows' together take `all_bytes`.
INLINE void load_slabs(void* to, const void* from, u32 bytes, i64 all_bytes, Barrier& barrier, u64 policy) {
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    bulk_load<false>(static_cast<u8*>(to) + slab * bytes / 2, static_cast<const u8*>(from) + slab * all_bytes / 2,
                     bytes / SLABS, barrier, policy, 0);
  }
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
template <int WIDTH>
INLINE void prefetch_weights(const Problem& problem, const Tile& tile, int k_block, int step) {
  const int end = min(problem.whole_k_blocks, k_block + problem.prefetch_k_blocks * step);
  const int first = weight_row<WIDTH>(problem, tile, lane_index() % SLABS * (WIDTH / SLABS));
  const int rows = problem.rows_within(first, WIDTH / SLABS);
#pragma unroll 1
  for (k_block += lane_index() / SLABS * step; k_block < end && first < problem.n; k_block += 32 / SLABS * step) {
#pragma unroll 1
    for (int row = 0; SCALE_ROWS && row < rows; row += 32 * PACKED_ROWS) {
      prefetch_line(tile.weight_scales_at(problem, k_block, (first + row) / PACKED_ROWS));
    }
    bulk_prefetch(tile.weights_at(problem, k_block, first), rows * BLOCK_K);
  }
}
