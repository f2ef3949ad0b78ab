// Quantizes tokens in K blocks of 1 x 128, for a GEMM that follows in the stream.
//
// A warp takes one K block of 4 tokens. Warps share nothing, so there are no barriers, and they are small enough for an
// SM to hold its full count.
//
// Macros: INPUT, CODE, ALIGNED, ROTATED, WARPS; MX, for MXFP8, whose four exponents take the place of a scale;
// GATED, if as many columns again follow each token, and what is quantized is silu(token) times those.
#include "quantize/arguments.cuh"

extern "C" __global__ __launch_bounds__(WARPS * 32) void quantize_tokens(const __grid_constant__ Quantization work) {
  const u32 job = blockIdx.x * WARPS + threadIdx.x / 32;
  const int row = job / work.k_blocks * TOKENS_PER_WARP + lane_index() / FRAGMENT_LANES, k_block = job % work.k_blocks;
  work.begin();

  TokenFragment<INPUT> fragment;
  fragment.load<ALIGNED>(work.tokens, row, k_block);
  if constexpr (GATED) {
    TokenFragment<INPUT> up;
    up.load<ALIGNED>(work.tokens.at(work.tokens.values + work.tokens.columns), row, k_block);
    auto gated = [&](int i) { return __fdividef(fragment[i], 1.0f + __expf(-fragment[i])) * up[i]; };
    work.finish(fragment.replaced(gated), row, k_block);
  } else {
    work.finish(fragment, row, k_block);
  }
}
