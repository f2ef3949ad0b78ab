// Element types and small helpers. NVRTC has no standard headers, so these are all there is.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The host names these in macros.
struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
using f32 = float;
struct e4m3 {
  u8 bits;
};
struct s8 {
  u8 bits;
};
struct none {};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

template <bool FIRST, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Conditional = typename Choice<FIRST, A, B>::Type;

constexpr int BLOCK_K = 128;  // a K block: the elements along K that share a scale, and one step of a main loop

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
constexpr int min_of(int a, int b) { return a < b ? a : b; }
constexpr int gcd(int a, int b) { return b == 0 ? a : gcd(b, a % b); }

// Words that are loaded or stored together. It is aligned to 16 bytes, or to its whole size if that is less.
template <class T, int COUNT>
struct alignas(4 * min_of(COUNT, 4)) Vector {
  T values[COUNT];
};

#define INLINE __device__ __forceinline__

INLINE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is the same in every lane, which keeps it in a uniform register.
INLINE u32 warp_uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

// ptxas would rather work a value out again in every iteration than give it a register, but it cannot repeat a shuffle.
INLINE u32 kept(u32 value) { return __shfl_sync(~0u, value, lane_index()); }

INLINE int warp_index() { return warp_uniform(threadIdx.x / 32); }

// A zero that the compiler cannot see: grids here have no third dimension.
INLINE u32 hidden_zero() { return gridDim.z - 1; }

INLINE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Where byte `offset` of a tile with rows of ROW_BYTES lies once its 16-byte chunks are swizzled across the banks.
template <int ROW_BYTES = BLOCK_K>
INLINE u32 swizzle(u32 offset) {
  return offset ^ ((offset >> 3) & (ROW_BYTES - 16));
}
