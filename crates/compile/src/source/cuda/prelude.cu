template <class T> INLINE T widen(T x) { return x; }
template <class T, class From> INLINE void narrow(T& to, From x) { to = x; }

template <class T>
INLINE float rounded(float x) {
    T half;
    narrow(half, x);
    return widen(half);
}

// Neighbours, aligned so that they move in as few instructions as can be.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Pack { T at[COUNT]; };

template <class Wide, class T, int COUNT>
INLINE void load(Wide (&to)[COUNT], const T* from, bool is_there) {
    Pack<T, COUNT> pack = {};
    if (is_there) pack = *(const Pack<T, COUNT>*)from;
    EACH(e, COUNT) to[e] = widen(pack.at[e]);
}

template <class Wide, class T, int COUNT>
INLINE void save(T* to, const Wide (&from)[COUNT]) {
    Pack<T, COUNT> pack;
    EACH(e, COUNT) narrow(pack.at[e], from[e]);
    *(Pack<T, COUNT>*)to = pack;
}

INLINE float infinity() { return __uint_as_float(0x7f800000u); }
INLINE bool is_nan(float x) { return x != x; }
INLINE bool is_infinite(float x) { return fabsf(x) == infinity(); }
// The quarters keep `inverse` from flushing the smallest results to 0, whose logarithm isn't finite.
INLINE float sigmoid(float x) { return 0.25f * inverse(0.25f + power_of_two(fmaf(-1.44269504f, x, -2.0f))); }
INLINE float absolute(float x) { return fabsf(x); }
template <class T> INLINE T absolute(T x) { return x < 0 ? -x : x; }
template <class T> INLINE T sign(T x) { return (x > 0) - (x < 0); }

// `1 + erf(z)`, to within 5e-7, given `exp(-z²)`: formula 7.1.26 of Abramowitz and Stegun.
INLINE float one_plus_erf(float z, float bell) {
    const float t = inverse(fmaf(0.3275911f, fabsf(z), 1.0f));
    const float tail = fmaf(fmaf(fmaf(fmaf(1.061405429f, t, -1.453152027f), t, 1.421413741f), t, -0.284496736f), t, 0.254829592f) * t * bell;
    return z > 0 ? 2.0f - tail : tail;
}

INLINE float one_plus_erf(float z) { return one_plus_erf(z, power_of_two(-1.44269504f * z * z)); }

INLINE float slope_of_gelu(float x) {
    const float bell = power_of_two(-0.72134752f * x * x);
    return fmaf(0.5f, one_plus_erf(0.70710678f * x, bell), 0.39894228f * x * bell);
}

// An integer divisor may be 0 where the result isn't used.
INLINE float quotient(float a, float b) { return a / b; }
template <class T> INLINE T quotient(T a, T b) { return b == 0 ? 0 : a / b; }
INLINE float truncated_rest(float a, float b) { return fmodf(a, b); }
template <class T> INLINE T truncated_rest(T a, T b) { return b == 0 ? 0 : a % b; }

template <class T>
INLINE T modulo(T a, T b) {
    T rest = truncated_rest(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// These are the limits of an integer type.
template <class T> INLINE T largest() { return (T)(~0ull >> (64 - 8 * sizeof(T) + ((T)-1 < (T)1))); }
template <class T> INLINE T smallest() { return (T)~largest<T>(); }

// It converts as Rust's `as` does. C++ leaves the result undefined for a NaN, and beyond the type's range.
template <class T>
INLINE T saturated(float x) {
    return x >= (float)largest<T>() ? largest<T>() : x > (float)smallest<T>() ? (T)x : x == x ? smallest<T>() : (T)0;
}

// As on Burn's CPU backend, a shift counts modulo the type's bits, and an exponent modulo 2^32.
template <class T, class Count> INLINE T shifted_left(T x, Count count) { return (T)((unsigned long long)x << (count & 8 * sizeof(T) - 1)); }
template <class T, class Count> INLINE T shifted_right(T x, Count count) { return x >> (count & 8 * sizeof(T) - 1); }

template <class T>
INLINE T integer_power(T base, unsigned exponent) {
    unsigned long long power = 1, square = base;
    for (; exponent > 0; exponent /= 2, square *= square) power *= exponent % 2 ? square : 1;
    return (T)power;
}

struct Sum { template <class T> INLINE T operator()(T a, T b) const { return a + b; } };
struct Product { template <class T> INLINE T operator()(T a, T b) const { return a * b; } };
struct Max { template <class T> INLINE T operator()(T a, T b) const { return a > b || a != a ? a : b; } };
struct Min { template <class T> INLINE T operator()(T a, T b) const { return a < b || a != a ? a : b; } };

// A hash of the key and the place, between 0 and 1 with both excluded. It is far cheaper than
// Philox, which matters since a dropout's mask is drawn again wherever it is needed.
INLINE float uniform(unsigned first_key, unsigned second_key, unsigned place) {
    unsigned x = place + first_key;
    x = (x ^ x >> 16) * 0x21f0aaadu;
    x = (x ^ x >> 15 ^ second_key) * 0x735a2d97u;
    x = (x ^ x >> 15) * 0x9e3779b1u;
    return __uint_as_float(0x3f800000u | x >> 9) - 0.99999994f;
}

// Gives the result to each of the `ACROSS` threads of a row: a power of two, or whole warps. The next
// call must have other `of_warps`, since a slow thread may still be reading these.
template <int ACROSS, class T, class Combine>
INLINE T reduce_row(T x, Combine combine, T* of_warps) {
    EACH(step, 5) if (1 << step < ACROSS) x = combine(x, (T)__shfl_xor_sync(~0u, x, 1 << step));
    if (ACROSS <= 32) return x;
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
    __syncthreads();
    of_warps += threadIdx.x / ACROSS * (ACROSS / 32);
    x = of_warps[0];
    EACH(warp, ACROSS / 32 - 1) x = combine(x, of_warps[warp + 1]);
    return x;
}

template <class T, int COUNT>
INLINE T* scratch() {
    __shared__ __align__(16) T values[COUNT];
    return values;
}

// Combines the sums of the `DOWN` threads of each column, and writes them to `row` from `first` on.
template <int ACROSS, int DOWN, class T, int LANES, class Combine>
INLINE void reduce_columns(const T (&sums)[LANES], Combine combine, T* row, int first, int width) {
    constexpr int COLUMNS = ACROSS * LANES;
    T* all = scratch<T, COLUMNS * DOWN>();
    __syncthreads();
    save(all + threadIdx.x * LANES, sums);
    __syncthreads();
    for (int column = threadIdx.x; column < COLUMNS && first + column < width; column += ACROSS * DOWN) {
        T sum = all[column];
        UNROLL(8) for (int other = 1; other < DOWN; other++) sum = combine(sum, all[other * COLUMNS + column]);
        row[first + column] = sum;
    }
}

// Welford's update of a mean and of the squared deviations from it, for the `count`-th value.
INLINE void add_deviation(float& mean, float& squares, float x, float count) {
    const float gap = x - mean, share = inverse(count);
    mean = fmaf(gap, share, mean);
    squares = fmaf(gap * ((count - 1.0f) * share), gap, squares);
}

// The squared deviations of `count` values from `centre`, given those from their own `mean`.
INLINE float recentered(float squares, float count, float mean, float centre) {
    return fmaf((mean - centre) * count, mean - centre, squares);
}

// Recenters each thread's squared deviations on their columns' means, so that they can be summed.
template <int ACROSS, int DOWN, int LANES>
INLINE void recenter_columns(float (&squares)[LANES], float count, const float (&means)[LANES], int rows) {
    float* centres = scratch<float, ACROSS * LANES * DOWN>();
    float parts[LANES];
    EACH(e, LANES) parts[e] = means[e] * (count / rows);
    reduce_columns<ACROSS, DOWN>(parts, Sum(), centres, 0, ACROSS * LANES);
    __syncthreads();
    EACH(e, LANES) squares[e] = recentered(squares[e], count, means[e], centres[threadIdx.x % ACROSS * LANES + e]);
}
