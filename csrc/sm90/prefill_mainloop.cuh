// The prefill kernel's main loop, for one consumer warp.
//
// While one warpgroup adds a pass to its totals, the tensor cores have only the other's pass to work on, and they idle
// if the first is late with its next. So everything else that a pass needs happens while the K block's last wgmmas
// run: waiting for the next stage, reading scales and working out descriptors.
//
// A narrow pass is too short to cover the other warpgroup's delay, but it leaves room for a second set of scratch
// registers. With BATCH > 1 a K block therefore starts before the one before it is added. ptxas serialises wgmmas that
// are in flight at the end of a loop, so the overlap ends after each BATCH K blocks.
#pragma once
#include "common/pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/prefill_tile.cuh"

static_assert(BATCH == 1 || PASSES == 1);

struct Mainloop {
  static constexpr int RUNS = SCALE_ROWS == 1 ? 1 : INTERLEAVED ? 2 : WGMMA_N / SCALE_RUN;
  static constexpr int RUN_STEP = INTERLEAVED ? 8 : SCALE_RUN;  // from the first row of one run to that of the next
  static constexpr bool MANY_RUNS = SCALE_ROWS < BLOCK_K && RUNS > 2;
  // The registers cannot hold two passes' scales if each has many runs, so those are read after their pass has started.
  static constexpr bool READS_AHEAD = !MANY_RUNS || PASSES == 1;
  using Sums = Sum<CODE>[WGMMA_N / 2];
  using Scales = float[RUNS][2];  // for this lane's two tokens: their scale, times the weights' if a run shares one

  Shared& shared;
  const int warp, first_peer;
  const u32 zero = warp_uniform(hidden_zero());  // or it is loaded afresh between two wgmmas
  PipelineState<STAGES> pipe;
  int scale_skip;  // scales at the start of a stage that belong to the tile before
  Scales pass_scales[PASSES];
  u32 tokens, weights;

  INLINE void enter_tile(const Tile& tile) { scale_skip = SCALES_ALIGNED ? 0 : tile.first_row / PACKED_ROWS % 4; }

  // `of_token(h)` gives the scale of this lane's token `h` of two.
  template <class OfToken>
  INLINE void join_scales(Scales& scales, const Stage& stage, int pass, OfToken of_token) const {
#pragma unroll
    for (int i = 0; i < 2 * RUNS; ++i) {
      float& scale = scales[i / 2][i % 2];
      scale = of_token(i % 2);
      if (SCALE_ROWS > 1) scale *= stage.weight_scales[scale_skip + (pass * WGMMA_N + i / 2 * RUN_STEP) / PACKED_ROWS];
    }
  }

  INLINE void read_scales(Scales& scales, const Stage& stage, int pass) const {
    join_scales(scales, stage, pass,
                [&](int h) { return stage.token_scales[SCALE_FLOATS * (warp * 16 + lane_index() / 4 + h * 8)]; });
  }

  // Reads the scales of a pass that has started. ptxas would put that between the wgmmas, or after the wait for them,
  // but it moves nothing across a barrier. This one's phase is long complete.
  INLINE void read_scales_now(Scales& scales, Stage& stage, int pass) const {
    stage.full.wait(pipe.phase);
    read_scales(scales, stage, pass);
#pragma unroll
    for (int i = 0; i < 2 * RUNS; ++i) asm volatile("" : "+f"(scales[i / 2][i % 2]));
    if (pass < PASSES - 1) stage.full.wait(pipe.phase);
  }

  // Readies the current stage for all but its last pass.
  INLINE void enter_stage() {
    tokens = describe_tile(shared.tokens[pipe.stage] + warp / 4 * 64 * BLOCK_K);
    weights = describe_tile(shared.weights[pipe.stage]);
    asm volatile("" : "+r"(tokens), "+r"(weights));  // or the compiler works them out at the top of the loop
#pragma unroll
    for (int pass = 0; READS_AHEAD && pass < PASSES - 1; ++pass)
      read_scales(pass_scales[pass], shared.stages[pipe.stage], pass);
  }

  // Reads the scales of the stage's last pass, which has started, and moves on to the next stage if there is `more`.
  INLINE void leave_stage(Scales& scales, bool more) {
    Stage& stage = shared.stages[pipe.stage];
    if (!READS_AHEAD) read_scales_now(scales, stage, PASSES - 1);
    pipe.advance();
    if (more) shared.stages[pipe.stage].full.wait(pipe.phase);
    if (READS_AHEAD) read_scales(scales, stage, PASSES - 1);
    enter_stage();  // unused after the last K block, but inside the branch it costs 3%
  }

  INLINE void start(Sums& sums, int pass) {
    fence_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += 32)
      wgmma(sums, tokens + k / 16, weights + (pass * WGMMA_N * BLOCK_K + k) / 16, k);
    wgmma_commit();
  }

  // Waits for a pass, though not for a LATER one, and adds it to `totals`. After the K block's last, frees the stage.
  template <bool LATER>
  INLINE void finish(Sums& sums, const Scales& scales, int pass, Stage& stage, float* totals) {
    constexpr int AHEAD = 2;  // scales of single rows are read this many 16-column steps before their use
    const float4* row_scales = reinterpret_cast<float4*>(stage.weight_scales + pass * WGMMA_N) + lane_index() % 4;
    float4 own[WGMMA_N / 16];
#pragma unroll
    for (int j = 0; SCALE_ROWS == 1 && j < AHEAD; ++j) own[j] = row_scales[4 * j];
    Reads reads{zero};  // earlier passes have used up theirs
#pragma unroll
    for (int i = 0; i < 2 * RUNS; ++i) {
      if (!MANY_RUNS || i / 2 % 2 == i % 2) reads.add(scales[i / 2][i % 2]);  // half of them still use every read
    }
    if (DIVIDES && pass == PASSES - 1) {  // lane i adds up the squares of the warp's token i
      float& squares = totals[VALUES - pass * WGMMA_N / 2];
      squares += stage.token_scales[SCALE_FLOATS * (warp * 16 + lane_index() % 16) + DIVIDES];
      reads.add(squares);
    }
    wgmma_wait<LATER>();
    fence_registers(sums);
    if (pass == PASSES - 1 && SCALE_ROWS != 1) free_stage(stage, first_peer, reads);
#pragma unroll
    for (int j = 0; j < WGMMA_N / 16; ++j) {
      if (SCALE_ROWS == 1 && j + AHEAD < WGMMA_N / 16) own[j + AHEAD] = row_scales[4 * (j + AHEAD)];
      if (SCALE_ROWS == 1) reads.add(own[j].x);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int run = INTERLEAVED ? i / 4 % RUNS : 16 * j * RUNS / WGMMA_N;
        const float sum = float(sums[8 * j + i]), scale = scales[run][i / 2 % 2];
        float& total = totals[8 * j + i];
        if constexpr (SCALE_ROWS == 1) {
          total = fmaf(sum * scale, i < 4 ? (i % 2 ? own[j].y : own[j].x) : (i % 2 ? own[j].w : own[j].z), total);
        } else {
          total = fmaf(sum, scale, total);
        }
      }
    }
    if (pass == PASSES - 1 && SCALE_ROWS == 1) free_stage(stage, first_peer, reads);
  }

  INLINE void add_k_block(float* totals, bool more) {
    Stage& stage = shared.stages[pipe.stage];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      Sums sums;
      start(sums, pass);
      if (!READS_AHEAD && pass < PASSES - 1) read_scales_now(pass_scales[pass], stage, pass);
      if (pass == PASSES - 1) leave_stage(pass_scales[pass], more);
      finish<false>(sums, pass_scales[pass], pass, stage, totals + pass * WGMMA_N / 2);
    }
  }

  INLINE void add_batch(float* totals, bool more) {
    Sums sums[2];
    start(sums[0], 0);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      Stage& stage = shared.stages[pipe.stage];
      Scales scales;
      leave_stage(scales, more || i + 1 < BATCH);
      if (i + 1 < BATCH) {
        start(sums[(i + 1) % 2], 0);
        finish<true>(sums[i % 2], scales, 0, stage, totals);
      } else {
        finish<false>(sums[i % 2], scales, 0, stage, totals);
      }
    }
  }

  // The tile's first stage must be full.
  INLINE void multiply(float (&totals)[TOTALS], const Problem&, const Tile& tile, int k_blocks) {
    enter_tile(tile);
    enter_stage();
#pragma unroll 1
    for (; BATCH > 1 && k_blocks >= BATCH; k_blocks -= BATCH) add_batch(totals, k_blocks > BATCH);
#pragma unroll 1
    for (; k_blocks > 0; --k_blocks) add_k_block(totals, k_blocks > 1);
  }
};
