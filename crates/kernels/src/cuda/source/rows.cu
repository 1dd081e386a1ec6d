// Work along the CHANNELS of each pixel. LANES neighbouring threads share a pixel and keep it in
// registers; blocks stride over the pixels.

constexpr int PACKS = CHANNELS / WIDTH;
constexpr int SHARE = (PACKS + LANES - 1) / LANES;
constexpr int PIXELS_PER_BLOCK = THREADS / LANES;
// Vectors shorter than this are divided by it instead, as in PyTorch's `normalize`.
constexpr float MIN_LENGTH = 1e-12f;

// A thread's share of a pixel.
struct Share { Floats pack[SHARE]; };

#define EACH_VALUE EACH(p, SHARE) EACH(i, WIDTH)
#define AT(share) share.pack[p].at[i]

// All threads of a block go round together, since they exchange values.
#define EACH_PIXEL(pixel, pixels)                                                                     \
    for (u32 first = blockIdx.x * PIXELS_PER_BLOCK, pixel = first + threadIdx.x / LANES; first < pixels; \
         first += gridDim.x * PIXELS_PER_BLOCK, pixel += gridDim.x * PIXELS_PER_BLOCK)

INLINE u32 pack_index(int p) { return p * LANES + threadIdx.x % LANES; }
INLINE bool holds(int p) { return PACKS % LANES == 0 || pack_index(p) < PACKS; }

// Zeros where there is nothing.
INLINE Share load(const Pack* x, u32 pixel, u32 pixels) {
    Pack packs[SHARE] = {};
    EACH(p, SHARE) if (pixel < pixels && holds(p)) packs[p] = x[pixel * PACKS + pack_index(p)];
    Share share;
    EACH(p, SHARE) share.pack[p] = widen(packs[p]);
    return share;
}

INLINE void save(Pack* y, u32 pixel, u32 pixels, const Share& share) {
    EACH(p, SHARE) if (pixel < pixels && holds(p)) y[pixel * PACKS + pack_index(p)] = narrow(share.pack[p]);
}

INLINE Share load_gains(const Floats* gamma) {
    Share gains = {};
    EACH(p, SHARE) if (holds(p)) gains.pack[p] = gamma[pack_index(p)];
    EACH_VALUE AT(gains) *= sqrtf(CHANNELS);
    return gains;
}

INLINE float dot(const Share& a, const Share& b) {
    float sum = 0.0f;
    EACH_VALUE sum += AT(a) * AT(b);
    for (int gap = LANES / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
    return sum;
}

INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

// Sums the block's shares into its `kind`-th row of `partials`, in a fixed order.
INLINE void save_block_sums(float* partials, Share sums, int kind, int kinds) {
    __shared__ float of_warps[THREADS / 32][LANES * WIDTH];
    for (int gap = LANES; gap < 32; gap *= 2) { EACH_VALUE AT(sums) += __shfl_xor_sync(~0u, AT(sums), gap); }
    EACH(p, SHARE) {
        if (threadIdx.x % 32 < LANES) { EACH(i, WIDTH) of_warps[threadIdx.x / 32][threadIdx.x % 32 * WIDTH + i] = AT(sums); }
        __syncthreads();
        u32 channel = p * LANES * WIDTH + threadIdx.x;
        if (threadIdx.x < LANES * WIDTH && channel < CHANNELS) {
            float sum = 0.0f;
            EACH(warp, THREADS / 32) sum += of_warps[warp][threadIdx.x];
            partials[(blockIdx.x * kinds + kind) * CHANNELS + channel] = sum;
        }
        __syncthreads();
    }
}

// One block for each column.
KERNEL sum_partials(const float* partials, float* sums, u32 rows) {
    float sum = 0.0f;
    for (u32 row = threadIdx.x; row < rows; row += THREADS) sum += partials[row * gridDim.x + blockIdx.x];
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

KERNEL channel_sums(u32 pixels, float* partials, const Pack* __restrict__ x) {
    Share sums = {};
    EACH_PIXEL(pixel, pixels) {
        Share values = load(x, pixel, pixels);
        EACH_VALUE AT(sums) += AT(values);
    }
    save_block_sums(partials, sums, 0, 1);
}

KERNEL normalize(u32 pixels, const Pack* __restrict__ x, const Floats* gamma, Pack* __restrict__ y, u32 silu, float added_to_squares) {
    Share gains = load_gains(gamma);
    EACH_PIXEL(pixel, pixels) {
        Share values = load(x, pixel, pixels);
        float shrink = 1.0f / fmaxf(sqrtf(dot(values, values) + added_to_squares), MIN_LENGTH);
        EACH_VALUE {
            float normed = AT(values) * shrink * AT(gains);
            AT(values) = silu ? normed * sigmoid(normed) : normed;
        }
        save(y, pixel, pixels, values);
    }
}

// `earlier` may be null. It also sums `dx`, which is the gradient of a bias before the norm.
extern "C" __global__ __launch_bounds__(THREADS, SHARE * WIDTH <= 12 ? 2 : 1) void normalize_gradients(u32 pixels, float* partials, const Pack* __restrict__ dy, const Pack* __restrict__ x,
                           const Floats* gamma, const Pack* __restrict__ earlier, Pack* __restrict__ dx, u32 silu, float added_to_squares) {
    Share gains = load_gains(gamma), d_gamma = {}, d_bias = {};
    EACH_PIXEL(pixel, pixels) {
        Share unit = load(x, pixel, pixels), gradient = load(dy, pixel, pixels), sum = load(earlier, pixel, earlier ? pixels : 0);
        float length = sqrtf(dot(unit, unit) + added_to_squares), shrink = 1.0f / fmaxf(length, MIN_LENGTH);
        EACH_VALUE {
            AT(unit) *= shrink;
            if (silu) {
                float normed = AT(unit) * AT(gains), gate = sigmoid(normed);
                AT(gradient) *= gate * (1.0f + normed * (1.0f - gate));
            }
            AT(d_gamma) += AT(gradient) * AT(unit);
            AT(gradient) *= AT(gains);
        }
        // Only the part across the vector changes its direction.
        float along = dot(gradient, unit);
        if (!(length > MIN_LENGTH)) along = 0.0f;
        EACH_VALUE AT(d_bias) += AT(sum) += (AT(gradient) - AT(unit) * along) * shrink;
        save(dx, pixel, pixels, sum);
    }
    EACH_VALUE AT(d_gamma) *= sqrtf(CHANNELS);
    save_block_sums(partials, d_gamma, 0, 2);
    save_block_sums(partials, d_bias, 1, 2);
}
