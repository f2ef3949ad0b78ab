// Writes out one warp's 16 rows of a tile, held as wgmma leaves them, with their factors and bias.
#pragma once
#include "sm90/problem.cuh"
#include "ptx/grid.cuh"
#include "ptx/ldmatrix.cuh"

// Of 16 columns.
INLINE void finish_columns(const Problem& problem, float* values, int first_column) {
  const int first = first_column + lane_index() % 4 * 2;
  const float2* pairs = reinterpret_cast<const float2*>(problem.factors() + first);
#pragma unroll
  for (int j = 0; (HAS_BIAS || FACTORS) && j < 2; ++j) {
    const float2 factors = FACTORS ? pairs[4 * j] : float2{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& value = values[4 * j + i];
      value = finished(value, i % 2 ? factors.y : factors.x, problem.bias_at(first + 8 * j + i % 2));
    }
  }
}

// Shared memory that a warp may borrow: pieces of 16 rows by 128 bytes, `step` bytes apart. At 0 there is none.
struct BorrowedStages {
  static constexpr int PIECE = 16 * BLOCK_K;
  u32 address, step;
};

// Stages ROUND columns at a time in a warp's own shared memory, as boxes that the copy engine drains while the next
// tile is multiplied. With a loan that holds all columns, no round waits for the one before.
// For 16-bit outputs whose rows are aligned to 16 bytes.
template <int BOX_WIDTH, int ROUND>
struct Epilogue {
  static constexpr int ROW_BYTES = 2 * BOX_WIDTH, BYTES = 32 * ROUND;
  static_assert(sizeof(Conditional<BOX_WIDTH != 0, OUTPUT, none>) == 2 && ROUND % BOX_WIDTH == 0);
  u32 own;

  template <int COLUMNS>
  INLINE void store(const Problem& problem, const TensorMap& map, float* values, int first_row, int first_column,
                    BorrowedStages borrowed) const {
    const int lane = lane_index();
    auto box_of = [&](int column) {
      const int byte = column / BOX_WIDTH * 16 * ROW_BYTES;
      return borrowed.address ? borrowed.address + byte / BorrowedStages::PIECE * borrowed.step + byte % BorrowedStages::PIECE : own + byte % BYTES;
    };
#pragma unroll
    for (int first = 0; first < COLUMNS; first += ROUND) {
#pragma unroll
      for (int column = first; column < first + ROUND; column += 16) {
        if (column < COLUMNS) finish_columns(problem, values + column / 2, first_column + column);
      }
      if (!borrowed.address) drain();
#pragma unroll
      for (int column = first; column < first + ROUND; column += 16) {
        if (column >= COLUMNS) continue;
        const float* v = values + column / 2;
        const u32 place = swizzle<ROW_BYTES>(lane % 16 * ROW_BYTES + lane / 16 * 16 + column % BOX_WIDTH * 2);
        stmatrix_x4(box_of(column) + place, {narrow_pair<OUTPUT>(v[0], v[1]), narrow_pair<OUTPUT>(v[2], v[3]),
                                                narrow_pair<OUTPUT>(v[4], v[5]), narrow_pair<OUTPUT>(v[6], v[7])});
      }
      fence_proxy_async();
      __syncwarp();
      if (elect_one()) {
#pragma unroll
        for (int column = first; column < first + ROUND; column += BOX_WIDTH) {
          if (column < COLUMNS) tma_store_2d(map, first_column + column, first_row, box_of(column));
        }
        tma_store_commit();
      }
    }
  }

  // Waits until the boxes may be written again, or the block may exit.
  INLINE void drain() const {
    tma_store_wait<0>();
    __syncwarp();
  }
};

// Without boxes, values go straight from registers: any type and any N. PAIRS promises that N is even.
template <int ROUND>
struct Epilogue<0, ROUND> {
  static constexpr int BYTES = 0;
  u32 own;

  template <int COLUMNS>
  INLINE void store(const Problem& problem, const TensorMap&, float* values, int first_row, int first_column,
                    BorrowedStages) const {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i += 2) {
      if (i % 8 == 0) finish_columns(problem, values + i, first_column + 2 * i);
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

  INLINE void drain() const {}
};
