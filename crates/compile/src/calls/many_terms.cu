// Adds a fixed number of matrices of any float type. Each covers `count` columns of the result from `start`
// on, and an unused one covers none. The result is 0 where no term covers it.

INLINE float read(const void* from, int type, int place) {
    return type == 0 ? ((const float*)from)[place] : type == 1 ? widen(((const bf16*)from)[place]) : widen(((const f16*)from)[place]);
}

#define PARAMETERS(n) , const void* from_##n, int type_##n, int start_##n, int count_##n
#define ADD(n) \
    if ((unsigned)(column - start_##n) < (unsigned)count_##n) { \
        sum += read(from_##n, type_##n, row * count_##n + column - start_##n); \
        is_covered = true; \
    }

KERNEL(THREADS) kernel(RESULT* result, int len, int width EACH_TERM(PARAMETERS)) {
    BEGIN;
    const unsigned place = blockIdx.x * THREADS + threadIdx.x;
    if (place >= (unsigned)len) return;
    const int row = place / width, column = place % width;
    // Adding to -0 changes no value, not even a zero's sign.
    float sum = -0.0f;
    bool is_covered = false;
    EACH_TERM(ADD)
    narrow(result[place], is_covered ? sum : 0.0f);
}
