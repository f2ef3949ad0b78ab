// The swapped kernel's main loops, for one consumer warp. They are templates over the source of the weights, which
// swapped_weights.cuh has.
//
// Total 8j + i belongs to token 16j + 8 (i / 4) + 2 (lane % 4) + i % 2, and to the lane's row i / 2 % 2.
#pragma once
#include "common/pipeline.cuh"
#include "sm90/swapped_weights.cuh"

// A consumer's view of the pipeline.
template <class Weights>
struct Consumer {
  using Sixteen = Vector<float, 4>;  // a lane's scales of that many tokens

  Shared& shared;
  const int warp;
  const u32 zero = warp_uniform(hidden_zero());  // or it is loaded afresh between two wgmmas
  const u32 own_scales = kept(lane_index() % 4 * 4);
  Weights weights{warp};
  PipelineState<STAGES> pipe;
  u32 tokens;
  int rank;  // of the block that this lane tells of a free stage, or negative

  // With multicast both blocks of a pair fill a stage, so both are told. A block that fills its own is told twice.
  INLINE void begin(const Share& share) {
    rank = kept(lane_index() >= MULTICAST ? -1 : share.is_split() ? share.first_k_block : lane_index());
    enter_stage();
  }

  INLINE void enter_stage() {
    shared.stages[pipe.stage].full.wait(pipe.phase);
    tokens = describe_tile(shared.codes[pipe.stage].tokens);
    asm volatile("" : "+r"(tokens));  // or the compiler works it out between two wgmmas
    weights.enter(shared, pipe.stage);
  }

  INLINE void free_stage(Stage& stage, Reads reads) const {
    __syncwarp();
    if (rank >= 0) MULTICAST > 1 ? stage.empty.arrive_at(rank, reads) : stage.empty.arrive(reads);
  }

  template <int PASS>
  INLINE void start(Sum<INPUT>* sums, bool adds) {
    weights.template multiply<PASS_TOKENS, PASS == 0>(sums, tokens + PASS * PASS_TOKENS * BLOCK_K / 16, adds);
  }

  INLINE Sixteen read_scales(const Stage& stage, int first_token) const {
    return *reinterpret_cast<const Sixteen*>(stage.token_scales + first_token + own_scales);
  }

  static INLINE float scale_of(const Sixteen& scales, int i) { return scales.values[i / 4 % 2 * 2 + i % 2]; }
};

// Each pass multiplies some of the tile's tokens into scratch registers, which are then scaled and added to FP32 totals
// while the tensor cores serve another warpgroup. All else that it needs happens while its wgmmas run.
template <class Weights>
struct PromotingLoop : Consumer<Weights> {
  using Base = Consumer<Weights>;
  static constexpr int OWN_ROW_SCALES = SCALE_ROWS == 1 ? 2 : 1;
  static constexpr int AHEAD = 3;  // tokens' scales are read this many sixteens before their use
  using Sums = Sum<INPUT>[PASS_TOKENS / 2];

  float row_scales[OWN_ROW_SCALES];
  typename Base::Sixteen token_scales[PASS_TOKENS / 16];

  template <int PASS>
  INLINE void promote(float* totals, const Sums& sums, const Stage& stage, Reads& reads) {
#pragma unroll
    for (int j = 0; j < PASS_TOKENS / 16; ++j) {
      const int ahead = j + AHEAD;
      if (TOKEN_SCALES && ahead < PASS_TOKENS / 16)
        token_scales[ahead] = this->read_scales(stage, PASS * PASS_TOKENS + 16 * ahead);
      if (TOKEN_SCALES && PASS == PASSES - 1) reads.add(token_scales[j].values[0]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float sum = float(sums[8 * j + i]), of_row = row_scales[i / 2 % OWN_ROW_SCALES];
        float& total = totals[PASS * PASS_TOKENS / 2 + 8 * j + i];
        if constexpr (TOKEN_SCALES) {
          total = fmaf(sum * of_row, Base::scale_of(token_scales[j], i), total);
        } else {
          total = fmaf(sum, of_row, total);
        }
      }
    }
  }

  // Runs this pass and the later ones. The last also moves on to the next stage, if there is `more`.
  template <int PASS>
  INLINE void run_passes(float* totals, Sums& sums, Stage& stage, Reads& reads, bool more) {
    fence_registers(sums);
    this->template start<PASS>(sums, false);
#pragma unroll
    for (int h = 0; PASS == 0 && h < OWN_ROW_SCALES; ++h) {
      reads.add(row_scales[h] = __uint_as_float(stage.row_scales[own_row(this->warp, h) / SCALE_RUN].values[0]));
    }
#pragma unroll
    for (int j = 0; TOKEN_SCALES && j < min_of(AHEAD, PASS_TOKENS / 16); ++j) {
      token_scales[j] = this->read_scales(stage, PASS * PASS_TOKENS + 16 * j);
    }
    if constexpr (PASS == PASSES - 1) {
      this->pipe.advance();
      if (more) this->enter_stage();
    }
    wgmma_wait<0>();
    fence_registers(sums);
    promote<PASS>(totals, sums, stage, reads);
    if constexpr (PASS < PASSES - 1) run_passes<PASS + 1>(totals, sums, stage, reads, more);
  }

  INLINE void multiply(float (&totals)[VALUES], const Share& share) {
    this->begin(share);
    int k_blocks = share.k_blocks;
#pragma unroll 1
    do {
      Stage& stage = this->shared.stages[this->pipe.stage];
      Sums sums;
      Reads reads{this->zero};
      run_passes<0>(totals, sums, stage, reads, --k_blocks > 0);
      this->free_stage(stage, reads);
    } while (k_blocks > 0);
  }
};

// Nothing is scaled between K blocks, so the sums stay in place. Tokens that have one scale get it at the end.
template <class Weights>
struct UnscaledLoop : Consumer<Weights> {
  // Weights in registers must outlive their wgmmas, so only those in shared memory let two K blocks overlap.
  static constexpr int OVERLAP = !WIDENED;

  INLINE void multiply(float (&totals)[VALUES], const Share& share) {
    Sum<INPUT> sums[VALUES] = {};
    int stage, previous = -1;
    Reads reads{this->zero};
    this->begin(share);
    int k_blocks = share.k_blocks;
#pragma unroll 1
    do {
      stage = this->pipe.stage;
      fence_registers(sums);
      this->template start<0>(sums, true);
      this->pipe.advance();
      if (--k_blocks > 0 && !OVERLAP) this->enter_stage();
      wgmma_wait<OVERLAP>();
      if (!OVERLAP) fence_registers(sums);
      if (!OVERLAP || previous >= 0) this->free_stage(this->shared.stages[OVERLAP ? previous : stage], reads);
      if (k_blocks > 0 && OVERLAP) this->enter_stage();
      previous = stage;
    } while (k_blocks > 0);
    Stage& last = this->shared.stages[stage];
    if (OVERLAP) wgmma_wait<0>(), fence_registers(sums);
#pragma unroll
    for (int i = 0; i < VALUES; ++i) {
      const float scale = UNSCALED ? this->scale_of(this->read_scales(last, i / 8 * 16), i) : 1.0f;
      if (UNSCALED && i % 8 == 0) reads.add(scale);
      totals[i] = UNSCALED ? float(sums[i]) * scale : float(sums[i]);
    }
    if (OVERLAP) this->free_stage(last, reads);
  }
};

using Weights = Conditional<WIDENED, WidenedWeights<INPUT>, CodedWeights<INPUT>>;
using Mainloop = Conditional<PROMOTES, PromotingLoop<Weights>, UnscaledLoop<Weights>>;
