// Packs each tile of 64 × 64 of a mask for the attention kernels: a word of bits for each of their
// 128 threads, the same for the transposed tile, and then 0 if no bit is set, 2 if all are, or else 1.

KERNEL(256) kernel(const unsigned char* __restrict__ mask, int batch_stride, int head_stride, int query_stride, int key_stride,
                   int heads, int queries, int keys, unsigned* summary) {
    BEGIN;
    const int columns = (keys + 63) / 64, rows = (queries + 63) / 64, matrix = blockIdx.x / columns / rows;
    mask += matrix / heads * batch_stride + matrix % heads * head_stride;
    const int first_query = blockIdx.x / columns % rows * 64, first_key = blockIdx.x % columns * 64, lane = threadIdx.x % 32;
    const bool is_transposed = threadIdx.x >= 128;
    summary += blockIdx.x * 257;
    // Most tiles of a large mask are uniform, which one load for each thread shows.
    if (key_stride == 1 && (query_stride | (unsigned long long)mask) % 16 == 0 && first_key + 64 <= keys) {
        const int query = min(first_query + (int)threadIdx.x / 4, queries - 1);
        const Pack<unsigned, 4> words = *(const Pack<unsigned, 4>*)(mask + query * query_stride + first_key + threadIdx.x % 4 * 16);
        const bool any_set = __syncthreads_or((words.at[0] | words.at[1] | words.at[2] | words.at[3]) != 0);
        const bool any_clear = __syncthreads_or((words.at[0] & words.at[1] & words.at[2] & words.at[3]) != 0x01010101);
        if (!any_set || !any_clear) {
            summary[threadIdx.x] = any_set ? ~0u : 0;
            if (threadIdx.x == 0) summary[256] = 2 * any_set;
            return;
        }
    }
    unsigned bits = 0;
    EACH(bit, 32) {
        const int own = threadIdx.x % 128 / 32 * 16 + lane / 4 + bit / 2 % 2 * 8, other = bit / 4 * 8 + lane % 4 * 2 + bit % 2;
        const int query = min(first_query + (is_transposed ? other : own), queries - 1);
        const int key = min(first_key + (is_transposed ? own : other), keys - 1);
        bits |= (unsigned)(mask[query * query_stride + key * key_stride] != 0) << bit;
    }
    summary[threadIdx.x] = bits;
    const bool has_set = __syncthreads_or(bits != 0), has_clear = __syncthreads_or(bits != ~0u);
    if (threadIdx.x == 0) summary[256] = has_set + !has_clear;
}
