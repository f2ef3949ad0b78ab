// The decode kernel's main loop. Each K block is multiplied into scratch registers, and then added to FP32 totals with
// its scales.
#pragma once
#include "common/pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/decode_tile.cuh"

struct Mainloop {
  Shared& shared;
  const int warp;
  PipelineState<STAGES> pipe;
  float2 squares = {};  // if NORMS, of this thread's two tokens

  // Total `i` of one wgmma's BLOCK_M / 2 belongs to token 8 (i / 4) + 2 (lane % 4) + i % 2, in half i / 2 % 2.
  INLINE void add_k_block(float (&totals)[VALUES]) {
    const int lane = lane_index();
    Stage& stage = shared.stages[pipe.stage];
    pipe.stage = warp_uniform(pipe.stage);  // moves the descriptors into uniform registers
    const u32 weights = describe_tile(shared.weights[pipe.stage]);
    const u32 tokens = describe_tile(shared.tokens[pipe.stage]);
    Sum<CODE> sums[WGMMAS][BLOCK_M / 2];
    stage.full.wait(pipe.phase);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += 32) {
#pragma unroll
      for (int w = 0; w < WGMMAS; ++w) wgmma(sums[w], weights + (w * 64 * BLOCK_K + k) / 16, tokens + k / 16, k);
    }
    wgmma_commit();

    float weight_scales[WGMMAS][2];
    float2 token_scales[PARTS];
    Reads reads;
#pragma unroll
    for (int i = 0; i < 2 * WGMMAS; ++i) {
      const int place = scale_place(row_of(warp, i / 2, PACKED_ROWS < 16 ? i % 2 : 0));
      weight_scales[i / 2][i % 2] = SCALE_ROWS ? stage.weight_scales[place] : 1.0f;
      if (SCALE_ROWS) reads.add(weight_scales[i / 2][i % 2]);
    }
#pragma unroll
    for (int j = 0; j < PARTS; ++j) {
      token_scales[j] = reinterpret_cast<float2*>(stage.token_scales)[4 * j + lane % 4];
      reads.add(token_scales[j].x);
    }
    if constexpr (NORMS) {
      const float2 more = reinterpret_cast<float2*>(stage.token_scales + BLOCK_M)[lane % 4];
      squares.x += more.x, squares.y += more.y;
      reads.add(more.x);
    }
    wgmma_wait<0>();
    stage.empty.arrive(reads);

#pragma unroll
    for (int w = 0; w < WGMMAS; ++w) {
      fence_registers(sums[w]);
#pragma unroll
      for (int i = 0; i < BLOCK_M / 2; ++i) {
        const float sum = float(sums[w][i]), of_token = i % 2 ? token_scales[i / 4].y : token_scales[i / 4].x;
        const float of_row = weight_scales[w][i / 2 % 2];
        float& total = totals[w * BLOCK_M / 2 + i];
        // These round as the prefill kernel's do, so that a token's result is the same in any batch.
        total = SCALE_ROWS == 1 ? fmaf(sum * of_token, of_row, total) : fmaf(sum, of_token * of_row, total);
      }
    }
    pipe.advance();
  }
};
