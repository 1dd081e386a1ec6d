// Sums, norms and copies of many tensors in one launch. `table.cu` precedes it.

KERNEL(THREADS) accumulate(Table table, float weight) {
    LOCATE(table)
    if (!part.gradient) return;
    EACH_FOUR(i) {
        Four sum = load_four(part.target, i, end), gradient = load_four(part.gradient, i, end);
        EACH(e, 4) sum.at[e] += weight * gradient.at[e];
        save_four(part.target, i, end, sum);
    }
}

KERNEL(THREADS) square_blocks(Table table, float* of_blocks, float unscale) {
    LOCATE(table)
    float sum = 0.0f;
    EACH_FOUR(i) {
        Four gradient = load_four(part.gradient, i, end);
        EACH(e, 4) sum += (gradient.at[e] * unscale) * (gradient.at[e] * unscale);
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

// It takes one block for each part.
KERNEL(THREADS) sum_parts(Table table, const float* of_blocks, float* of_parts) {
    Part part = table.parts[blockIdx.x];
    sum_into(of_parts + blockIdx.x, of_blocks + part.first_block, (part.len + BLOCK_LEN - 1) / BLOCK_LEN);
}

// One block writes the total after the parts' sums, and the factor that unscales and clips the gradient.
// The factor is NaN if the update must be skipped. `next_scale` may be null.
KERNEL(THREADS) check_total(float* of_parts, u32 count, float* factor, float unscale, float max_norm, float* next_scale, float if_finite, float otherwise) {
    sum_into(of_parts + count, of_parts, count);
    if (threadIdx.x > 0) return;
    const float total = of_parts[count];
    *factor = isfinite(total) ? unscale * fminf(max_norm / (sqrtf(total) + 1e-6f), 1.0f) : __uint_as_float(0x7fc00000u);
    if (next_scale) *next_scale = isfinite(total) ? if_finite : otherwise;
}

// `copies.rs` declares the same.
constexpr int COPIES = 120;
constexpr u32 COPY_BYTES = 32768;
struct Copy { const char* from; char* to; u64 bytes, first_block; };
struct Copies { Copy at[COPIES]; };

KERNEL(THREADS) copy_all(Copies copies, u32 count) {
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
