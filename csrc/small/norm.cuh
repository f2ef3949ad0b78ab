// The residual sum and RMS norm of one token, by one block, for a reader that takes 16-bit values.
//
// Macros: INPUT, a 16-bit type; THREADS; NORM_LOADS, the vectors of eight columns that a thread takes of a token.
#pragma once
#include "common/warp.cuh"
#include "quantize/token_fragment.cuh"

constexpr int WARPS = THREADS / 32;

// Its matrices are contiguous, and their rows can be read in vectors.
struct Stream {
  const INPUT *tokens, *residual, *gains;
  INPUT *sum, *normed;
  float epsilon, gain_offset;
  int m, k;
};

// Eight columns. Past the end of a row they repeat its last ones, which takes fewer instructions than zeros would.
INLINE void load_within(u32 (&words)[4], const INPUT* row, int column, int k) {
  const uint4 loaded = *reinterpret_cast<const uint4*>(row + u32(min(column, k - 8)));
  words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
}

// Eight columns of a token and of what its norm needs.
struct NormInputs {
  u32 token[4], residual[4], gains[4];

  // The token's row begins at `start`.
  INLINE void load(const Stream& stream, i64 start, int column) {
    load_within(token, stream.tokens + start, column, stream.k);
    load_within(residual, stream.residual + start, column, stream.k);
    load_within(gains, stream.gains, column, stream.k);
  }

  INLINE float sum(int i) const { return widen_element<INPUT>(token, i) + widen_element<INPUT>(residual, i); }
  INLINE float gain(const Stream& stream, int i) const { return widen_element<INPUT>(gains, i) + stream.gain_offset; }

  INLINE float squares() const {
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(sum(i), sum(i), squares);
    return squares;
  }
};

INLINE void add_and_norm(const Stream& stream, i64 row) {
  __shared__ alignas(16) float partial_squares[WARPS];
  auto column = [](int vector) { return int(8 * (vector * THREADS + threadIdx.x)); };
  NormInputs inputs[NORM_LOADS];
#pragma unroll
  for (int v = 0; v < NORM_LOADS; ++v) inputs[v].load(stream, row * stream.k, column(v));
  // ptxas would otherwise load the gains only once the token has arrived, which costs a second trip to L2.
  u32 zero = 0;
#pragma unroll
  for (int v = 0; v < NORM_LOADS; ++v) zero |= inputs[v].gains[0] & hidden_zero();
  float squares = __uint_as_float(zero);
#pragma unroll
  for (int v = 0; v < NORM_LOADS; ++v) {
    if (column(v) >= stream.k) break;
    squares += inputs[v].squares();
    store_vector<8>(stream.sum + row * stream.k + column(v), [&](int i) { return inputs[v].sum(i); });
  }
  squares = sum_across_lanes(squares);
  if (lane_index() == 0) partial_squares[threadIdx.x / 32] = squares;
  __syncthreads();

  squares = 0.0f;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) squares += partial_squares[warp];
  const float factor = inverse_rms(squares, stream.k, stream.epsilon);
#pragma unroll
  for (int v = 0; v < NORM_LOADS; ++v) {
    auto normed = [&](int i) { return inputs[v].sum(i) * factor * inputs[v].gain(stream, i); };
    if (column(v) < stream.k) store_vector<8>(stream.normed + row * stream.k + column(v), normed);
  }
}
