// Merges each two neighbouring runs of `keys[line][pitch]` and `positions[line][pitch]`, and keeps the first `kept`
// entries. Each run has `run` entries, but a line's last one may have fewer. A thread takes one entry, and finds its
// place by a binary search of the other run.

KERNEL(256) kernel(const KEY* __restrict__ keys, const int* __restrict__ positions, KEY* __restrict__ merged_keys, int* __restrict__ merged_positions,
                   int lines, int kept, int run, int pitch, int merged_pitch) {
    BEGIN;
    const unsigned own = blockIdx.x * 256 + threadIdx.x, line = own / pitch;
    if (line >= lines) return;
    const unsigned own_run = own % pitch / run, other_start = min((own_run ^ 1) * run, (unsigned)pitch);
    const KEY key = keys[own], *const other = keys + line * pitch + other_start;

    // Of equal keys, those of the earlier run come first.
    const bool is_later = own_run % 2;
    unsigned low = 0, high = min((unsigned)run, pitch - other_start);
    while (low < high) {
        const unsigned middle = (low + high) / 2;
        if (other[middle] < key || (is_later && other[middle] == key)) low = middle + 1;
        else high = middle;
    }
    const unsigned rank = own % pitch % run + low;
    if (rank >= kept) return;
    const unsigned target = line * merged_pitch + own_run / 2 * min(2u * run, (unsigned)kept) + rank;
    merged_positions[target] = positions[own];
    if (merged_keys) merged_keys[target] = key;
}
