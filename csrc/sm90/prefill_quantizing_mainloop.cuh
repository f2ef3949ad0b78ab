// The prefill kernel's main loop for tokens of 16 bits, for one consumer warp.
//
// The warp quantizes its 16 tokens of each K block into the registers from which wgmma takes them, bit for bit as a
// quantizer would. No codes pass through memory, but each tile repeats the work for its tokens.
//
// Quantizing the next K block between this one's wgmmas is no faster, so the two simply take turns.
#pragma once
#include "ptx/wgmma_rs.cuh"
#include "sm90/prefill_mainloop.cuh"

template <class T>
struct QuantizingMainloop : Mainloop {
  static constexpr int STEPS = BLOCK_K / 32, FOURS = BLOCK_K / 16;  // a lane holds four of each 16 values of a token
  using Four = Vector<u32, 2>;

  struct Codes {
    u32 words[STEPS][4];
    float scales[2];  // of this lane's two tokens
  };

  // The swizzle would put two neighbouring tokens' reads into the same banks. So odd tokens start in the middle of each
  // panel, and their codes change places afterwards.
  const bool odd = lane_index() / 4 % 2;
  const u32 own_byte = kept(swizzle((16 * warp + lane_index() / 4) * BLOCK_K + 64 * odd + lane_index() % 4 * 8));

  // Reads this lane's values of its token `h`. Returns the largest magnitudes of the even and of the odd ones.
  INLINE u32 read(Four (&fours)[FOURS], int h) const {
    const u32 address = shared_address(shared.tokens[pipe.stage * PANELS]) + own_byte;
    Four largest;
#pragma unroll
    for (int j = 0; j < FOURS; ++j) {
      const u8* in_first_panel = static_cast<const u8*>(__cvta_shared_to_generic(address ^ j % 4 * 32));
      fours[j] = *reinterpret_cast<const Four*>(in_first_panel + (j / 4 * BLOCK_M + 8 * h) * BLOCK_K);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        largest.values[i] = j ? larger_magnitudes<T>(largest.values[i], fours[j].values[i]) : fours[j].values[i];
    }
    return larger_magnitudes<T>(largest.values[0], largest.values[1]);
  }

  INLINE Codes quantize() const {
    Four fours[2][FOURS];
    const u32 upper = read(fours[0], 0), lower = read(fours[1], 1);
    u32 maxima = larger_magnitudes<T>(__byte_perm(upper, lower, 0x5410), __byte_perm(upper, lower, 0x7632));
#pragma unroll
    for (int step = 1; step < 4; step *= 2) maxima = larger_magnitudes<T>(maxima, __shfl_xor_sync(~0u, maxima, step));

    Codes codes;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      codes.scales[h] = scale_for<CODE>(max_or_nan(SMALLEST_MAXIMUM, fabsf(widen_element<T>(&maxima, h))));
      const float r = reciprocal(codes.scales[h]);
      u32 made[FOURS];
#pragma unroll
      for (int j = 0; j < FOURS; ++j) {
        auto value = [&](int i) { return widen_element<T>(fours[h][j].values, i) * r; };
        made[j] = narrow_codes<CODE>(value(0), value(1), value(2), value(3));
      }
#pragma unroll
      for (int j = 0; j < FOURS; ++j) codes.words[j / 2][j % 2 * 2 + h] = odd ? made[j ^ 2] : made[j];
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) fence_registers(codes.words[step]);
    return codes;
  }

  INLINE void add_k_block(float* totals, bool more) {
    Stage& stage = shared.stages[pipe.stage];
    const Codes codes = quantize();
    weights = describe_tile(shared.weights[pipe.stage]);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      Sums sums;
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < BLOCK_K; k += 32)
        wgmma<CODE>(Width<WGMMA_N>{}, sums, codes.words[k / 32], weights + (pass * WGMMA_N * BLOCK_K + k) / 16, k);
      wgmma_commit();
      Scales scales;
      join_scales(scales, stage, pass, [&](int h) { return codes.scales[h]; });
      if (pass == PASSES - 1) {
        pipe.advance();
        if (more) shared.stages[pipe.stage].full.wait(pipe.phase);
      }
      finish<false>(sums, scales, pass, stage, totals + pass * WGMMA_N / 2);
    }
  }

  // The tile's first stage must be full.
  INLINE void multiply(float (&totals)[TOTALS], const Problem&, const Tile& tile, int k_blocks) {
    enter_tile(tile);
#pragma unroll 1
    for (; k_blocks > 0; --k_blocks) add_k_block(totals, k_blocks > 1);
  }
};
