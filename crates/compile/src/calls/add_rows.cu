// Adds each row of `addends` to the row of `table` that its index names. A block takes one index and
// some of the columns. Equal indices form groups of up to GROUP, and the first of each group adds the rows
// of them all. So a sum has a fixed order unless it has several groups.

KERNEL(256) kernel(float* table, const INDEX* __restrict__ indices, const ELEMENT* __restrict__ addends, int rows, int width, int count, int pitch) {
    BEGIN;
    constexpr int THREADS = 256, WARPS = THREADS / 32, COLUMNS = 4;
    const int own = blockIdx.x % count, first = blockIdx.x / count * COLUMNS * THREADS + threadIdx.x;
    const INDEX row = indices[own];
    if (row < 0 || row >= rows) return;
    table += row * width;
    __shared__ int earlier;
    if (threadIdx.x == 0) earlier = 0;
    int seen = 0;
    UNROLL(8) for (int other = threadIdx.x; other < own; other += THREADS) seen += indices[other] == row;
    const bool is_later_group = __syncthreads_or(seen > 0);
    if (is_later_group) {
        if (seen > 0) atomicAdd(&earlier, seen);
        __syncthreads();
        if (earlier % GROUP != 0) return;
    }
    bool is_repeated = false;
    UNROLL(8) for (int other = own + 1 + threadIdx.x; other < count; other += THREADS) is_repeated |= indices[other] == row;
    const int end = __syncthreads_or(is_repeated) ? count : own + 1;

    __shared__ int equal[THREADS], of_warps[WARPS];
    float sums[COLUMNS] = {};
    int room = GROUP;
    for (int start = own; start < end && room > 0; start += THREADS) {
        const int other = start + threadIdx.x, lane = threadIdx.x % 32;
        const bool is_equal = other < end && indices[other] == row;
        const unsigned votes = __ballot_sync(~0u, is_equal);
        if (lane == 0) of_warps[threadIdx.x / 32] = __popc(votes);
        __syncthreads();
        int place = __popc(votes & ((1u << lane) - 1)), found = 0;
        EACH(warp, WARPS) {
            if (warp < threadIdx.x / 32) place += of_warps[warp];
            found += of_warps[warp];
        }
        if (is_equal) equal[place] = other;
        __syncthreads();
        found = min(found, room);
        room -= found;
        UNROLL(8) for (int next = 0; next < found; next++)
            EACH(i, COLUMNS) sums[i] += widen(addends[equal[next] * pitch + min(first + i * THREADS, width - 1)]);
    }
    EACH(i, COLUMNS) if (first + i * THREADS < width) {
        if (is_later_group || room == 0) atomicAdd(table + first + i * THREADS, sums[i]);
        else table[first + i * THREADS] += sums[i];
    }
}
