// What a kernel sees of the simulator: CUDA's built-ins, and the operations that its PTX is translated to.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct uint3 { u32 x, y, z; };
struct alignas(8) int2 { int x, y; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

namespace sim {

// Of the running thread.
extern uint3 thread_index, block_index, block_size, grid_size;
extern u8* block_shared;

[[noreturn]] void fault(const char* what);

// Shared memory starts at 1024, and the top byte of an address is the block's rank in its cluster.
u32 address_of(const void* pointer);
u8* shared(u32 address, u32 bytes, u32 alignment);
inline u32 in_block(u32 address, u32 rank) { return (address & 0xffffff) | rank << 24; }

// Every lane of the warp gives up to 128 bytes, and gets them all.
union alignas(16) Slot { u32 words[32]; float values[32]; };
const Slot* exchange(const void* data, int bytes);
void sync_block(int name, int threads);  // 0 threads are all that still run
bool any_in_block(bool vote);            // also a barrier
void arrive_at_cluster();
void wait_for_cluster();
void sleep();
void poll();  // before a load of what another cluster writes

void init_barrier(u32 barrier, int arrivals);
void arrive(u32 barrier, int expected_bytes);
bool wait(u32 barrier, u32 parity);

// Copies land late: when they are waited for, or else at random.
void copy(u32 to, const void* from, int bytes, bool zeros);
void commit_copies();
void wait_for_copies(u32 pending);
void arrive_after_copies(u32 barrier);
void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier, u32 ranks);  // 0 ranks are the block's own
void load_box(u32 to, const void* map, int column, int row, int matrix, u32 barrier, u32 ranks);
void store_box(const void* map, int column, int row, u32 from);
void send(u32 to, float4 value, u32 barrier);

enum Type { E4M3, S8, BF16, F16 };
float widen(Type type, u32 bits);
u32 narrow(Type type, double value);
u32 permute(u32 low, u32 high, u32 selectors);
u32 fma_pair(Type type, u32 a, u32 b, u32 c);
u32 larger_magnitudes(u32 a, u32 b);  // of either 16-bit type
void load_matrices(u32* words, u32 address);
void store_transposed(const u32* words, u32 address);
void store_matrices(const u32* words, u32 address);
void mma(Type type, void* d, const u32* a, const u32* b);
void wgmma_rs(Type type, int columns, void* d, const u32* a, u32 b, bool keep);
void wgmma(Type type, int columns, void* d, u32 a, u32 b, bool add);

}  // namespace sim

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__ inline
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define threadIdx sim::thread_index
#define blockIdx sim::block_index
#define blockDim sim::block_size
#define gridDim sim::grid_size
#define fmaf __builtin_fmaf
#define fabsf __builtin_fabsf
#define __expf __builtin_expf
#define erff __builtin_erff
#define ldexpf __builtin_ldexpf

template <class A, class B> constexpr auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> constexpr auto max(A a, B b) { return a > b ? a : b; }

inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / __builtin_sqrtf(value); }
inline int __clz(int value) { return value ? __builtin_clz(value) : 32; }
inline u32 __byte_perm(u32 low, u32 high, u32 selectors) { return sim::permute(low, high, selectors & 0x7777); }
inline u64 __cvta_generic_to_shared(const void* pointer) { return sim::address_of(pointer); }
inline void* __cvta_shared_to_generic(u64 address) { return sim::shared(address, 1, 1); }
inline void __syncwarp() { sim::exchange(nullptr, 0); }
inline void __syncthreads() { sim::sync_block(0, 0); }
inline int __syncthreads_or(int vote) { return sim::any_in_block(vote); }
inline void __nanosleep(u32) { sim::sleep(); }
inline void __trap() { sim::fault("the kernel trapped"); }
#define clock() 0

inline int atomicAdd(int* to, int value) { return (*to += value) - value; }

template <class T> T __ldcs(const T* from) { return *from; }
template <class T> void __stcs(T* to, T value) { *to = value; }

template <class T>
T __shfl_sync(u32, T value, int lane) {
  return __builtin_bit_cast(T, sim::exchange(&value, 4)[lane % 32].words[0]);
}

template <class T>
T __shfl_up_sync(u32 mask, T value, u32 distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 < distance ? threadIdx.x : threadIdx.x - distance);
}

template <class T>
T __shfl_xor_sync(u32 mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

inline u32 __reduce_max_sync(u32 mask, u32 value) {
  for (int bits = 1; bits < 32; bits *= 2) {
    const u32 other = __shfl_xor_sync(mask, value, bits);
    value = other > value ? other : value;
  }
  return value;
}

inline u32 __reduce_min_sync(u32 mask, u32 value) { return ~__reduce_max_sync(mask, ~value); }
