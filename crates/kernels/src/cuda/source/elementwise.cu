// One thread for each pack. Counts and strides are in packs.

struct Strides { u32 dims[5], from[5], to[5]; };

KERNEL copy_strided(u32 count, const Pack* source, Pack* target, Strides strides) {
    u32 rest = thread_index(), from = 0, to = 0;
    if (rest >= count) return;
    EACH(i, 5) {
        u32 position = rest % strides.dims[4 - i];
        rest /= strides.dims[4 - i];
        from += position * strides.from[4 - i];
        to += position * strides.to[4 - i];
    }
    target[to] = source[from];
}

KERNEL from_f32(u32 count, const Floats* x, Pack* y) {
    u32 index = thread_index();
    if (index < count) y[index] = narrow(x[index]);
}

KERNEL to_f32(u32 count, const Pack* x, Floats* y) {
    u32 index = thread_index();
    if (index < count) y[index] = widen(x[index]);
}

KERNEL add(u32 count, const Pack* a, const Pack* b, Pack* y) {
    u32 index = thread_index();
    if (index >= count) return;
    Floats sum = widen(a[index]);
    add_to(sum, widen(b[index]));
    y[index] = narrow(sum);
}

// In place. Either addend may be null.
KERNEL add_bias_and_residual(u32 count, Pack* y, const Floats* bias, const Pack* residual, u32 channels) {
    u32 index = thread_index();
    if (index >= count) return;
    Floats sum = widen(y[index]);
    if (bias) add_to(sum, bias[index % channels]);
    if (residual) add_to(sum, widen(residual[index]));
    y[index] = narrow(sum);
}

KERNEL sum_quads(u32 count, const Pack* x, Pack* y, u32 columns, u32 channels) {
    u32 index = thread_index();
    if (index >= count) return;
    u32 pixel = index / channels, large_line = 2 * columns * channels;
    x += pixel / columns * 2 * large_line + pixel % columns * 2 * channels + index % channels;
    Floats sum = widen(x[0]);
    add_to(sum, widen(x[channels]));
    add_to(sum, widen(x[large_line]));
    add_to(sum, widen(x[large_line + channels]));
    y[index] = narrow(sum);
}

// SplitMix64, as in `graph.rs`.
KERNEL dropout(u32 count, const Pack* x, Pack* y, u64 seed, u32 threshold, float gain) {
    u32 index = thread_index();
    if (index >= count) return;
    Floats values = widen(x[index]);
    EACH(i, WIDTH) {
        u64 hash = seed + ((u64)index * WIDTH + i + 1) * 0x9e3779b97f4a7c15ull;
        hash = (hash ^ (hash >> 30)) * 0xbf58476d1ce4e5b9ull;
        hash = (hash ^ (hash >> 27)) * 0x94d049bb133111ebull;
        values.at[i] *= (u32)(hash >> 32) < threshold ? 0.0f : gain;
    }
    y[index] = narrow(values);
}

// The rest work on single elements.

// [output][input][tap] to [padded output][tap][padded input]; a thread takes all taps of a pair.
KERNEL pack_filter(u32 pairs, const float* weight, ELEMENT* filter, u32 outputs, u32 inputs, u32 padded_inputs, u32 taps) {
    u32 index = thread_index(), output = index / padded_inputs, input = index % padded_inputs;
    if (index >= pairs) return;
    bool real = output < outputs && input < inputs;
    for (u32 tap = 0; tap < taps; tap++) {
        float value = real ? weight[(output * inputs + input) * taps + tap] : 0.0f;
        store(filter[(output * taps + tap) * padded_inputs + input], value);
    }
}

KERNEL unpack_filter(u32 count, const ELEMENT* filter, float* weight, u32 inputs, u32 padded_inputs, u32 taps) {
    u32 index = thread_index(), pair = index / taps;
    if (index < count) weight[index] = widen(filter[(pair / inputs * taps + index % taps) * padded_inputs + pair % inputs]);
}

// [output][input][3][3] to [input][output][4][4], as `upsampled.rs` derives it.
KERNEL spread_taps(u32 count, const float* nine, float* sixteen, u32 outputs, u32 inputs) {
    u32 index = thread_index(), pair = index / 16;
    if (index >= count) return;
    nine += (pair % outputs * inputs + pair / outputs) * 9;
    float sum = 0.0f;
    EACH(i, 4) {
        u32 row = 2 + i / 2 - index / 4 % 4, column = 2 + i % 2 - index % 4;
        if (row < 3 && column < 3) sum += nine[row * 3 + column];
    }
    sixteen[index] = sum;
}

KERNEL collect_taps(u32 count, const float* sixteen, float* nine, u32 outputs, u32 inputs) {
    u32 index = thread_index(), pair = index / 9;
    if (index >= count) return;
    sixteen += (pair % inputs * outputs + pair / inputs) * 16 + (2 - index / 3 % 3) * 4 + 2 - index % 3;
    nine[index] = sixteen[0] + sixteen[1] + sixteen[4] + sixteen[5];
}

// One block for each row.
KERNEL softmax(const float* scores, ELEMENT* y, u32 width) {
    scores += blockIdx.x * width;
    y += blockIdx.x * width;
    float top = scores[0], total = 0.0f;
    for (u32 i = threadIdx.x; i < width; i += THREADS) top = fmaxf(top, scores[i]);
    top = block_reduce(top, Max());
    for (u32 i = threadIdx.x; i < width; i += THREADS) total += __expf(scores[i] - top);
    total = block_reduce(total, Sum());
    for (u32 i = threadIdx.x; i < width; i += THREADS) store(y[i], __expf(scores[i] - top) / total);
}

KERNEL softmax_gradient(const ELEMENT* y, const float* dy, ELEMENT* d_scores, u32 width) {
    u32 first = blockIdx.x * width + threadIdx.x, end = (blockIdx.x + 1) * width;
    float mean = 0.0f;
    for (u32 i = first; i < end; i += THREADS) mean += widen(y[i]) * dy[i];
    mean = block_reduce(mean, Sum());
    for (u32 i = first; i < end; i += THREADS) store(d_scores[i], widen(y[i]) * (dy[i] - mean));
}
