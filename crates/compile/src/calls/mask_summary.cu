// Packs each tile of 64 × 64 of a mask for the attention kernels: a word of bits for each of their
// 128 threads, the same for the transposed tile, and then 0 if no bit is set, 2 if all are, or else 1.

KERNEL(256) kernel(const unsigned char* __restrict__ mask, int batch_stride, int head_stride, int query_stride, int key_stride,
                   int heads, int queries, int keys, unsigned* summary) {
    BEGIN;
    const int columns = (keys + 63) / 64, rows = (queries + 63) / 64, matrix = blockIdx.x / columns / rows;
    mask += matrix / heads * batch_stride + matrix % heads * head_stride;
    const int first_query = blockIdx.x / columns % rows * 64, first_key = blockIdx.x % columns * 64, lane = threadIdx.x % 32;
    const bool is_transposed = threadIdx.x >= 128;
    unsigned bits = 0;
    EACH(bit, 32) {
        const int own = threadIdx.x % 128 / 32 * 16 + lane / 4 + bit / 2 % 2 * 8, other = bit / 4 * 8 + lane % 4 * 2 + bit % 2;
        const int query = min(first_query + (is_transposed ? other : own), queries - 1);
        const int key = min(first_key + (is_transposed ? own : other), keys - 1);
        bits |= (unsigned)(mask[query * query_stride + key * key_stride] != 0) << bit;
    }
    summary += blockIdx.x * 257;
    summary[threadIdx.x] = bits;
    const bool has_set = __syncthreads_or(bits != 0), has_clear = __syncthreads_or(bits != ~0u);
    if (threadIdx.x == 0) summary[256] = has_set + !has_clear;
}
