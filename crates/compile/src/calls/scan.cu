// Scans the middle axis of `values[][len][inner]`. A block takes one chunk of several lines, tile by tile. In a
// tile, each of a line's threads scans four values, and then the threads scan their totals in shared memory.
//
// It writes the `results`, or else only the chunk's total to `totals[line][chunk]`. A chunk starts from the
// entry before its own in `scanned_totals`.

KERNEL(256) kernel(const ELEMENT* __restrict__ values, RESULT* __restrict__ results, RESULT* __restrict__ totals, const RESULT* __restrict__ scanned_totals,
                   int lines, int len, int inner, int line_threads, int chunks, int chunk_tiles) {
    BEGIN;
    constexpr int THREADS = 256, ITEMS = 4;
    // Of two equal values, a minimum or a maximum keeps the earlier one.
    const auto combine = [](RESULT earlier, RESULT later) { return COMBINE()(later, earlier); };

    // Neighbouring threads take neighbours in memory, which lie along a line or else across the lines.
    const unsigned block_lines = THREADS / line_threads, gap = inner == 1 ? 1 : block_lines;
    const unsigned rank = threadIdx.x / gap % line_threads;
    const unsigned groups = gridDim.x / chunks, chunk = blockIdx.x / groups;
    const unsigned line = blockIdx.x % groups * block_lines + (inner == 1 ? threadIdx.x / line_threads : threadIdx.x % block_lines);
    const bool is_line = line < lines, is_packed = inner == 1 && len % ITEMS == 0;
    const unsigned first = line / inner * len * inner + line % inner;
    const unsigned tile = line_threads * ITEMS, start = chunk * chunk_tiles * tile;
    const unsigned end = min(start + chunk_tiles * tile, (unsigned)len);

    // The two halves take turns, so that one barrier for each exchange is enough.
    __shared__ RESULT exchanged[2][THREADS];
    int half = 0;
    const auto publish = [&](RESULT own) {
        half ^= 1;
        exchanged[half][threadIdx.x] = own;
        __syncthreads();
    };

    RESULT carry = is_line && scanned_totals && chunk > 0 ? scanned_totals[line * chunks + chunk - 1] : IDENTITY;
    for (unsigned tile_start = start; tile_start < end; tile_start += tile) {
        const unsigned own = tile_start + rank * ITEMS;
        const bool has_pack = is_packed && is_line && own < end;
        const auto has_item = [&](int item) { return is_line && own + item < end; };
        RESULT items[ITEMS];
        if (has_pack) load(items, values + first + own, true);
        else EACH(item, ITEMS) items[item] = has_item(item) ? (RESULT)widen(values[first + (own + item) * inner]) : IDENTITY;
        EACH(item, ITEMS - 1) items[item + 1] = combine(items[item], items[item + 1]);

        RESULT total = items[ITEMS - 1], before = carry;
        if (line_threads > 1) {
            for (unsigned reach = 1; reach < line_threads; reach *= 2) {
                publish(total);
                if (rank >= reach) total = combine(exchanged[half][threadIdx.x - reach * gap], total);
            }
            publish(total);
            if (rank > 0) before = combine(carry, exchanged[half][threadIdx.x - gap]);
            total = exchanged[half][threadIdx.x + (line_threads - 1 - rank) * gap];
        }
        carry = combine(carry, total);

        if (!results) continue;
        EACH(item, ITEMS) items[item] = combine(before, items[item]);
        if (has_pack) save(results + first + own, items);
        else EACH(item, ITEMS) if (has_item(item)) results[first + (own + item) * inner] = items[item];
    }
    if (totals && is_line && rank == 0) totals[line * chunks + chunk] = carry;
}
