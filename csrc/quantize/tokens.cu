// Quantizes tokens in blocks of 1 x 128, for a GEMM that follows in the stream. It can apply an activation first.
//
// A warp takes one K block of four tokens. Warps share nothing, so there are no barriers, and they are small enough for
// an SM to hold its full count.
//
// Macros: INPUT, CODE, ALIGNED, ROTATED; WARPS, the most in a block; MX, for MXFP8, whose four exponents take the place
// of a scale; those of common/activation.cuh; INTERLEAVED, if the values of the gate and of the up projection alternate
// in eights.
#include "common/activation.cuh"
#include "quantize/arguments.cuh"

struct Arguments {
  Quantization work;
  const INPUT* up;  // with a gate, the values that it multiplies, laid out like the tokens
  Activation activation;
};

extern "C" __global__ __launch_bounds__(WARPS * 32) void quantize_tokens(const __grid_constant__ Arguments arguments) {
  constexpr int EIGHTS = INTERLEAVED ? 2 : 1;
  const Quantization& work = arguments.work;
  const auto [row, k_block] = work.place();
  work.begin();

  TokenFragment<INPUT> gate, up;
  gate.load<ALIGNED, EIGHTS>(work.tokens, row, k_block);
  if constexpr (GATED) up.load<ALIGNED, EIGHTS>(work.tokens.at(arguments.up), row, k_block);
  work.finish(gate.replaced([&](int i) { return arguments.activation(gate[i], GATED ? up[i] : 0.0f); }), row, k_block);
}
