// Counts the clocks that one SM's tensor cores need for a burst of mma.sync, in each type of operand.
//
// The grid is one block. It takes all of its SM's shared memory, so no other program's block runs beside it. Counting
// clocks makes the result independent of the clock rate, and the fastest burst is one that nothing preempted.
#include "ptx/mma.cuh"

struct Arguments {
  u32* clocks;  // for INT8, BF16 and FP8; a chip without FP8 leaves the last alone
  u32 zero;     // the operands, which the compiler must not know
};

constexpr int BURSTS = 32;

template <class Operand, class Sum>
INLINE u32 fastest_burst(u32 zero) {
  const u32 a[4] = {zero, zero, zero, zero}, b[2] = {zero, zero};
  u32 fastest = ~0u;
  Sum sums[CHAINS][4];  // independent, so that no instruction waits for the one before
#pragma unroll
  for (int i = 0; i < 4 * CHAINS; ++i) sums[i / 4][i % 4] = Sum(zero >> i);
#pragma unroll 1
  for (int burst = 0; burst < BURSTS; ++burst) {
    const u32 start = clock();
    __syncthreads();
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
      for (int chain = 0; chain < CHAINS; ++chain) mma<Operand>(sums[chain], a, b);
    }
    Sum total = 0;
#pragma unroll
    for (int chain = 0; chain < CHAINS; ++chain) total += sums[chain][0];
    // The vote needs every warp's last results, and the clock is read only after the vote.
    if (!__syncthreads_or(total != 0)) fastest = min(fastest, u32(clock()) - start);
  }
  return fastest;
}

extern "C" __global__ void __launch_bounds__(THREADS) probe_mma(const Arguments arguments) {
  const auto record = [&](int place, u32 clocks) {
    if (threadIdx.x == 0) arguments.clocks[place] = clocks;
  };
  record(0, fastest_burst<s8, int>(arguments.zero));
  record(1, fastest_burst<bf16, float>(arguments.zero));
#if __CUDA_ARCH__ >= 890
  record(2, fastest_burst<e4m3, float>(arguments.zero));
#endif
}
