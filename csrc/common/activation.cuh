// The activation between two linear layers, in FP32. fp8linear/quant/activation.py is its reference.
//
// Macros, all or none: ACTIVATION, one of the functions below; GATED, if its result is multiplied by a second value, as
// in SwiGLU; CLAMPED, if the three parameters apply.
#pragma once
#include "common/types.cuh"

#ifndef ACTIVATION
#define ACTIVATION identity
#define GATED false
#define CLAMPED false
constexpr bool ACTIVATES = false;
#else
constexpr bool ACTIVATES = true;
#endif

struct Activation {
  float limit, alpha, beta;

  // For finite `x` this is never NaN: the quotient is zero once the divisor is large.
  static INLINE float times_sigmoid(float x, float of) { return __fdividef(x, 1.0f + __expf(-of)); }

  INLINE float identity(float x) const { return x; }
  INLINE float silu(float x) const { return times_sigmoid(x, CLAMPED ? alpha * x : x); }
  INLINE float gelu(float x) const { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); }
  INLINE float gelu_tanh(float x) const { return times_sigmoid(x, x * fmaf(x * x, 0.07135482f, 1.59576912f)); }
  INLINE float relu2(float x) const { return x < 0.0f ? 0.0f : x * x; }

  // The clamps are comparisons, so that a NaN passes through them.
  INLINE float operator()(float gate, float up) const {
    if constexpr (CLAMPED) {
      gate = gate > limit ? limit : gate;
      up = (up > limit ? limit : up < -limit ? -limit : up) + beta;
    }
    return GATED ? ACTIVATION(gate) * up : ACTIVATION(gate);
  }
};
