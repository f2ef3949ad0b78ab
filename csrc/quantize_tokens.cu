// Quantizes tokens in groups of 1 x 128, for a product that follows in the stream.
//
// A warp takes one group of 4 tokens. Warps share nothing, so there are no barriers, and they are small enough for an
// SM to hold its full count. This kernel leaves DRAM nearly idle when the tokens are few, so it also pulls the start
// of the product's weights into L2.
//
// Macros: INPUT, CODE, ALIGNED, ROTATED, WARPS; MX, for MXFP8, whose four exponents take the place of a scale.
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "token_group.cuh"

struct Span {
  const u8* start;
  i64 bytes;  // a multiple of 16
};

struct Arguments {
  Tokens<INPUT> tokens;
  u8* codes;      // [rows][groups * 128], zero where the grid overhangs the input
  float* scales;  // [groups][scale_stride]
  Span prefetch[2];
  int groups, scale_stride;
};

INLINE void prefetch(Span span) {
  constexpr int CHUNK = 8192;
  for (i64 at = (i64(lane_index()) * gridDim.x + blockIdx.x) * CHUNK; at < span.bytes; at += 32ll * gridDim.x * CHUNK) {
    prefetch_bytes(span.start + at, min(i64(CHUNK), span.bytes - at));
  }
}

extern "C" __global__ __launch_bounds__(WARPS * 32) void quantize_tokens(const __grid_constant__ Arguments arguments) {
  const Tokens<INPUT>& tokens = arguments.tokens;
  const int groups = arguments.groups;
  const u32 job = blockIdx.x * WARPS + threadIdx.x / 32;
  const int row = job / groups * GROUPS_A_WARP + lane_index() / GROUP_LANES, group = job % groups;

  if (threadIdx.x < 32) {
    prefetch(arguments.prefetch[1]);
    prefetch(arguments.prefetch[0]);
  }
  wait_for_previous_kernel();
  release_next_kernel();

  GroupShare<INPUT> share;
  share.load<ALIGNED>(tokens, row, group);
  uint2 codes[2];
  const float scale = MX ? share.quantize_runs(codes) : share.quantize<CODE>(codes);
  if (row >= tokens.rows) return;
  u8* to = arguments.codes + (i64(row) * groups + group) * GROUP;
#pragma unroll
  for (int half = 0; half < 2; ++half) *reinterpret_cast<uint2*>(to + share.column(half)) = codes[half];
  if (lane_index() % GROUP_LANES == 0) arguments.scales[i64(group) * arguments.scale_stride + row] = scale;
}
