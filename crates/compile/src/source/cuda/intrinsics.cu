// It includes no header, which keeps NVRTC quick.

#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void
#define INLINE __device__ __forceinline__
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(times) PRAGMA(unroll times)
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define DYNAMIC_SHARED(name) extern __shared__ __align__(16) char name[]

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

// The compiler moves nothing that depends on the result out of a loop.
INLINE int opaque(int x) {
    asm volatile("" : "+r"(x));
    return x;
}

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

INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
