// A block takes one sample, frame by frame. The reversed recursion counts the frames and the states from
// their ends. The sums of the last two frames are in shared memory, or in `spare` if they don't fit.

KERNEL(512) kernel(const float* __restrict__ emissions, const int* __restrict__ labels, const int* __restrict__ frame_counts, const int* __restrict__ state_counts, float* __restrict__ results, float* spare, int most_frames, int most_states, int is_reversed) {
    BEGIN;
    constexpr int THREADS = 512, SHARED_STATES = 2048;
    __shared__ float in_shared[2 * SHARED_STATES];
    const int sample = blockIdx.x, frames = frame_counts[sample];
    const int states = Max()(1, Min()(state_counts[sample], most_states));
    float* sums = states <= SHARED_STATES ? in_shared : spare + 2 * (long long)sample * most_states;
    emissions += sample * most_frames * most_states;
    results += sample * most_frames * most_states;
    labels += sample * most_states;

    for (int step = 0; step < frames; step++) {
        const int frame = is_reversed ? frames - 1 - step : step;
        const float* earlier = sums + (step + 1) % 2 * states;
        float* latest = sums + step % 2 * states;
        for (int own = threadIdx.x; own < states; own += THREADS) {
            const int state = is_reversed ? states - 1 - own : own;
            const float emission = emissions[frame * most_states + state];
            float sum = own < 2 ? 0.0f : -infinity();
            if (step > 0) {
                // An alignment may skip the blank between two labels that differ.
                const int later = is_reversed ? state + 2 : state;
                const bool may_skip = own >= 2 && labels[later] != labels[0] && labels[later] != labels[later - 2];
                const float a = earlier[own], b = own >= 1 ? earlier[own - 1] : -infinity(), c = may_skip ? earlier[own - 2] : -infinity();
                const float most = Max()(a, Max()(b, c));
                sum = is_infinite(most) ? most : most + logf(expf(a - most) + expf(b - most) + expf(c - most));
            }
            results[frame * most_states + state] = sum;
            latest[own] = sum + emission;
        }
        __syncthreads();
    }
    // No alignment reaches the padding.
    for (int frame = 0; frame < most_frames; frame++)
        for (int state = (frame < frames ? states : 0) + threadIdx.x; state < most_states; state += THREADS)
            results[frame * most_states + state] = -infinity();
}
