// Adds tokens to a residual stream, and quantizes the RMS norm of the sum for a GEMM that follows in the stream.
//
// A block takes one token, and holds it in registers: eight lanes for each K block. Nothing is rounded to 16 bits but
// the new residual. Rows are aligned and have no offset.
//
// Macros: INPUT (16 bits), CODE, ROTATED; MX, which is false.
#include "quantize/arguments.cuh"

struct Arguments {
  Quantization work;
  const INPUT* residual;  // with the tokens' stride, as is `sum`
  const INPUT* gains;
  INPUT* sum;
  float epsilon;
};

INLINE float warp_sum(float value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

extern "C" __global__ __launch_bounds__(1024) void quantize_normed(const __grid_constant__ Arguments arguments) {
  __shared__ alignas(4) float squares[32];
  const Quantization& work = arguments.work;
  const Tokens<INPUT>& tokens = work.tokens;
  const int row = blockIdx.x, k_block = threadIdx.x / FRAGMENT_LANES;
  if (row == 0 && threadIdx.x * 16 < tokens.columns) prefetch_line(arguments.gains + threadIdx.x * 16);
  work.begin();

  TokenFragment<INPUT> token, residual, gains;
  token.load<true>(tokens, row, k_block);
  residual.load<true>(tokens.at(arguments.residual), row, k_block);
  gains.load<true>(tokens.at(arguments.gains), 0, k_block);
  const TokenFragment<f32> sum = token.replaced([&](int i) { return token[i] + residual[i]; });

  float own = 0.0f;
#pragma unroll
  for (int i = 0; i < 16; ++i) own = fmaf(sum[i], sum[i], own);
  own = warp_sum(own);
  if (lane_index() == 0) squares[threadIdx.x / 32] = own;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto pair = [&](int i) { return narrow_pair<INPUT>(sum[8 * half + i], sum[8 * half + i + 1]); };
    const int first = k_block * BLOCK_K + sum.column(half);
    if (first >= tokens.columns) continue;
    *reinterpret_cast<uint4*>(arguments.sum + row * tokens.stride + first) = {pair(0), pair(2), pair(4), pair(6)};
  }
  __syncthreads();

  const float total = warp_sum(lane_index() < blockDim.x / 32 ? squares[lane_index()] : 0.0f);
  const float factor = rsqrtf(__fdividef(total, tokens.columns) + arguments.epsilon);
  work.finish(sum.replaced([&](int i) { return sum[i] * factor * gains[i]; }), row, k_block);
}
