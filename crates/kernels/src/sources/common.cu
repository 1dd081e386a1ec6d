// Follows the compiler's `intrinsics.cu`, and precedes every other source.
// The host defines ELEMENT, WIDTH and THREADS.

INLINE float widen(float x) { return x; }
INLINE void narrow(float& to, float x) { to = x; }

// WIDTH neighbours, aligned so that they move in as few instructions as can be.
template <class T>
struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) PackOf { T at[WIDTH]; };
typedef PackOf<ELEMENT> Pack;
typedef PackOf<float> Floats;

INLINE Floats widen(Pack pack) {
    Floats wide;
    EACH(i, WIDTH) wide.at[i] = widen(pack.at[i]);
    return wide;
}

INLINE Pack narrow(Floats wide) {
    Pack pack;
    EACH(i, WIDTH) narrow(pack.at[i], wide.at[i]);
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
