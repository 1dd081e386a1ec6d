// It includes no header, which keeps NVRTC quick.

#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void
#define INLINE __device__ __forceinline__
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(times) PRAGMA(unroll times)
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define DYNAMIC_SHARED(name) extern __shared__ __align__(1024) char name[]

typedef unsigned int u32;
typedef unsigned long long u64;

struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

INLINE float widen(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
INLINE float widen(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}
INLINE void narrow(f16& to, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }
INLINE void narrow(bf16& to, float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }

INLINE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float inverse(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

INLINE void add_four_atomically(float* to, const float (&x)[4]) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
#else
    EACH(e, 4) atomicAdd(to + e, x[e]);
#endif
}

// The compiler moves nothing that depends on the result out of a loop.
INLINE int opaque(int x) {
    asm volatile("" : "+r"(x));
    return x;
}

// A kernel's first statement. From Hopper on, a kernel is launched while the one before it still runs,
// and waits here. The compiler would move a read-only load above the wait, but not above a return that
// depends on a clock that is read after it.
#if __CUDA_ARCH__ >= 900
INLINE bool await_earlier_kernels() {
    long long clock;
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u64 %0, %%clock64;" : "=l"(clock)::"memory");
    return clock != -1;
}
#define BEGIN if (!await_earlier_kernels()) return
#else
#define BEGIN
#endif

// The rest needs compute capability 8.0.

#define HALF_TYPE(type)                                                                              \
    INLINE unsigned pair(type, float low, float high) {                                              \
        unsigned both;                                                                               \
        asm("cvt.rn." #type "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));                \
        return both;                                                                                 \
    }                                                                                                \
    /* Adds a product of 16 × 16 and 16 × 8, spread over the warp. */                                \
    INLINE void multiply(type, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32 "                         \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                             \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                         \
    }
HALF_TYPE(f16)
HALF_TYPE(bf16)

// Adds a product of 16 × 8 and 8 × 8 in TF32, which ignores the last 13 bits of each factor.
INLINE void multiply(float, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four matrices of 8 × 8 from shared memory. Lane `i` names row `i % 8` of matrix `i / 8`.
template <bool TRANSPOSED>
INLINE void load_matrices(unsigned (&to)[4], const void* row) {
    unsigned address = __cvta_generic_to_shared(row);
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address));
}

// Starts a copy of 16 bytes to shared memory, or of zeros if they aren't there.
INLINE void start_copy(void* to, const void* from, bool is_there) {
    unsigned address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(is_there ? 16 : 0) : "memory");
}

INLINE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    // Hopper's tensor cores read shared memory by another path.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// These need compute capability 8.9.
#define BYTE_TYPE(type, largest)                                                                     \
    struct type { static constexpr float LARGEST = largest; };                                       \
    INLINE unsigned short pair(type, float low, float high) {                                        \
        unsigned short both;                                                                         \
        asm("cvt.rn.satfinite." #type "x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));      \
        return both;                                                                                 \
    }
BYTE_TYPE(e4m3, 448.0f)
BYTE_TYPE(e5m2, 57344.0f)

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving other work on the sums across this point.
INLINE void pin(float (&sums)[8][4]) { EACH(i, 32) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory"); }

// Names a matrix in shared memory whose rows have 128 swizzled bytes.
INLINE unsigned long long descriptor(const void* first) {
    return (unsigned)__cvta_generic_to_shared(first) / 16 + (64 << 16) | 0x40000040ull << 32;
}

#define FOUR(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS FOUR(0), FOUR(1), FOUR(2), FOUR(3), FOUR(4), FOUR(5), FOUR(6), FOUR(7)
#define PRODUCT(type, rest)                                                                                         \
    "{ .reg .pred adds; setp.ne.b32 adds, %32, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." #type "." #type      \
    "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23," \
    "%24, %25, %26, %27, %28, %29, %30, %31}, " rest "; }"
// Each starts a product of 64 × 16 and 16 × 64, spread over four warps. The first has its left factor in
// registers. The second has both in shared memory, the right one transposed.
#define GROUP_TYPE(type)                                                                                        \
    INLINE void multiply_group(float (&sums)[8][4], const unsigned (&a)[4], const type* b, int adds) {          \
        asm volatile(PRODUCT(type, "{%33, %34, %35, %36}, %37, adds, 1, 1, 1") : SUMS                           \
                     : "r"(adds), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(b)));              \
    }                                                                                                           \
    INLINE void multiply_group(float (&sums)[8][4], const type* a, const type* b, int adds) {                   \
        asm volatile(PRODUCT(type, "%33, %34, adds, 1, 1, 0, 0") : SUMS : "r"(adds), "l"(descriptor(a)), "l"(descriptor(b))); \
    }
GROUP_TYPE(f16)
GROUP_TYPE(bf16)

#endif
