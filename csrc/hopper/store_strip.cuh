// Writes out one warp's 16 rows of a tile, held as wgmma leaves them.
#pragma once
#include "hopper/problem.cuh"
#include "ptx/grid.cuh"
#include "ptx/matrix.cuh"

template <int COLUMNS>
INLINE void add_bias(const Problem& problem, float* values, int first_column) {
#pragma unroll
  for (int i = 0; i < COLUMNS / 4; ++i) {
    const float bias = problem.bias_at(first_column + i / 2 * 8 + lane_index() % 4 * 2 + i % 2);
    values[i / 2 * 4 + i % 2] += bias;
    values[i / 2 * 4 + i % 2 + 2] += bias;
  }
}

// Straight from registers: any type and any N. PAIRED promises that N is even and `out` aligned to two values.
template <int COLUMNS, bool PAIRED>
INLINE void store_directly(const Problem& problem, const float* values, int first_row, int first_column) {
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i += 2) {
    const int row = first_row + lane_index() / 4 + i / 2 % 2 * 8;
    const int column = first_column + i / 4 * 8 + lane_index() % 4 * 2;
    if constexpr (!PAIRED) {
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

// Through a warp's own ring of boxes in shared memory, which the copy engine drains during the next tile.
// For 16-bit outputs whose rows are aligned to 16 bytes.
template <int BOX_WIDTH, int BOXES>
struct Outbox {
  static constexpr int ROW_BYTES = 2 * BOX_WIDTH;
  u8 boxes[BOXES][16 * ROW_BYTES];

  // `values` holds STRIPS strips that lie 64 rows apart.
  template <int STRIPS, int COLUMNS>
  INLINE void store(const TensorMap& map, const float* values, int first_row, int first_column) {
    constexpr int ACROSS = COLUMNS / BOX_WIDTH, COUNT = STRIPS * ACROSS;
    static_assert(sizeof(OUTPUT) == 2 && COLUMNS % BOX_WIDTH == 0);
    const int lane = lane_index();
#pragma unroll
    for (int first = 0; first < COUNT; first += BOXES) {
      drain();
#pragma unroll
      for (int box = first; box < least(COUNT, first + BOXES); ++box) {
#pragma unroll
        for (int column = 0; column < BOX_WIDTH; column += 16) {
          const float* v = values + (box * BOX_WIDTH + column) / 2;
          const u32 place = swizzle<ROW_BYTES>(lane % 16 * ROW_BYTES + lane / 16 * 16 + 2 * column);
          store_matrices(shared_address(boxes[box - first]) + place,
                         {narrow_pair<OUTPUT>(v[0], v[1]), narrow_pair<OUTPUT>(v[2], v[3]),
                          narrow_pair<OUTPUT>(v[4], v[5]), narrow_pair<OUTPUT>(v[6], v[7])});
        }
      }
      publish_shared();
      __syncwarp();
      if (elect_one()) {
#pragma unroll
        for (int box = first; box < least(COUNT, first + BOXES); ++box) {
          store_box(map, first_column + box % ACROSS * BOX_WIDTH, first_row + box / ACROSS * 64, boxes[box - first]);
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
