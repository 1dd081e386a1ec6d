// Adds each element of `addends` to its own column of `table`, in the row that its index names. A thread
// takes a column, so the sums have a fixed order.

KERNEL(256) kernel(float* table, const INDEX* __restrict__ indices, const ELEMENT* __restrict__ addends, int rows, int width, int count) {
    BEGIN;
    const unsigned column = blockIdx.x * 256 + threadIdx.x;
    if (column >= width) return;
    for (int own = 0; own < count; own++) {
        const INDEX row = indices[own * width + column];
        if (row >= 0 && row < rows) table[row * width + column] += widen(addends[own * width + column]);
    }
}
