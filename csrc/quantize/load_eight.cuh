// Reading eight neighbouring values of a row into registers.
#pragma once
#include "common/types.cuh"

// Values `first` onward of a row of `width`, into zeroed words; those outside the row stay zero.
// VECTORS promises that the row's address, `first` and `width` are all multiples of eight values.
// Vectors that are read ONCE are the first that caches give up.
template <bool VECTORS, bool ONCE = false, class T>
INLINE void load_eight(u32 (&to)[2 * sizeof(T)], const T* row, int first, int width) {
  const T* from = row + first;
  if constexpr (!VECTORS) {
    using Bits = Conditional<sizeof(T) == 2, u16, u32>;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (u32(first + i) >= u32(width)) continue;
      to[i * sizeof(T) / 4] |= u32(reinterpret_cast<const Bits*>(from)[i]) << (i * sizeof(T) % 4 * 8);
    }
  } else if (u32(first) < u32(width)) {
    if constexpr (sizeof(T) == 1) {
      const uint2 loaded = *reinterpret_cast<const uint2*>(from);
      to[0] = loaded.x, to[1] = loaded.y;
    } else {
#pragma unroll
      for (int i = 0; i < 2 * sizeof(T); i += 4) {
        const uint4* vector = reinterpret_cast<const uint4*>(from) + i / 4;
        const uint4 loaded = ONCE ? __ldcs(vector) : *vector;
        to[i] = loaded.x, to[i + 1] = loaded.y, to[i + 2] = loaded.z, to[i + 3] = loaded.w;
      }
    }
  }
}
