// Quantizes tokens in groups of 1 x 128, for a product that follows in the stream.
//
// A warp takes one group of 4 tokens. Warps share nothing, so there are no barriers, and they are small enough for an
// SM to hold its full count.
//
// Macros: INPUT, CODE, ALIGNED, ROTATED, WARPS; MX, for MXFP8, whose four exponents take the place of a scale;
// GATED, if as many columns again follow each token, and what is quantized is silu(token) times those.
#include "token_codes.cuh"

extern "C" __global__ __launch_bounds__(WARPS * 32) void quantize_tokens(const __grid_constant__ Quantization work) {
  const u32 job = blockIdx.x * WARPS + threadIdx.x / 32;
  const int row = job / work.groups * GROUPS_A_WARP + lane_index() / GROUP_LANES, group = job % work.groups;
  work.begin();

  GroupShare<INPUT> share;
  share.load<ALIGNED>(work.tokens, row, group);
  if constexpr (GATED) {
    GroupShare<INPUT> up;
    up.load<ALIGNED>(work.tokens.at(work.tokens.values + work.tokens.columns), row, group);
    auto gated = [&](int i) { return __fdividef(share[i], 1.0f + __expf(-share[i])) * up[i]; };
    work.finish(share.replaced(gated), row, group);
  } else {
    work.finish(share, row, group);
  }
}
