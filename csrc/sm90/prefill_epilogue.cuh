// The prefill kernel's epilogues. Each warp stores its own 16 tokens of the tile, which it holds as wgmma left them.
#pragma once
#include "common/epilogue.cuh"
#include "ptx/grid.cuh"
#include "ptx/ldmatrix.cuh"
#include "sm90/weights.cuh"

// Applies factors and bias to a warp's sums of 16 columns, in a tile of COLUMNS.
template <int COLUMNS>
INLINE void finish_columns(const Problem& problem, const Tile& tile, float* values, int column) {
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const ColumnEpilogue<2> pair(problem, tile,
                                 weight_row<COLUMNS>(problem, tile, column) + 8 * j + lane_index() % 4 * 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[4 * j + i] = pair.finish(i % 2, values[4 * j + i]);
  }
}

// Pulls a tile's factors and biases into L2, or its epilogue would wait for DRAM.
template <int COLUMNS>
INLINE void prefetch_columns(const Problem& problem, const Tile& tile) {
  const int row = min(weight_row<COLUMNS>(problem, tile, 8 * lane_index() % COLUMNS), problem.n - 1);
  if constexpr (FACTORS) prefetch_line(tile.weight_scales_at(problem, problem.k_blocks, row));
  if constexpr (HAS_BIAS) prefetch_line(tile.bias + row);
}

// After a block's last tile its pipeline stages are idle, and the epilogue reuses them as a staging buffer: pieces of
// 16 rows by 128 bytes, `step` bytes apart. The address is 0 while the stages are still in use.
struct IdleStages {
  static constexpr int PIECE = 16 * BLOCK_K;
  u32 address, step;
};

// Writes a warp's results of 16 columns, in 16 bits, to their place in a swizzled box that is WIDTH columns wide.
template <class T, int WIDTH>
INLINE void stage_columns(u32 box, int column, const float* v) {
  const int lane = lane_index();
  stmatrix_x4(
      box + swizzle<2 * WIDTH>(lane % 16 * 2 * WIDTH + lane / 16 * 16 + column % WIDTH * 2),
      {narrow_pair<T>(v[0], v[1]), narrow_pair<T>(v[2], v[3]), narrow_pair<T>(v[4], v[5]), narrow_pair<T>(v[6], v[7])});
}

// One warp copies the first `rows` and `bytes` of a swizzled box of 16 rows by 128 bytes to global memory. Unlike TMA,
// this can stop at any row.
INLINE void copy_box(u32 box, void* to, i64 stride, int rows, int bytes) {
  const u8* from = static_cast<const u8*>(__cvta_shared_to_generic(box));
  const int byte = lane_index() % 8 * 16;
#pragma unroll
  for (int first = 0; first < 16; first += 4) {
    const int row = first + lane_index() / 8;
    if (row >= rows || byte >= bytes) continue;
    *reinterpret_cast<uint4*>(static_cast<u8*>(to) + row * stride + byte) =
        *reinterpret_cast<const uint4*>(from + swizzle(row * BLOCK_K + byte));
  }
}

// Writes ROUND columns at a time to the warp's staging buffer in shared memory, as boxes of BOX_WIDTH columns. TMA
// stores them while the next tile is multiplied. Idle stages hold all columns, so with them no round waits for the one
// before. The output must have 16 bits, and rows that are aligned to 16 bytes. With HALVES, it is the activation of
// the tile's two halves.
template <int BOX_WIDTH, int ROUND>
struct TmaEpilogue {
  static constexpr int ROW_BYTES = 2 * BOX_WIDTH, BYTES = 32 * ROUND;
  u32 staging;

  template <int WIDTH>
  static INLINE void finish(const Problem& problem, const Tile& tile, float* values, int column) {
    finish_columns<WIDTH>(problem, tile, values + column / 2, column);
    if constexpr (HALVES) {
      float *gate = values + column / 2, *up = gate + WIDTH / 4;
      finish_columns<WIDTH>(problem, tile, up, column + WIDTH / 2);
#pragma unroll
      for (int i = 0; i < 8; ++i) gate[i] = problem.experts.activation(gate[i], up[i]);
    }
  }

  template <int WIDTH>
  INLINE void store(const Problem& problem, const TensorMap& map, const Tile& tile, int first_token, float* values,
                    IdleStages idle) const {
    constexpr int COLUMNS = WIDTH / SLABS;
    static_assert(sizeof(Conditional<BOX_WIDTH != 0, OUTPUT, none>) == 2 && ROUND % BOX_WIDTH == 0);
    static_assert(!GROUPED || ROW_BYTES == BLOCK_K);
    auto box_of = [&](int column) {
      const int byte = column / BOX_WIDTH * 16 * ROW_BYTES;
      return idle.address ? idle.address + byte / idle.PIECE * idle.step + byte % idle.PIECE : staging + byte % BYTES;
    };
#pragma unroll
    for (int first = 0; first < COLUMNS; first += ROUND) {
#pragma unroll
      for (int column = first; column < first + ROUND; column += 16) {
        if (column < COLUMNS) finish<WIDTH>(problem, tile, values, column);
      }
      if (!idle.address) drain();
#pragma unroll
      for (int column = first; column < first + ROUND; column += 16) {
        if (column >= COLUMNS) continue;
        stage_columns<OUTPUT, BOX_WIDTH>(box_of(column), column, values + column / 2);
      }
      fence_proxy_async();
      __syncwarp();
      if (GROUPED && first_token + 16 > tile.end_token) {  // the rows below are another expert's
#pragma unroll
        for (int column = first; column < min_of(first + ROUND, COLUMNS); column += BOX_WIDTH) {
          const int place = tile.first_row + column;
          copy_box(box_of(column), problem.out + i64(first_token) * problem.n + place, 2 * problem.n,
                   tile.end_token - first_token, 2 * (problem.n - place));
        }
      } else if (elect_one()) {
#pragma unroll
        for (int column = first; column < first + ROUND; column += BOX_WIDTH) {
          if (column < COLUMNS) tma_store_2d(map, tile.first_row / SLABS + column, first_token, box_of(column));
        }
        tma_store_commit();
      }
    }
  }

  // Waits until the staging buffer may be written again, or the block may exit.
  INLINE void drain() const {
    tma_store_wait<0>();
    __syncwarp();
  }
};

// Stores straight from registers, which works for any type and any N.
struct DirectEpilogue {
  static constexpr int BYTES = 0;
  u32 staging;

  template <int COLUMNS>
  INLINE void store(const Problem& problem, const TensorMap&, const Tile& tile, int first_token, float* values,
                    IdleStages) const {
    // A store has a branch, which no later load would pass. So a round's factors and biases are loaded before any.
    constexpr int STEPS = gcd(COLUMNS / 8, 8);
#pragma unroll
    for (int first = 0; first < COLUMNS; first += 8 * STEPS) {
      ColumnEpilogue<2> pairs[STEPS];
#pragma unroll
      for (int i = 0; i < STEPS; ++i) pairs[i] = {problem, tile, tile.first_row + first + 8 * i + lane_index() % 4 * 2};
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i)
        pairs[i / 2].store(problem, tile, first_token + lane_index() / 4 + i % 2 * 8, values + first / 2 + 2 * i);
    }
  }

  INLINE void drain() const {}
};
