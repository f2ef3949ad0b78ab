// How a warpgroup's 64 weight rows reach the tensor cores in the swapped kernel.
//
// `enter` readies a stage. `multiply` starts and commits the wgmmas of one K block for N tokens, whose descriptor it is
// given. The FIRST call for a stage must come after all wgmmas of the stage before have finished, if they read
// registers.
#pragma once
#include "ptx/wgmma_rs.cuh"
#include "ptx/widen.cuh"
#include "sm90/swapped_tile.cuh"

// This lane's weight row `h` of two, within the tile.
INLINE int own_row(int warp, int h) { return 16 * warp + 8 * h + lane_index() / 4; }

// Against tokens that are codes, wgmma reads the weights where they lie.
template <class T>
struct CodedWeights {
  const int warp;
  u32 descriptor;

  INLINE void enter(const Shared& shared, int stage) {
    descriptor = describe_tile(shared.codes[stage].weights + warp / 4 * 64 * BLOCK_K);
    asm volatile("" : "+r"(descriptor));  // or the compiler works it out between two wgmmas
  }

  template <int N, bool FIRST>
  INLINE void multiply(Sum<T>* sums, u32 tokens, bool adds) const {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += 32) wgmma(Width<N>{}, sums, descriptor + k / 16, tokens + k / 16, adds || k);
    wgmma_commit();
  }
};

// Against 16-bit tokens, the codes are widened in registers. A warp waits until its wgmma has taken those, so each step
// widens the next one's codes, and reads those of the one after, while its own wgmma runs.
template <class T>
struct WidenedWeights {
  static constexpr int STEPS = BLOCK_K / 16;

  const int warp;
  const u32 own_byte = kept(swizzle(own_row(warp, 0) * BLOCK_K + lane_index() % 4 * 2));
  u32 address, pairs[STEPS][4], words[STEPS][4], first_words[4];
  Vector<u32, 1 + MX> scales[2];

  // A lane's neighbouring values come from two bytes, and ldmatrix would give it four.
  INLINE void read(int step) {
    const u16* chunk = static_cast<const u16*>(__cvta_shared_to_generic(address ^ 16 * step));
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[step][i] = chunk[i / 2 * 4 + i % 2 * 4 * BLOCK_K];
  }

  // MXFP8's scales are powers of two, so their products are exact.
  INLINE void widen(u32 (&to)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      to[i] = widen_codes<CODE, T>(pairs[step][i], 0);
      const u32 scale = __byte_perm(scales[i % 2].values[MX * step / 4], 0, step / 2 % 2 ? 0x3232 : 0x1010);
      if constexpr (MX) to[i] = fma_pair<T>(to[i], scale, 0x80008000);
    }
    fence_registers(to);
  }

  INLINE void enter(const Shared& shared, int stage) {
    address = shared_address(shared.codes[stage].weights) + own_byte;
#pragma unroll
    for (int h = 0; MX && h < 2; ++h) scales[h] = shared.stages[stage].row_scales[own_row(warp, h)];
    wgmma_wait<STEPS - 1>();  // the compiler gives `first_words` the registers that the last first step is reading
    read(0), read(1);
    widen(first_words, 0);
  }

  template <int N, bool FIRST>
  INLINE void multiply(float* sums, u32 tokens, bool adds) {
#pragma unroll
    for (int i = 0; FIRST && i < 4; ++i) words[0][i] = first_words[i];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (FIRST && step + 2 < STEPS) read(step + 2);
      if (FIRST || step == 0) fence_registers(words[step]), wgmma_fence();
      const u32 byte = step / 4 * BLOCK_M * BLOCK_K + step % 4 * 32;
      wgmma<T>(Width<N>{}, sums, words[step], tokens + byte / 16, adds || step);
      wgmma_commit();
      if (FIRST && step + 1 < STEPS) widen(words[step + 1], step + 1);
    }
  }
};
