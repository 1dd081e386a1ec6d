// Checks a convolution at a few spots, straight from its definition.

struct Geometry { u32 input[5], output[5], kernel[3], stride[3], padding[3], dilation[3], groups; };

INLINE u32 scramble(u64 x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
    return x >> 32;
}

// Small enough that no sum leaves half precision.
KERNEL(THREADS) fill_with_noise(u32 count, ELEMENT* x, u64 seed) {
    u32 index = thread_index();
    if (index < count) narrow(x[index], (scramble((seed << 32) + index) * 0x1p-32f - 0.5f) * 0.5f);
}

// The first and the last element, then any.
INLINE u32 spot(u32 count) {
    return blockIdx.x < 2 ? blockIdx.x * (count - 1) : scramble(blockIdx.x * 0x9e3779b97f4a7c15ull) % count;
}

KERNEL(THREADS) read_spots(u32 count, const ELEMENT* values, float* found) {
    if (threadIdx.x == 0) found[blockIdx.x] = widen(values[spot(count)]);
}

// Where `tap` takes a pixel of the output in the input, or one of the input in the output; -1 outside.
INLINE int partner(const Geometry& g, u32 pixel, u32 tap, bool forward) {
    const u32 *from = forward ? g.output : g.input, *to = forward ? g.input : g.output;
    int result = 0, pitch = 1;
    for (int axis = 2; axis >= 0; axis--) {
        int at = pixel % from[axis + 1], shift = (int)(tap % g.kernel[axis] * g.dilation[axis]) - (int)g.padding[axis];
        int stride = g.stride[axis];
        pixel /= from[axis + 1];
        tap /= g.kernel[axis];
        if (!forward && (at - shift) % stride != 0) return -1;
        at = forward ? at * stride + shift : (at - shift) / stride;
        if (at < 0 || at >= (int)to[axis + 1]) return -1;
        result += at * pitch;
        pitch *= to[axis + 1];
    }
    return result + pixel * pitch;
}

// One block for each spot of the result: 0 for the input's gradient, 1 the filter's, 2 the output.
KERNEL(THREADS) compute_spots(u32 count, u32 result, Geometry g, const ELEMENT* x, const ELEMENT* filter, const ELEMENT* y,
                     float* expected) {
    u32 inputs = g.input[4], outputs = g.output[4], taps = g.kernel[0] * g.kernel[1] * g.kernel[2], at = spot(count);
    u32 group_inputs = inputs / g.groups, group_outputs = outputs / g.groups;
    u32 terms = result == 1 ? g.output[0] * g.output[1] * g.output[2] * g.output[3] : taps * (result ? group_inputs : group_outputs);
    float sum = 0.0f;
    for (u32 term = threadIdx.x; term < terms; term += THREADS) {
        if (result == 1) {
            u32 output = at / group_inputs / taps, input = output / group_outputs * group_inputs + at % group_inputs;
            int pixel = partner(g, term, at / group_inputs % taps, true);
            if (pixel >= 0) sum += widen(x[pixel * inputs + input]) * widen(y[term * outputs + output]);
        } else if (result == 2) {
            u32 output = at % outputs, input = output / group_outputs * group_inputs + term % group_inputs;
            int pixel = partner(g, at / outputs, term / group_inputs, true);
            if (pixel >= 0) sum += widen(x[pixel * inputs + input]) * widen(filter[output * terms + term]);
        } else {
            u32 input = at % inputs, output = input / group_inputs * group_outputs + term % group_outputs, tap = term / group_outputs;
            int pixel = partner(g, at / inputs, tap, false);
            if (pixel >= 0) sum += widen(y[pixel * outputs + output]) * widen(filter[(output * taps + tap) * group_inputs + input % group_inputs]);
        }
    }
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0) expected[blockIdx.x] = sum;
}

// Gives the host time to queue what follows, so that its launches aren't timed.
KERNEL(THREADS) spin(u32 cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
