// Adds up each token's slots, times the router's weights, in the router's order. A thread takes eight columns.
//
// Macro: OUTPUT, the type of the slots and of their sum.
#include "ptx/convert.cuh"
#include "ptx/grid.cuh"
#include "quantize/load_eight.cuh"

struct Arguments {
  const OUTPUT* slots;  // [positions][width]
  const int* position_of;
  const float* weights;
  OUTPUT* out;  // [tokens][width]
  int width;    // a multiple of 8
  int top_k;
};

extern "C" __global__ __launch_bounds__(128) void moe_combine(const __grid_constant__ Arguments arguments) {
  constexpr int WORDS = 2 * sizeof(OUTPUT), AT_ONCE = 32 / WORDS;
  const int width = arguments.width, top_k = arguments.top_k, column = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
  const i64 token = blockIdx.x;
  float sums[8] = {};
  release_next_kernel();
  for (int first = 0; first < top_k; first += AT_ONCE) {
    // The GEMM that precedes this kernel has passed the routing on.
    int positions[AT_ONCE];
    float weights[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const bool exists = first + i < top_k;
      positions[i] = exists ? arguments.position_of[token * top_k + first + i] : -1;
      weights[i] = exists ? arguments.weights[token * top_k + first + i] : 0.0f;
    }
    wait_for_previous_kernel();
    u32 words[AT_ONCE][WORDS] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (positions[i] >= 0)
        load_eight<true, true>(words[i], arguments.slots + i64(positions[i]) * width, column, width);
    }
#pragma unroll
    for (int i = 0; i < 8 * AT_ONCE; ++i) {
      const float weight = positions[i / 8] < 0 ? 0.0f : weights[i / 8];
      sums[i % 8] = fmaf(widen_element<OUTPUT>(words[i / 8], i % 8), weight, sums[i % 8]);
    }
  }
  if (column < width) store_vector<8>(arguments.out + token * width + column, [&](int i) { return sums[i]; });
}
