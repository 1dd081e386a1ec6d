// Precedes every other source. It includes no header, which keeps NVRTC quick.
// The host defines ELEMENT, WIDTH and THREADS.

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
#define INLINE __device__ __forceinline__

// The first statement of a kernel that is launched early; see the compiler's `intrinsics.cu`.
#if __CUDA_ARCH__ >= 900
INLINE bool await_earlier_kernels() {
    long long clock;
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u64 %0, %%clock64;" : "=l"(clock)::"memory");
    return clock != -1;
}
#define BEGIN if (!await_earlier_kernels()) return
#endif

typedef unsigned int u32;
typedef unsigned long long u64;

struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

INLINE float widen(float x) { return x; }
INLINE float widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
INLINE float widen(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

INLINE void store(float& to, float x) { to = x; }
INLINE void store(f16& to, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }
INLINE void store(bf16& to, float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }

// WIDTH neighbours, aligned so that they move in as few instructions as can be.
template <class T>
struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) PackOf { T at[WIDTH]; };
typedef PackOf<ELEMENT> Pack;
typedef PackOf<float> Floats;

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

INLINE Floats widen(Pack pack) {
    Floats wide;
    EACH(i, WIDTH) wide.at[i] = widen(pack.at[i]);
    return wide;
}

INLINE Pack narrow(Floats wide) {
    Pack pack;
    EACH(i, WIDTH) store(pack.at[i], wide.at[i]);
    return pack;
}

INLINE void add_to(Floats& sum, Floats addend) { EACH(i, WIDTH) sum.at[i] += addend.at[i]; }

INLINE u32 thread_index() { return blockIdx.x * THREADS + threadIdx.x; }

struct Sum { INLINE float operator()(float a, float b) const { return a + b; } };

// Gives every thread of the block the result, formed in a fixed order.
template <class Combine>
INLINE float block_reduce(float x, Combine combine) {
    __shared__ float of_warps[THREADS / 32];
    for (int gap = 16; gap > 0; gap /= 2) x = combine(x, __shfl_xor_sync(~0u, x, gap));
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = of_warps[0];
    for (int warp = 1; warp < THREADS / 32; warp++) x = combine(x, of_warps[warp]);
    return x;
}

