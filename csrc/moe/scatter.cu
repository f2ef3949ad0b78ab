// Quantizes each token once, and writes it to the position of each of its slots, so that an expert's tokens lie side by
// side. For a GEMM that GATHERS its tokens, each keeps its own row instead.
//
// It always follows route.cu, which has waited for the kernel that wrote the tokens, and passes them on. So it reads
// them before its own wait, and with GATHERS it runs wholly beside the routing.
//
// Macros: GATHERS; those of quantize/tokens.cu, but no activation. CODE is `none` for a GEMM that takes tokens
// unquantized.
#include "quantize/arguments.cuh"

struct Arguments {
  Quantization work;  // whose codes and scales have a row for each position
  const int* position_of;
  int top_k;
};

extern "C" __global__ __launch_bounds__(WARPS * 32) void moe_scatter(const __grid_constant__ Arguments arguments) {
  constexpr bool COPIES = same<CODE, none>;
  const Quantization& work = arguments.work;
  const auto [row, k_block] = work.place();
  TokenFragment<INPUT> fragment;
  fragment.load<true>(work.tokens, row, k_block);
  uint2 codes[2];
  float scale;
  if constexpr (!COPIES) scale = work.encode<Conditional<COPIES, s8, CODE>>(fragment, codes);
  if (!GATHERS || blockIdx.x == 0) wait_for_previous_kernel();  // one block's wait holds back the next kernel
  pass_on_to_next_kernel();
  if (row >= work.tokens.rows) return;
  if constexpr (GATHERS) return work.store(codes, scale, row, k_block);

#pragma unroll 4
  for (int choice = 0; choice < arguments.top_k; ++choice) {
    const int position = arguments.position_of[i64(row) * arguments.top_k + choice];
    if (position < 0) continue;
    if constexpr (COPIES) {
      using Eight = Vector<u32, TokenFragment<INPUT>::WORDS>;
      INPUT* to = reinterpret_cast<INPUT*>(work.codes) + (i64(position) * work.k_blocks + k_block) * BLOCK_K;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Eight eight;
#pragma unroll
        for (int i = 0; i < TokenFragment<INPUT>::WORDS; ++i) eight.values[i] = fragment.words[half][i];
        *reinterpret_cast<Eight*>(to + fragment.column(half)) = eight;
      }
    } else {
      work.store(codes, scale, position, k_block);
    }
  }
}
