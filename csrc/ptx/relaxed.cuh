// Indivisible accesses to global memory, which blocks of one grid can use to talk. They order nothing else.
#pragma once
#include "common/types.cuh"

INLINE void store_relaxed(void* to, u64 low, u64 high) {
  asm volatile("{ .reg .b128 both; mov.b128 both, {%1, %2}; st.relaxed.gpu.global.b128 [%0], both; }"
               :
               : "l"(to), "l"(low), "l"(high)
               : "memory");
}

INLINE void load_relaxed(u64& low, u64& high, const void* from) {
  asm volatile("{ .reg .b128 both; ld.relaxed.gpu.global.b128 both, [%2]; mov.b128 {%0, %1}, both; }"
               : "=l"(low), "=l"(high)
               : "l"(from)
               : "memory");
}

INLINE void store_relaxed(u64* to, u64 value) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" : : "l"(to), "l"(value) : "memory");
}

// Three atomic steps, in this order. Returns the word as it was before the flip.
INLINE u64 clamp_and_flip(u64* word, u64 least, u64 most, u64 bits) {
  u64 before;
  asm volatile(
      "red.relaxed.gpu.global.max.u64 [%1], %2;\n"
      "red.relaxed.gpu.global.min.u64 [%1], %3;\n"
      "atom.relaxed.gpu.global.xor.b64 %0, [%1], %4;"
      : "=l"(before)
      : "l"(word), "l"(least), "l"(most), "l"(bits)
      : "memory");
  return before;
}
