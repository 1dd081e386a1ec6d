// For each tile of 64 × 64 of a mask: 0 if none of it is set, 2 if all is, and otherwise 1.

KERNEL(256) kernel(const unsigned char* __restrict__ mask, int batch_stride, int head_stride, int query_stride, int key_stride,
                   int heads, int queries, int keys, unsigned char* summary) {
    const int columns = (keys + 63) / 64, rows = (queries + 63) / 64, matrix = blockIdx.x / columns / rows;
    mask += matrix / heads * batch_stride + matrix % heads * head_stride;
    const int key = min((int)(blockIdx.x % columns * 64 + threadIdx.x % 64), keys - 1);
    int set = 0;
    EACH(i, 16) {
        const int query = min((int)(blockIdx.x / columns % rows * 64 + i * 4 + threadIdx.x / 64), queries - 1);
        set += mask[query * query_stride + key * key_stride] != 0;
    }
    const bool has_set = __syncthreads_or(set > 0), has_clear = __syncthreads_or(set < 16);
    if (threadIdx.x == 0) summary[blockIdx.x] = has_set + !has_clear;
}
