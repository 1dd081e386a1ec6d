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

// A thread takes WIDTH neighbours at a time. `Floats` that are short of that, or not aligned, move one by one.
#define EACH_PACK(i) _Pragma("unroll") for (u32 turn = 0, i = start + threadIdx.x * WIDTH; turn < BLOCK_LEN / WIDTH / THREADS; turn++, i += THREADS * WIDTH)

INLINE bool is_whole(const float* values, u32 at, u32 end) { return at + WIDTH <= end && (u64)values % sizeof(Floats) == 0; }

// Zeros stand for what is beyond the `end`, and for `values` that are null.
INLINE Floats load(const float* values, u32 at, u32 end) {
    if (values && is_whole(values, at, end)) return *(const Floats*)(values + at);
    Floats some = {};
    EACH(e, WIDTH) if (values && at + e < end) some.at[e] = values[at + e];
    return some;
}

INLINE void save(float* values, u32 at, u32 end, Floats some) {
    if (is_whole(values, at, end)) *(Floats*)(values + at) = some;
    else EACH(e, WIDTH) if (at + e < end) values[at + e] = some.at[e];
}

KERNEL accumulate(Table table, float* sums, float weight) {
    LOCATE(table)
    if (!part.slopes) return;
    sums += part.offset;
    EACH_PACK(i) {
        Floats sum = load(sums, i, end), slopes = load(part.slopes, i, end);
        EACH(e, WIDTH) sum.at[e] += weight * slopes.at[e];
        save(sums, i, end, sum);
    }
}

KERNEL square_blocks(Table table, float* of_blocks, float unscale) {
    LOCATE(table)
    float sum = 0.0f;
    EACH_PACK(i) {
        Floats slopes = load(part.slopes, i, end);
        EACH(e, WIDTH) sum += (slopes.at[e] * unscale) * (slopes.at[e] * unscale);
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

// One block. The total goes after the parts' sums. `choice` may be null.
KERNEL sum_total(float* of_parts, u32 count, float* choice, float if_finite, float otherwise) {
    sum_into(of_parts + count, of_parts, count);
    if (choice && threadIdx.x == 0) *choice = isfinite(of_parts[count]) ? if_finite : otherwise;
}

// Without `flat`, each part's new weights overwrite its gradient.
KERNEL adamw(Table table, float* flat, float* first, float* second, const float* squared_norm, float unscale, float max_norm, float max_value) {
    LOCATE(table)
    float total = *squared_norm;
    float* updated = flat ? flat + part.offset : (float*)part.slopes;
    if (!part.active || !isfinite(total)) {
        EACH_PACK(i) save(updated, i, end, load(part.weights, i, end));
        return;
    }
    float factor = unscale * fminf(max_norm / (sqrtf(total) + 1e-6f), 1.0f);
    Rates rates = part.rates;
    first += part.offset, second += part.offset;
    EACH_PACK(i) {
        Floats slopes = load(part.slopes, i, end), weights = load(part.weights, i, end), means = load(first, i, end), squares = load(second, i, end);
        EACH(e, WIDTH) {
            float slope = fminf(fmaxf(slopes.at[e] * factor, -max_value), max_value), &mean = means.at[e], &square = squares.at[e];
            mean += (slope - mean) * rates.first_gain;
            square += (slope * slope - square) * rates.second_gain;
            weights.at[e] = weights.at[e] * rates.keep - rates.step_size * mean / (sqrtf(square) * rates.second_correction + rates.eps);
        }
        save(updated, i, end, weights), save(first, i, end, means), save(second, i, end, squares);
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
