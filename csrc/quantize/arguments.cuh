// What the kernels that quantize tokens for a GEMM are told, and how they begin and end.
//
// They leave DRAM nearly idle when the tokens are few, so they also pull the start of the GEMM's weights into L2.
#pragma once
#include "ptx/grid.cuh"
#include "ptx/tma.cuh"
#include "quantize/token_fragment.cuh"

// Defined and true between two grouped GEMMs. The second reads the routing before its own wait.
#ifndef PASSES_ON
#define PASSES_ON false
#endif

struct Span {
  const u8* start;
  i64 bytes;  // a multiple of 16

  // Each block's first warp takes a share.
  INLINE void prefetch() const {
    constexpr i64 CHUNK = 8192;
    for (i64 at = (i64(lane_index()) * gridDim.x + blockIdx.x) * CHUNK; at < bytes; at += 32 * CHUNK * gridDim.x) {
      bulk_prefetch(start + at, min(CHUNK, bytes - at));
    }
  }
};

struct Quantization {
  Tokens<INPUT> tokens;
  u8* codes;      // [rows][K blocks * 128], zero where the grid overhangs the input
  float* scales;  // [K blocks][scale_stride], or one for each token
  Span weights, weight_scales;
  int k_blocks, scale_stride;

  // This lane's token and K block, in a kernel whose warps each take one K block of four tokens.
  INLINE int2 place() const {
    const u32 job = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    return {int(job / k_blocks * TOKENS_PER_WARP + lane_index() / FRAGMENT_LANES), int(job % k_blocks)};
  }

  INLINE void begin() const {
    spread_over_sms();
    if (threadIdx.x < 32) weight_scales.prefetch(), weights.prefetch();
    if (weights.bytes) release_next_kernel();  // a GEMM that prefetches for itself would do so too early
    wait_for_previous_kernel();
    PASSES_ON ? pass_on_to_next_kernel() : release_next_kernel();
  }

  template <class Code, class T>
  static INLINE float encode(const TokenFragment<T>& fragment, uint2 (&made)[2]) {
    return MX ? fragment.quantize_runs(made) : fragment.template quantize<Code>(made);
  }

  INLINE void store_codes(const uint2 (&made)[2], int row, int k_block) const {
    u8* to = codes + (i64(row) * k_blocks + k_block) * BLOCK_K;
#pragma unroll
    for (int half = 0; half < 2; ++half) *reinterpret_cast<uint2*>(to + TokenFragment<u8>::column(half)) = made[half];
  }

  INLINE void store(const uint2 (&made)[2], float scale, int row, int k_block) const {
    store_codes(made, row, k_block);
    if (lane_index() % FRAGMENT_LANES == 0) scales[i64(k_block) * scale_stride + row] = scale;
  }

  template <class T>
  INLINE void finish(const TokenFragment<T>& fragment, int row, int k_block) const {
    uint2 made[2];
    const float scale = encode<CODE>(fragment, made);
    if (row < tokens.rows && k_block < k_blocks) store(made, scale, row, k_block);
  }
};
