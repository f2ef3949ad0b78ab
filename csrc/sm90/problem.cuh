// What both Hopper products are told, and how they read the packed weight.
//
// Macros: INPUT, CODE, OUTPUT, BIAS (types); ACCUMULATE; SCALE_ROWS, the weight rows that share a scale (1 or 128);
// FACTORS, if the scales are followed by one more for each row, which serves all its groups.
#pragma once
#include "ptx/tma.cuh"
#include "common/pipeline.cuh"
#include "quantize/token_fragment.cuh"

// Weight rows that one packed scale serves. A block's scale is repeated so that tiles of any width find their own.
constexpr int PACKED_ROWS = SCALE_ROWS == 1 ? 1 : 16;

// Where a row's scale is packed. Scales of single rows are ordered so that the four columns in each 16 of a wgmma
// result that one lane holds lie side by side.
INLINE int scale_place(int row) {
  return SCALE_ROWS == 1 ? (row & ~14) | (row & 6) << 1 | (row & 8) >> 2 : u32(row) / PACKED_ROWS;
}

// Packed codes are [whole group][n][128 bytes, swizzled], so any run of rows of one group is a single plain copy that
// lands as the tensor cores read it. A last, short group follows as a row-major matrix, which `tail` describes.
// Packed scales are [group][weight_scale_stride], a multiple of 16 bytes.
struct Problem {
  TensorMap tail;
  Tokens<INPUT> tokens;
  const float* token_scales;  // only with tokens that are already codes
  i64 token_scale_row_stride, token_scale_k_stride;
  const u8* weights;
  const float* weight_scales;
  const BIAS* bias;
  OUTPUT* out;  // [tokens.rows][n]
  int n, k_blocks, whole_k_blocks;
  int prefetch_k_blocks;  // how many of its groups a block pulls into L2 while the previous kernel finishes
  int band;             // the prefill kernel walks this many rows of tiles side by side
  int weight_scale_stride;

  INLINE const u8* weights_at(int k_block, int row) const { return weights + (i64(k_block) * n + row) * BLOCK_K; }

  INLINE const float* weight_scales_at(int k_block, int place) const {
    return weight_scales + i64(k_block) * weight_scale_stride + place;
  }

  INLINE u32 weight_scale_bytes(int place, int count) const { return 4 * max(0, min(count, weight_scale_stride - place)); }

  INLINE const float* token_scale_at(int k_block, int row) const {
    return token_scales + k_block * token_scale_k_stride + min(row, tokens.rows - 1) * token_scale_row_stride;
  }

  // A plain copy brings only these. A tile's rows past the end keep whatever shared memory held.
  INLINE int rows_within(int first, int count) const { return max(0, min(count, n - first)); }

  // A warp prefetches these rows of groups `group`, `group + step`, and so on.
  INLINE void prefetch_weights(int k_block, int step, int first, int count) const {
    const int end = min(whole_k_blocks, k_block + prefetch_k_blocks * step);
    for (k_block += lane_index() * step; k_block < end && first < n; k_block += 32 * step) {
      for (int row = 0; row < rows_within(first, count); row += 32 * PACKED_ROWS) prefetch_line(weight_scales_at(k_block, (first + row) / PACKED_ROWS));
      bulk_prefetch(weights_at(k_block, first), rows_within(first, count) * BLOCK_K);
    }
  }

  // These go on for a tile's width past the last row.
  INLINE const float* factors() const { return weight_scales_at(k_blocks, 0); }

  INLINE float bias_at(int column) const {
    return [&](auto* values) {
      if constexpr (same<BIAS, none>) {
        return 0.0f;
      } else {
        return widen(values[min(column, n - 1)]);
      }
    }(bias);
  }

  INLINE void store(int row, int column, float value) const {
    if (row >= tokens.rows || column >= n) return;
    OUTPUT* to = out + i64(row) * n + column;
    *to = narrow<OUTPUT>(ACCUMULATE ? widen(*to) + value : value);
  }
};

constexpr bool HAS_BIAS = !same<BIAS, none>;

// What is stored of a sum.
INLINE float finished(float sum, float factor, float bias) {
  if constexpr (FACTORS) sum *= factor;
  return HAS_BIAS ? sum + bias : sum;
}

static_assert(SCALE_ROWS == 1 || SCALE_ROWS == BLOCK_K);
static_assert(!ACCUMULATE || same<OUTPUT, f32>);
