// Combines `values[outer][count][inner]` with `table[outer][rows][inner]`, in the rows that the indices name.
// As on Burn's CPU backend, a minimum or a maximum ignores a NaN among the values, and keeps one in the table.

enum class Update { Sum, Product, Min, Max };
enum class Method { Serial, Atomic, Sorted };

INLINE TABLE updated(TABLE old, TABLE value) {
    if (UPDATE == Update::Sum) return old + value;
    if (UPDATE == Update::Product) return old * value;
    return (UPDATE == Update::Max ? value > old : value < old) ? value : old;
}

template <class T> INLINE void add_atomically(T* to, T value) { atomicAdd(to, value); }
INLINE void add_atomically(long long* to, long long value) { atomicAdd((unsigned long long*)to, (unsigned long long)value); }

template <class T>
INLINE void limit_atomically(T* to, T value, bool is_max) {
    if (is_max) atomicMax(to, value);
    else atomicMin(to, value);
}

// Positive floats have the order of their bits as signed integers, and negative ones the reverse of that as unsigned.
INLINE void limit_atomically(float* to, float value, bool is_max) {
    const unsigned bits = __float_as_uint(value);
    if (bits >> 31) limit_atomically((unsigned*)to, bits, !is_max);
    else limit_atomically((int*)to, (int)bits, is_max);
}

// The rows of the values are `pitch` apart. A thread takes LANES columns, which is 1 unless it adds floats atomically.
// For `Method::Sorted`, `order` has each line's positions, by ascending index.
KERNEL(256) kernel(TABLE* table, const INDEX* __restrict__ indices, const ELEMENT* __restrict__ values, const int* __restrict__ order, int outer, int rows, int count, int inner, int pitch) {
    BEGIN;
    constexpr int TURNS = METHOD == Method::Serial ? 1 : 4;
    const unsigned threads_in_line = METHOD == Method::Serial ? 1 : count;
    EACH(turn, TURNS) {
        const unsigned own = (blockIdx.x * TURNS + turn) * 256 + threadIdx.x;
        const unsigned packs = inner / LANES, column = own % packs * LANES;
        const unsigned position = own / packs % threads_in_line, matrix = own / packs / threads_in_line;
        if (matrix >= outer) return;
        const unsigned first = matrix * count * inner + column;
        const auto index_at = [&](int at) { return indices[SHARES_INDICES ? at : first + at * inner]; };
        const auto value_at = [&](int at) { return (TABLE)widen(values[first + at * pitch]); };
        const auto is_inside = [&](INDEX row) { return row >= 0 && row < rows; };
        TABLE* const line = table + matrix * rows * inner + column;

        if constexpr (METHOD == Method::Serial) {
            UNROLL(4) for (int at = 0; at < count; at++) {
                const INDEX row = index_at(at);
                const TABLE value = value_at(at);
                if (is_inside(row)) line[row * inner] = updated(line[row * inner], value);
            }
        } else if constexpr (LANES == 4) {
            const INDEX row = index_at(position);
            float four[4];
            load(four, values + first + position * pitch, true);
            if (is_inside(row)) add_four_atomically((float*)line + row * inner, four);
        } else if constexpr (METHOD == Method::Atomic) {
            const INDEX row = index_at(position);
            const TABLE value = value_at(position);
            if (!is_inside(row)) continue;
            TABLE* const target = line + row * inner;
            if (UPDATE == Update::Sum) add_atomically(target, value);
            // The test rules out NaNs. The target moves in one direction, so a stale read does no harm.
            else if (UPDATE == Update::Max ? value > *target : value < *target) limit_atomically(target, value, UPDATE == Update::Max);
        } else {
            const int* const sorted = order + (SHARES_INDICES ? 0 : (matrix * inner + column) * count);
            const INDEX row = index_at(sorted[position]);
            if (!is_inside(row) || (position > 0 && index_at(sorted[position - 1]) == row)) continue;
            // The run's end is found first, so that the loads of its values needn't wait for one another.
            unsigned last = position, step = 1;
            const auto is_in_run = [&](unsigned at) { return at < count && index_at(sorted[at]) == row; };
            for (; is_in_run(last + step); step *= 2) last += step;
            while (step /= 2) last += is_in_run(last + step) ? step : 0;
            TABLE result = line[row * inner];
            UNROLL(8) for (unsigned at = position; at <= last; at++) result = updated(result, value_at(sorted[at]));
            line[row * inner] = result;
        }
    }
}
