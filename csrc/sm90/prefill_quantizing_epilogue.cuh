// An epilogue for the first GEMM of an MLP. It applies the activation and quantizes the result as the second GEMM's
// input, so that the 16-bit intermediate never reaches memory.
//
// With a gate, the weight rows alternate between eight of the gate and the same eight of the up projection, or with
// HALVES between 128 of each. A thread then holds both values of each pair, and 256 weight rows give one K block of the
// output.
#pragma once
#include "quantize/token_fragment.cuh"
#include "sm90/prefill_epilogue.cuh"

struct QuantizingEpilogue {
  static constexpr int BYTES = 16 * BLOCK_K, ROWS_PER_VALUE = GATED ? 2 : 1;
  u32 staging;

  template <int COLUMNS>
  INLINE void store(const Problem& problem, const TensorMap&, const Tile& tile, int first_token, float* values,
                    IdleStages) const {
    constexpr int SPAN = ROWS_PER_VALUE * BLOCK_K;
    static_assert((HALVES ? COLUMNS == SPAN : COLUMNS % SPAN == 0) || !ACTIVATES);
#pragma unroll
    for (int column = 0; column < COLUMNS; column += SPAN) {
      if (tile.first_row + column < problem.n) store_k_block(problem, tile, first_token, values + column / 2, column);
    }
  }

  INLINE void store_k_block(const Problem& problem, const Tile& tile, int first_token, float* values, int first) const {
    const Experts& experts = problem.experts;
    const int lane = lane_index(), rows = problem.n - tile.first_row - first;
#pragma unroll
    for (int column = 0; column < ROWS_PER_VALUE * BLOCK_K; column += 16) {
      finish_columns<ROWS_PER_VALUE * BLOCK_K>(problem, tile, values + column / 2, first + column);
    }

    // Result [h][2j + e] belongs to token lane / 4 + 8h, and to column 8j + 2 (lane % 4) + e.
    float results[2][32], maxima[2] = {SMALLEST_MAXIMUM, SMALLEST_MAXIMUM};
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const int j = i / 4, h = i / 2 % 2;
      const float* pair = values + 4 * (HALVES ? 1 : ROWS_PER_VALUE) * j + i % 4;
      const float activated = experts.activation(pair[0], pair[HALVES ? 64 : GATED ? 4 : 0]);
      const float result = results[h][2 * j + i % 2] = HALVES || 8 * ROWS_PER_VALUE * j < rows ? activated : 0.0f;
      maxima[h] = max_or_nan(maxima[h], fabsf(result));
    }

    const int k_block = (tile.first_row + first) / (ROWS_PER_VALUE * BLOCK_K);
    u8* buffer = static_cast<u8*>(__cvta_shared_to_generic(staging));
    __syncwarp();  // the buffer's last contents have been read
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float scale = scale_for<CODE>(max_across_lanes<4>(maxima[h])), r = reciprocal(scale);
      const int row = lane / 4 + 8 * h;
      if (lane % 4 == 0 && first_token + row < tile.end_token) {
        experts.out_scales[i64(k_block) * experts.out_scale_stride + first_token + row] = scale;
      }
#pragma unroll
      for (int chunk = 0; chunk < 8; ++chunk) {
        const float* v = results[h] + 4 * chunk;
        const u32 codes = narrow_codes<CODE>(v[0] * r, v[1] * r, v[2] * r, v[3] * r);
        u16* to = reinterpret_cast<u16*>(buffer + swizzle(row * BLOCK_K + 16 * chunk + lane % 4 * 2));
        to[0] = codes, to[4] = codes >> 16;
      }
    }
    const i64 stride = ceil_div(problem.n, ROWS_PER_VALUE * BLOCK_K) * BLOCK_K;
    u8* to = reinterpret_cast<u8*>(problem.out) + first_token * stride + k_block * BLOCK_K;
    __syncwarp();
    copy_box(staging, to, stride, tile.end_token - first_token, BLOCK_K);
  }

  INLINE void drain() const {}
};
