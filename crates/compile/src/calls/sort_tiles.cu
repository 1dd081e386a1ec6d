// Sorts each span of 2^span_bits positions along the middle axis of `values[][len][inner]`, with a bitonic network
// in shared memory. It writes the first `kept` entries of each span, as a run in `keys[line][pitch]` and
// `positions[line][pitch]`. Once runs have 2^kept_bits entries, each merge drops the later half.

// Each gives an unsigned integer that has the order of the value.
INLINE KEY ordered(float x) {
    const unsigned bits = __float_as_uint(x);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}
template <class T> INLINE KEY ordered(T x) { return (KEY)x - (KEY)smallest<T>(); }

struct alignas(2 * sizeof(KEY)) Entry {
    KEY key;
    unsigned position;
};

INLINE void put_in_order(Entry& first, Entry& second) {
    const Entry a = first, b = second;
    if (b.key < a.key || (b.key == a.key && b.position < a.position)) first = b, second = a;
}

KERNEL(256) kernel(const ELEMENT* __restrict__ values, KEY* __restrict__ keys, int* __restrict__ positions,
                   int lines, int len, int inner, int kept, int pitch, int span_bits, int kept_bits) {
    BEGIN;
    constexpr int THREADS = 256, TILE = 2048;
    __shared__ Entry entries[TILE];
    // A block has several short lines, or one span of a long line.
    const unsigned span = 1 << span_bits, spans = (len + span - 1) >> span_bits, own_span = blockIdx.x % spans;
    const unsigned first_line = blockIdx.x / spans * (TILE >> span_bits);

    EACH(turn, TILE / THREADS) {
        const unsigned at = turn * THREADS + threadIdx.x;
        const unsigned line = first_line + (at >> span_bits), position = own_span * span + (at & span - 1);
        // What lies beyond a line's end has the last key and a later position, so it stays at the end.
        KEY key = ~(KEY)0;
        if (line < lines && position < len) {
            key = ordered(widen(values[inner == 1 ? line * len + position : (line / inner * len + position) * inner + line % inner]));
            if (DESCENDING) key = ~key;
        }
        entries[at] = {key, position};
    }

    // Each half of a group of 2^group_bits entries starts with a sorted run of 2^run_bits, and the two are merged.
    for (int group_bits = 1; group_bits <= span_bits; group_bits++) {
        const int groups = TILE >> group_bits, run_bits = min(group_bits - 1, kept_bits), run = 1 << run_bits;
        __syncthreads();
        for (int pair = threadIdx.x; pair < groups << run_bits; pair += THREADS) {
            Entry* const group = entries + (pair >> run_bits << group_bits);
            const int at = pair & run - 1;
            put_in_order(group[at], group[(1 << group_bits - 1) + run - 1 - at]);
        }
        const int pair_bits = min(group_bits, kept_bits) - 1;
        for (int gap = run / 2; gap > 0; gap /= 2) {
            __syncthreads();
            for (int pair = threadIdx.x; pair < groups << pair_bits; pair += THREADS) {
                const int at = pair & (1 << pair_bits) - 1;
                Entry* const first = entries + (pair >> pair_bits << group_bits) + 2 * at - (at & gap - 1);
                put_in_order(first[0], first[gap]);
            }
        }
    }
    __syncthreads();

    const unsigned run = min((unsigned)kept, span);
    EACH(turn, TILE / THREADS) {
        const unsigned at = turn * THREADS + threadIdx.x, line = first_line + (at >> span_bits), rank = at & span - 1;
        if (line >= lines || rank >= run || own_span * span + rank >= len) continue;
        const unsigned target = line * pitch + own_span * run + rank;
        positions[target] = entries[at].position;
        if (keys) keys[target] = entries[at].key;
    }
}
