// Stands in for CUDA and for the compiler's intrinsics, so that kernels run on a CPU. Each thread of a
// block is a coroutine, which yields at every barrier and at every exchange within its warp.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <ucontext.h>
#include <utility>
using std::min;

#define KERNEL(...) void
#define BEGIN
#define INLINE inline
#define UNROLL(times)
#define EACH(i, count) for (int i = 0; i < (count); i++)
#define DYNAMIC_SHARED(name) alignas(16) static char name[227 << 10]
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

static struct { unsigned x; } threadIdx, blockIdx, gridDim;
struct Barrier { unsigned members, waiting, round; };
static Barrier whole_block, warps[32];
static ucontext_t scheduler, threads[1024];

static void meet(Barrier& barrier) {
    const unsigned round = barrier.round, own = threadIdx.x;
    if (++barrier.waiting == barrier.members) barrier = {barrier.members, 0, round + 1};
    while (barrier.round == round) swapcontext(&threads[own], &scheduler);
}

// What each thread of the warp has given.
template <class T>
static const T* exchange(T own) {
    static T slots[2][1024];
    Barrier& warp = warps[threadIdx.x / 32];
    T* all = slots[warp.round % 2] + threadIdx.x / 32 * 32;
    all[threadIdx.x % 32] = own;
    meet(warp);
    return all;
}

static void __syncthreads() { meet(whole_block); }
static bool __syncthreads_or(bool own) {
    static bool any;
    any = false;
    __syncthreads();
    any |= own;
    __syncthreads();
    const bool result = any;
    __syncthreads();
    return result;
}
template <class T> static T __shfl_xor_sync(unsigned, T own, int gap) { return exchange(own)[threadIdx.x % 32 ^ gap]; }
static void __syncwarp() { exchange(0); }
static unsigned __ballot_sync(unsigned, bool own) {
    const bool* all = exchange(own);
    unsigned votes = 0;
    EACH(lane, 32) votes |= all[lane] << lane;
    return votes;
}
static int __ffs(unsigned x) { return __builtin_ffs(x); }
static int __popc(unsigned x) { return __builtin_popcount(x); }
template <class T> static void atomicAdd(T* to, T x) { *to += x; }
static void add_four_atomically(float* to, const float (&x)[4]) { EACH(e, 4) to[e] += x[e]; }
template <class T> static void atomicMax(T* to, T x) { *to = std::max(*to, x); }
template <class T> static void atomicMin(T* to, T x) { *to = min(*to, x); }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
#define __expf expf
static float __fdividef(float a, float b) { return a / b; }
static float inverse(float x) { return 1 / x; }
static void prefetch(const void*) {}
static int opaque(int x) { return x; }
static float power_of_two(float x) { return exp2f(x); }

struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
static float widen(bf16 x) { return __uint_as_float(x.bits << 16); }
static float widen(f16 x) {
    const int exponent = x.bits >> 10 & 31, fraction = x.bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY) : ldexpf(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
    return x.bits >> 15 ? -size : size;
}
static void narrow(bf16& to, float x) {
    const unsigned bits = __builtin_bit_cast(unsigned, x);
    to.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static void narrow(f16& to, float x) {
    const int exponent = std::clamp(ilogbf(x), -14, 16);
    const float steps = std::min(rintf(ldexpf(fabsf(x), 10 - exponent)), 2048.0f);
    to.bits = x != x ? 0x7fff : std::signbit(x) << 15 | min((exponent + 14 << 10) + (int)steps, 0x7c00);
}

template <class Half>
static unsigned pair(Half, float low, float high) {
    Half both[2];
    narrow(both[0], low), narrow(both[1], high);
    return both[0].bits | both[1].bits << 16;
}

template <int FRACTION_BITS, int LARGEST_VALUE>
struct Byte { static constexpr float LARGEST = LARGEST_VALUE; };
using e4m3 = Byte<3, 448>;
using e5m2 = Byte<2, 57344>;

template <int BITS, int LARGEST>
static unsigned short pair(Byte<BITS, LARGEST>, float low, float high) {
    auto byte = [](float x) {
        const int least = 2 - (1 << 6 - BITS);
        const float size = min(fabsf(x), (float)LARGEST);
        const int exponent = std::max(ilogbf(size), least);
        return x != x ? 0x7f : std::signbit(x) << 7 | (exponent - least << BITS) + (int)rintf(ldexpf(size, BITS - exponent));
    };
    return byte(low) | byte(high) << 8;
}

// The layouts are those of the PTX manual's `mma.m16n8k16` and `ldmatrix`.
template <class Half>
static void multiply(Half, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Fragments { Half a[4][2], b[2][2]; } own;
    const unsigned words[] = {a[0], a[1], a[2], a[3], b0, b1};
    memcpy(&own, words, sizeof own);
    const Fragments* all = exchange(own);
    const int lane = threadIdx.x % 32;
    EACH(i, 4) EACH(k, 16) {
        const int column = 2 * (lane % 4) + i % 2;
        sums[i] += widen(all[lane / 4 * 4 + k % 8 / 2].a[k / 8 * 2 + i / 2][k % 2]) * widen(all[4 * column + k % 8 / 2].b[k / 8][k % 2]);
    }
}

// The layout is that of `mma.m16n8k8` for TF32.
static void multiply(float, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Fragments { unsigned a[4], b[2]; } own = {{a[0], a[1], a[2], a[3]}, {b0, b1}};
    const Fragments* all = exchange(own);
    const int lane = threadIdx.x % 32;
    auto truncated = [](unsigned bits) { return __uint_as_float(bits >> 13 << 13); };
    EACH(i, 4) EACH(k, 8) {
        const int column = 2 * (lane % 4) + i % 2;
        sums[i] += truncated(all[lane / 4 * 4 + k % 4].a[k / 4 * 2 + i / 2]) * truncated(all[4 * column + k % 4].b[k / 4]);
    }
}

template <bool TRANSPOSED>
static void load_matrices(unsigned (&to)[4], const void* row) {
    const unsigned short* const* rows = exchange((const unsigned short*)row);
    const int lane = threadIdx.x % 32;
    EACH(matrix, 4) {
        auto at = [&](int side) { return TRANSPOSED ? rows[8 * matrix + 2 * (lane % 4) + side][lane / 4] : rows[8 * matrix + lane / 4][2 * (lane % 4) + side]; };
        to[matrix] = at(0) | at(1) << 16;
    }
}

static void start_copy(void* to, const void* from, bool is_there) { is_there ? memcpy(to, from, 16) : memset(to, 0, 16); }
static void await_copies() {}

static std::function<void()> body;
static bool has_ended[1024];

template <class... Parameters, size_t... PLACES>
static void call(void (*kernel)(Parameters...), const uint64_t* arguments, std::index_sequence<PLACES...>) {
    kernel(*(const Parameters*)&arguments[PLACES]...);
}

// Each thread of a block has a stack. All kernels share them.
constexpr size_t STACK = 1 << 16;
static char stacks[1024 * STACK];

template <class... Parameters>
static void launch(void (*kernel)(Parameters...), unsigned blocks, unsigned count, const uint64_t* arguments, bool has_barriers) {
    body = [=] { call(kernel, arguments, std::index_sequence_for<Parameters...>()); };
    gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        whole_block = {count, 0, 0};
        for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++) {
            has_ended[threadIdx.x] = !has_barriers;
            if (!has_barriers) {
                body();
                continue;
            }
            warps[threadIdx.x / 32] = {32, 0, 0};
            ucontext_t& thread = threads[threadIdx.x];
            getcontext(&thread);
            thread.uc_stack = {&stacks[threadIdx.x * STACK], 0, STACK};
            thread.uc_link = &scheduler;
            makecontext(&thread, [] { body(), has_ended[threadIdx.x] = true; }, 0);
        }
        while (!std::all_of(has_ended, has_ended + count, [](bool ended) { return ended; }))
            for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++)
                if (!has_ended[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
    }
}
