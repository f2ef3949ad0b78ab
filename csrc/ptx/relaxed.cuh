// Loads and stores of 16 bytes that are indivisible, and that blocks of one grid can use to talk. They order nothing
// else.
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
