// An epilogue for the layer before a norm (norm.cuh). A warp passes its results through shared memory, one K block of
// the next layer at a time, so that eight neighbouring lanes hold each token as they do in a quantizer.
#pragma once
#include "sm90/norm.cuh"
#include "sm90/prefill_epilogue.cuh"

// One warp's 16 tokens of one K block of the next layer's input, four at a time.
template <class T>
struct Feed {
  static constexpr int GROUPS = 16 / TOKENS_PER_WARP;
  TokenFragment<T> residuals[GROUPS], gains;
  int first_token, k_block;

  static INLINE int row(int group) { return group * TOKENS_PER_WARP + lane_index() / FRAGMENT_LANES; }

  // Starts the loads. Rows past the last repeat it, which spares the arithmetic below any branch.
  INLINE void begin(const Problem& problem, int token, int column) {
    first_token = token, k_block = column / BLOCK_K;
    auto load = [&](TokenFragment<T>& fragment, const T* values) {
      if constexpr (ROTATED) fragment.width = BLOCK_K;
#pragma unroll
      for (int half = 0; half < 2; ++half) eight_from(fragment, half, values + column + gains.column(half));
    };
    load(gains, problem.norm.gains);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
      load(residuals[group], problem.norm.residual + i64(min(token + row(group), problem.tokens.rows - 1)) * problem.n);
  }

  static INLINE void eight_from(TokenFragment<T>& fragment, int half, const void* from) {
    const uint4 eight = *static_cast<const uint4*>(from);
    auto& words = fragment.words[half];
    words[0] = eight.x, words[1] = eight.y, words[2] = eight.z, words[3] = eight.w;
  }

  // The layer's results are in two swizzled boxes of 64 columns. COUNT groups are computed before any is stored, so
  // that their shuffles overlap.
  template <int COUNT>
  INLINE void finish(const Problem& problem, const u32 (&boxes)[2], int first = 0) const {
    uint4 sums[COUNT][2];
    uint2 codes[COUNT][2];
    float2 scales[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      NormInputs<T> inputs{gains, residuals[first + i], gains};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 place = swizzle(row(first + i) * BLOCK_K + lane_index() % FRAGMENT_LANES * 16);
        eight_from(inputs.token, half, __cvta_shared_to_generic(boxes[half] + place));
      }
      const TokenFragment<f32> sum = inputs.sum();
      sums[i][0] = sum.narrowed<T>(0), sums[i][1] = sum.narrowed<T>(1);
      scales[i].x = inputs.weighted(problem.norm, scales[i].y).template quantize<CODE>(codes[i]);
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int token = first_token + row(first + i);
      if (token >= problem.tokens.rows) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const i64 place = i64(token) * problem.n + k_block * BLOCK_K + gains.column(half);
        *reinterpret_cast<uint4*>(problem.norm.sum + place) = sums[i][half];
        *reinterpret_cast<uint2*>(reinterpret_cast<u8*>(problem.out) + place) = codes[i][half];
      }
      float2* to =
          reinterpret_cast<float2*>(problem.experts.out_scales) + i64(k_block) * problem.experts.out_scale_stride;
      if (lane_index() % FRAGMENT_LANES == 0) to[token] = scales[i];
    }
  }
};

struct FeedingEpilogue {
  static constexpr int BYTES = 2 * IdleStages::PIECE;
  u32 staging;

  // Pulls what `store` will load into L2.
  template <int COLUMNS>
  static INLINE void prefetch(const Problem& problem, const Tile& tile, int first_token) {
    const int token = min(first_token + lane_index() / 2, problem.tokens.rows - 1);
#pragma unroll
    for (int first = 0; first < COLUMNS; first += BLOCK_K) {
      const int column = min(tile.first_row + first, problem.n - BLOCK_K) + lane_index() % 2 * 64;
      prefetch_line(problem.norm.residual + i64(token) * problem.n + column);
      prefetch_line(problem.norm.gains + column);
    }
  }

  template <int COLUMNS, class T = OUTPUT>
  INLINE void store(const Problem& problem, const TensorMap&, const Tile& tile, int first_token, float* values,
                    IdleStages idle) const {
    static_assert(COLUMNS % BLOCK_K == 0);
    const u32 boxes[2] = {idle.address ? idle.address : staging,
                          idle.address ? idle.address + idle.step : staging + idle.PIECE};
    Feed<T> feeds[COLUMNS / BLOCK_K];
    feeds[0].begin(problem, first_token, tile.first_row);
#pragma unroll
    for (int first = 0; first < COLUMNS; first += BLOCK_K) {
      if (tile.first_row + first >= problem.n) return;
      __syncwarp();  // the boxes' last contents have been read
#pragma unroll
      for (int column = 0; column < BLOCK_K; column += 16) {
        float* v = values + (first + column) / 2;
        finish_columns<COLUMNS>(problem, tile, v, first + column);
        stage_columns<T, 64>(boxes[column / 64], column, v);
      }
      __syncwarp();
      const Feed<T>& feed = feeds[first / BLOCK_K];
      if (first + BLOCK_K == COLUMNS) return feed.template finish<Feed<T>::GROUPS>(problem, boxes);
      // The rest of the tile and its residuals leave registers for one group at a time.
      feeds[first / BLOCK_K + 1].begin(problem, first_token,
                                       min(tile.first_row + first + BLOCK_K, problem.n - BLOCK_K));
#pragma unroll
      for (int group = 0; group < Feed<T>::GROUPS; ++group) feed.template finish<1>(problem, boxes, group);
    }
  }

  INLINE void drain() const {}
};
