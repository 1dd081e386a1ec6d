// Work on many parameters in one launch. `update.rs` declares the same constants and structs.

constexpr int PARTS = 60;
constexpr u32 BLOCK_LEN = 4096;

struct Rates { float keep, first_gain, second_gain, step_size, second_correction, eps; };

struct Part {
    const float* slopes;  // null where a parameter has no gradient
    const float* weights;
    u64 offset;           // in the flat tensors
    u32 len;
    u32 first_block;      // counted over all launches
    u32 active;
    Rates rates;
};

struct Table {
    Part parts[PARTS];
    u32 count;
};

// Finds this block's part, and the range of it that the block takes.
#define LOCATE(table)                                                                  \
    u32 block = blockIdx.x + table.parts[0].first_block, index = 0;                    \
    for (u32 gap = 32; gap > 0; gap /= 2)                                       \
        if (index + gap < table.count && table.parts[index + gap].first_block <= block) index += gap; \
    Part part = table.parts[index];                                                    \
    u32 start = (block - part.first_block) * BLOCK_LEN, end = min(start + BLOCK_LEN, part.len);

#define EACH_ELEMENT(i) _Pragma("unroll 4") for (u32 i = start + threadIdx.x; i < end; i += THREADS)

KERNEL accumulate(Table table, float* __restrict__ sum, float weight) {
    LOCATE(table)
    if (!part.slopes) return;
    EACH_ELEMENT(i) sum[part.offset + i] += weight * __ldg(part.slopes + i);
}

KERNEL square_blocks(Table table, float* of_blocks, float unscale) {
    LOCATE(table)
    float sum = 0.0f;
    if (part.slopes) EACH_ELEMENT(i) {
        float value = __ldg(part.slopes + i) * unscale;
        sum += value * value;
    }
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0) of_blocks[block] = sum;
}

INLINE void sum_into(float* total, const float* values, u32 count) {
    float sum = 0.0f;
    for (u32 i = threadIdx.x; i < count; i += THREADS) sum += values[i];
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0) *total = sum;
}

// One block for each part.
KERNEL sum_parts(Table table, const float* of_blocks, float* of_parts) {
    Part part = table.parts[blockIdx.x];
    sum_into(of_parts + blockIdx.x, of_blocks + part.first_block, (part.len + BLOCK_LEN - 1) / BLOCK_LEN);
}

// One block. The total goes after the parts' sums.
KERNEL sum_total(float* of_parts, u32 count) { sum_into(of_parts + count, of_parts, count); }

// Without `flat`, each part's new weights overwrite its gradient.
KERNEL adamw(Table table, float* flat, float* __restrict__ first,
             float* __restrict__ second, const float* squared_norm, float unscale, float max_norm, float max_value) {
    LOCATE(table)
    float total = *squared_norm;
    float* weights = flat ? flat + part.offset : (float*)part.slopes;
    if (!part.active || !isfinite(total)) {
        EACH_ELEMENT(i) weights[i] = __ldg(part.weights + i);
        return;
    }
    float factor = unscale * fminf(max_norm / (sqrtf(total) + 1e-6f), 1.0f);
    Rates rates = part.rates;
    EACH_ELEMENT(i) {
        u64 at = part.offset + i;
        float slope = fminf(fmaxf((part.slopes ? __ldg(part.slopes + i) : 0.0f) * factor, -max_value), max_value);
        float mean = first[at], square = second[at], weight = __ldg(part.weights + i);
        mean += (slope - mean) * rates.first_gain;
        square += (slope * slope - square) * rates.second_gain;
        weights[i] = weight * rates.keep - rates.step_size * mean / (sqrtf(square) * rates.second_correction + rates.eps);
        first[at] = mean;
        second[at] = square;
    }
}

// `copies.rs` declares the same.
constexpr int COPIES = 120;
constexpr u32 COPY_BYTES = 32768;
struct Copy { const char* from; char* to; u64 bytes, first_block; };
struct Copies { Copy at[COPIES]; };

KERNEL copy_all(Copies copies, u32 count) {
    u32 index = 0;
    for (u32 gap = 64; gap > 0; gap /= 2)
        if (index + gap < count && copies.at[index + gap].first_block <= blockIdx.x) index += gap;
    Copy copy = copies.at[index];
    u64 start = (blockIdx.x - copy.first_block) * COPY_BYTES;
    const char* from = copy.from + start;
    char* to = copy.to + start;
    u32 bytes = min(copy.bytes - start, (u64)COPY_BYTES), whole = ((u64)from | (u64)to) % 16 ? 0 : bytes / 16;
    _Pragma("unroll 4") for (u32 i = threadIdx.x; i < whole; i += THREADS) ((uint4*)to)[i] = __ldg((const uint4*)from + i);
    for (u32 i = 16 * whole + threadIdx.x; i < bytes; i += THREADS) to[i] = from[i];
}
