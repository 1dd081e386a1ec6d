// Lets one launch work on many tensors. `multi_tensor.rs` declares the same constants and structs.

constexpr int PARTS = 88;
constexpr u32 BLOCK_LEN = 4096;

struct Part {
    const float* gradient;  // null where a parameter has none
    const float* weight;
    float* target;          // may be the gradient's memory
    u64 state_offset;
    u32 len;
    u32 first_block;        // counted over all launches
};

struct Table {
    Part parts[PARTS];
    u32 count;
};

// Finds this block's part, and the range of it that the block takes.
#define LOCATE(table)                                                                                 \
    u32 block = blockIdx.x + table.parts[0].first_block, index = 0;                                   \
    for (u32 gap = 64; gap > 0; gap /= 2)                                                             \
        if (index + gap < table.count && table.parts[index + gap].first_block <= block) index += gap; \
    Part part = table.parts[index];                                                                   \
    u32 start = (block - part.first_block) * BLOCK_LEN, end = min(start + BLOCK_LEN, part.len);

// A thread takes four neighbours at a time. They move one by one at a tensor's end, or if they aren't aligned.
#define EACH_FOUR(i) _Pragma("unroll") for (u32 turn = 0, i = start + threadIdx.x * 4; turn < BLOCK_LEN / 4 / THREADS; turn++, i += THREADS * 4)

struct alignas(16) Four { float at[4]; };

INLINE bool is_whole(const float* values, u32 at, u32 end) { return at + 4 <= end && (u64)values % sizeof(Four) == 0; }

// Zeros stand for what is beyond the `end`, and for `values` that are null.
INLINE Four load_four(const float* values, u32 at, u32 end) {
    if (values && is_whole(values, at, end)) return *(const Four*)(values + at);
    Four some = {};
    EACH(e, 4) if (values && at + e < end) some.at[e] = values[at + e];
    return some;
}

INLINE void save_four(float* values, u32 at, u32 end, Four some) {
    if (is_whole(values, at, end)) *(Four*)(values + at) = some;
    else EACH(e, 4) if (at + e < end) values[at + e] = some.at[e];
}
