// Writes out one warp's 16 rows of a tile, held as wgmma leaves them, with the bias.
#pragma once
#include "hopper/problem.cuh"
#include "ptx/grid.cuh"
#include "ptx/matrix.cuh"

template <int COLUMNS>
INLINE void add_bias(const Problem& problem, float* values, int first_column) {
#pragma unroll
  for (int i = 0; HAS_BIAS && i < COLUMNS / 4; ++i) {
    const float bias = problem.bias_at(first_column + i / 2 * 8 + lane_index() % 4 * 2 + i % 2);
    values[i / 2 * 4 + i % 2] += bias;
    values[i / 2 * 4 + i % 2 + 2] += bias;
  }
}

// Stages ROUND columns at a time in a warp's own shared memory, as boxes that the copy engine drains while the next
// tile is multiplied. For 16-bit outputs whose rows are aligned to 16 bytes.
template <int BOX_WIDTH, int ROUND>
struct Outbox {
  static constexpr int ROW_BYTES = 2 * BOX_WIDTH, BOXES = ROUND / BOX_WIDTH;
  static_assert(sizeof(Choose<BOX_WIDTH != 0, OUTPUT, none>) == 2 && ROUND % BOX_WIDTH == 0);
  u8 boxes[BOXES][16 * ROW_BYTES];

  template <int COLUMNS>
  INLINE void store(const Problem& problem, const TensorMap& map, float* values, int first_row, int first_column) {
    const int lane = lane_index();
#pragma unroll
    for (int first = 0; first < COLUMNS; first += ROUND) {
      add_bias<ROUND>(problem, values + first / 2, first_column + first);
      drain();
#pragma unroll
      for (int column = 0; column < ROUND; column += 16) {
        const float* v = values + (first + column) / 2;
        const u32 place = swizzle<ROW_BYTES>(lane % 16 * ROW_BYTES + lane / 16 * 16 + column % BOX_WIDTH * 2);
        store_matrices(shared_address(boxes[column / BOX_WIDTH]) + place,
                       {narrow_pair<OUTPUT>(v[0], v[1]), narrow_pair<OUTPUT>(v[2], v[3]),
                        narrow_pair<OUTPUT>(v[4], v[5]), narrow_pair<OUTPUT>(v[6], v[7])});
      }
      publish_shared();
      __syncwarp();
      if (elect_one()) {
#pragma unroll
        for (int box = 0; box < BOXES; ++box) {
          store_box(map, first_column + first + box * BOX_WIDTH, first_row, boxes[box]);
        }
        commit_stores();
      }
    }
  }

  // Waits until the boxes may be written again, or the block may exit.
  INLINE void drain() {
    wait_for_stores<0>();
    __syncwarp();
  }
};

// Without boxes, values go straight from registers: any type and any N. PAIRS promises that N is even.
template <int ROUND>
struct Outbox<0, ROUND> {
  template <int COLUMNS>
  INLINE void store(const Problem& problem, const TensorMap&, float* values, int first_row, int first_column) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i += 2) {
      if (i % 8 == 0) add_bias<16>(problem, values + i, first_column + 2 * i);
      const int row = first_row + lane_index() / 4 + i / 2 % 2 * 8;
      const int column = first_column + i / 4 * 8 + lane_index() % 4 * 2;
      if constexpr (!PAIRS) {
        problem.store(row, column, values[i]);
        problem.store(row, column + 1, values[i + 1]);
      } else if (row < problem.tokens.rows && column < problem.n) {
        void* to = problem.out + i64(row) * problem.n + column;
        if constexpr (same<OUTPUT, f32>) {
          float2& pair = *static_cast<float2*>(to);
          pair = ACCUMULATE ? float2{pair.x + values[i], pair.y + values[i + 1]} : float2{values[i], values[i + 1]};
        } else {
          *static_cast<u32*>(to) = narrow_pair<OUTPUT>(values[i], values[i + 1]);
        }
      }
    }
  }

  INLINE void drain() {}
};
