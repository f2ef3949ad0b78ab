// Hopper's warpgroup MMA on 8-bit codes: d (64 x N) = a (64 x 32) times b (N x 32) transposed, plus d.
//
// Warp w holds rows 16w to 16w + 15 of d. A lane's d[4j + 2h + e] is row lane / 4 + 8h, column 8j + 2 (lane % 4) + e.
#pragma once
#include "common/types.cuh"

template <class Code>
using Sum = Conditional<same<Code, s8>, int, float>;

template <int N>
struct Width {};

// The low word of the descriptor of a tile of swizzled 128-byte rows, aligned to 1024 bytes. Adding bytes / 16 moves
// within the tile.
INLINE u32 describe_tile(const void* tile) { return (shared_address(tile) & 0x3ffff) >> 4; }

// The high word: the 128-byte swizzle (bit 30), and 1024 / 16 from one eight rows to the next.
#define DESCRIPTOR_HIGH "0x40000040"

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }

// Waits for all but the latest PENDING commits.
template <int PENDING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

// Stops the compiler from moving uses of `d` across this point: it does not know that the MMA is asynchronous.
template <class T, int COUNT>
INLINE void fence_registers(T (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if constexpr (same<T, float>) {
      asm volatile("" : "+f"(d[i]) : : "memory");
    } else {
      asm volatile("" : "+r"(d[i]) : : "memory");
    }
  }
}

// An asm statement needs its operands spelled out, so each width extends the lists of the one before. The other
// operands come first, marked as written although they are not, so that their numbers do not depend on the width.
// clang-format off
#define SLOTS_8 "%3, %4, %5, %6"
#define SLOTS_16 SLOTS_8 ", %7, %8, %9, %10"
#define SLOTS_24 SLOTS_16 ", %11, %12, %13, %14"
#define SLOTS_32 SLOTS_24 ", %15, %16, %17, %18"
#define SLOTS_48 SLOTS_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define SLOTS_64 SLOTS_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define SLOTS_80 SLOTS_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define SLOTS_96 SLOTS_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define SLOTS_112 SLOTS_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define SLOTS_128 SLOTS_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define SLOTS_144 SLOTS_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define SLOTS_160 SLOTS_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define SLOTS_176 SLOTS_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define SLOTS_192 SLOTS_176 ", %91, %92, %93, %94, %95, %96, %97, %98"
#define SLOTS_208 SLOTS_192 ", %99, %100, %101, %102, %103, %104, %105, %106"
#define SLOTS_224 SLOTS_208 ", %107, %108, %109, %110, %111, %112, %113, %114"
#define SLOTS_240 SLOTS_224 ", %115, %116, %117, %118, %119, %120, %121, %122"
#define SLOTS_256 SLOTS_240 ", %123, %124, %125, %126, %127, %128, %129, %130"

#define EIGHT(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3]), C(d[i + 4]), C(d[i + 5]), C(d[i + 6]), C(d[i + 7])
#define SUMS_8(C) C(d[0]), C(d[1]), C(d[2]), C(d[3])
#define SUMS_16(C) SUMS_8(C), C(d[4]), C(d[5]), C(d[6]), C(d[7])
#define SUMS_24(C) SUMS_16(C), C(d[8]), C(d[9]), C(d[10]), C(d[11])
#define SUMS_32(C) SUMS_16(C), EIGHT(C, 8)
#define SUMS_48(C) SUMS_32(C), EIGHT(C, 16)
#define SUMS_64(C) SUMS_48(C), EIGHT(C, 24)
#define SUMS_80(C) SUMS_64(C), EIGHT(C, 32)
#define SUMS_96(C) SUMS_80(C), EIGHT(C, 40)
#define SUMS_112(C) SUMS_96(C), EIGHT(C, 48)
#define SUMS_128(C) SUMS_112(C), EIGHT(C, 56)
#define SUMS_144(C) SUMS_128(C), EIGHT(C, 64)
#define SUMS_160(C) SUMS_144(C), EIGHT(C, 72)
#define SUMS_176(C) SUMS_160(C), EIGHT(C, 80)
#define SUMS_192(C) SUMS_176(C), EIGHT(C, 88)
#define SUMS_208(C) SUMS_192(C), EIGHT(C, 96)
#define SUMS_224(C) SUMS_208(C), EIGHT(C, 104)
#define SUMS_240(C) SUMS_224(C), EIGHT(C, 112)
#define SUMS_256(C) SUMS_240(C), EIGHT(C, 120)

#define WGMMA(N, TYPES, CONSTRAINT, SIGNS)                                                                    \
  asm volatile("{ .reg .pred add; .reg .b64 a, b; setp.ne.b32 add, %2, 0;\n"                                  \
               "mov.b64 a, {%0, " DESCRIPTOR_HIGH "}; mov.b64 b, {%1, " DESCRIPTOR_HIGH "};\n"                \
               "wgmma.mma_async.sync.aligned.m64n" #N "k32." TYPES " {" SLOTS_##N "}, a, b, add" SIGNS "; }"  \
               : "+r"(a), "+r"(b), "+r"(add), SUMS_##N(CONSTRAINT))

// With `add` zero, d starts afresh.
#define DEFINE_WGMMA(N)                                                                                          \
  INLINE void wgmma(Width<N>, float* d, u32 a, u32 b, int add) { WGMMA(N, "f32.e4m3.e4m3", "+f", ", 1, 1"); }    \
  INLINE void wgmma(Width<N>, int* d, u32 a, u32 b, int add) { WGMMA(N, "s32.s8.s8", "+r", ""); }

DEFINE_WGMMA(8) DEFINE_WGMMA(16) DEFINE_WGMMA(24) DEFINE_WGMMA(32) DEFINE_WGMMA(48) DEFINE_WGMMA(64)
DEFINE_WGMMA(80) DEFINE_WGMMA(96) DEFINE_WGMMA(112) DEFINE_WGMMA(128) DEFINE_WGMMA(144) DEFINE_WGMMA(160)
DEFINE_WGMMA(176) DEFINE_WGMMA(192) DEFINE_WGMMA(208) DEFINE_WGMMA(224) DEFINE_WGMMA(240) DEFINE_WGMMA(256)

template <class T, int COUNT>
INLINE void wgmma(T (&d)[COUNT], u32 a, u32 b, int add) { wgmma(Width<2 * COUNT>{}, d, a, b, add); }
// clang-format on
