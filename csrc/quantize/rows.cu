// Quantizes tokens where that takes a whole token at once: for an RMS norm, or to give the token a single scale.
//
// Whole warps of one block hold a token in registers: eight lanes for every FRAGMENTS K blocks. Narrow tokens share a
// block, since only a few blocks fit beside a GEMM. Nothing that is quantized has been rounded to 16 bits on the way.
// Rows have no offset.
//
// Macros: INPUT, CODE, ALIGNED, ROTATED, FRAGMENTS; PER_TOKEN, for one scale in place of one for each K block; NORMED,
// to add the tokens to a residual stream and quantize the norm of the sum, which needs aligned rows of 16 bits; those
// of common/activation.cuh, without parameters; MX, which is false.
#include "common/activation.cuh"
#include "quantize/arguments.cuh"

struct Arguments {
  Quantization work;
  const INPUT* second;  // the residual, or the values that a gate multiplies; laid out like the tokens
  const INPUT* gains;
  INPUT *sum, *normed;  // laid out like the tokens; the second may be null
  float epsilon, gain_offset;
  int token_warps, block_tokens;

  INLINE int own_token() const { return threadIdx.x / 32 / token_warps; }  // within the block
};

static_assert(!NORMED || FRAGMENTS == 1);

// Combines one value of each of a token's threads, in a fixed order. `combine` must give the same for zero as for no
// value.
template <class Combine>
INLINE float across_token(const Arguments& arguments, float value, float (&partials)[32], Combine combine) {
  auto across_warp = [&](float own) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) own = combine(own, __shfl_xor_sync(~0u, own, step));
    return own;
  };
  value = across_warp(value);
  if (lane_index() == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  const int first = arguments.own_token() * arguments.token_warps;
  return across_warp(lane_index() < arguments.token_warps ? partials[first + lane_index()] : 0.0f);
}

template <class T>
INLINE TokenFragment<f32> add_and_norm(const Arguments& arguments, const TokenFragment<T>& token,
                                       const TokenFragment<T>& residual, int row, int k_block) {
  __shared__ alignas(4) float squares[32];
  const Tokens<T>& tokens = arguments.work.tokens;
  TokenFragment<T> gains;
  gains.template load<true>(tokens.at(arguments.gains), 0, k_block);
  const TokenFragment<f32> sum = token.replaced([&](int i) { return token[i] + residual[i]; });
  sum.store(arguments.sum, tokens, row, k_block);

  const float total = across_token(arguments, sum.squares(), squares, [](float a, float b) { return a + b; });
  const float factor = inverse_rms(total, tokens.columns, arguments.epsilon);
  const auto normed = sum.replaced([&](int i) { return sum[i] * factor * (gains[i] + arguments.gain_offset); });
  if (arguments.normed) normed.store(arguments.normed, tokens, row, k_block);
  return normed;
}

// What is quantized, after the step that comes before.
template <class T>
INLINE TokenFragment<f32> stepped(const Arguments& arguments, const TokenFragment<T>& token,
                                  const TokenFragment<T>& second, int row, int k_block) {
  if constexpr (NORMED && sizeof(T) == 2) {
    return add_and_norm(arguments, token, second, row, k_block);
  } else {
    return token.replaced([&](int i) { return Activation{}(token[i], GATED ? second[i] : 0.0f); });
  }
}

extern "C" __global__ __launch_bounds__(1024) void quantize_rows(const __grid_constant__ Arguments arguments) {
  const Quantization& work = arguments.work;
  const Tokens<INPUT>& tokens = work.tokens;
  const int row = blockIdx.x * arguments.block_tokens + arguments.own_token();
  const u32 threads = 32 * arguments.token_warps, thread = threadIdx.x - arguments.own_token() * threads;
  auto k_block = [&](int f) { return int((f * threads + thread) / FRAGMENT_LANES); };
  if (NORMED && row == 0 && thread * 16 < tokens.columns) prefetch_line(arguments.gains + thread * 16);
  work.begin();

  TokenFragment<INPUT> token[FRAGMENTS], second[FRAGMENTS];
#pragma unroll
  for (int f = 0; f < FRAGMENTS; ++f) {
    token[f].load<ALIGNED>(tokens, row, k_block(f));
    if constexpr (NORMED || GATED) second[f].load<ALIGNED>(tokens.at(arguments.second), row, k_block(f));
  }

  float values[FRAGMENTS][16], maximum = 0.0f;
#pragma unroll
  for (int f = 0; f < FRAGMENTS; ++f) {
    const TokenFragment<f32> fragment = stepped(arguments, token[f], second[f], row, k_block(f));
    if constexpr (PER_TOKEN) {
      maximum = max_or_nan(maximum, fragment.measure<ALIGNED>(values[f]));
    } else {
      work.finish(fragment, row, k_block(f));
    }
  }

  if constexpr (PER_TOKEN) {
    __shared__ alignas(4) float maxima[32];
    maximum = across_token(arguments, maximum, maxima, [](float a, float b) { return max_or_nan(a, b); });
    const float scale = scale_for<CODE>(maximum), r = reciprocal(scale);
    if (row >= tokens.rows) return;
    if (thread == 0) work.scales[row] = scale;
#pragma unroll
    for (int f = 0; f < FRAGMENTS; ++f) {
      const uint2 made[2] = {narrow_eight<CODE>(values[f], r), narrow_eight<CODE>(values[f] + 8, r)};
      if (k_block(f) < work.k_blocks) work.store_codes(made, row, k_block(f));
    }
  }
}
