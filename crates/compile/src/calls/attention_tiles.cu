// Products of tiles of 64 rows in shared memory, by a block of four warps. Hopper runs them in the
// background; other GPUs have done each when its call returns.

enum { FORWARD, QUERIES, KEYS };
constexpr int THREADS = 128, TILE = 64, STEPS = (WIDTH + 15) / 16, PANELS = (WIDTH + 63) / 64;

// Pieces of 16 bytes are swizzled, as Hopper's tensor cores expect. That also keeps the pieces of
// eight rows in different banks.
struct Tile {
    ELEMENT panels[PANELS][TILE][64];
    INLINE ELEMENT* piece(int row, int column) { return &panels[column / 64][row][((column / 8 ^ row) & 7) * 8]; }
};

// A thread has values of two rows, eight apart, and of a pair of columns in each eight.
typedef float Scores[TILE / 8][4];
typedef unsigned Weights[TILE / 16][4];
typedef Scores Sums[PANELS];

// Rows from `count` on, and columns from WIDTH on, are zeros.
INLINE void start_tile(Tile& to, const ELEMENT* from, int stride, int first_row, int count) {
    EACH(i, TILE / 16) {
        const int row = 16 * i + threadIdx.x / 8;
        const ELEMENT* start = from + min(first_row + row, count - 1) * stride;
        EACH(panel, PANELS) {
            const int column = 64 * panel + threadIdx.x % 8 * 8;
            if (column < 16 * STEPS) start_copy(to.piece(row, column), start + min(column, WIDTH - 8), first_row + row < count && column < WIDTH);
        }
    }
}

INLINE void round_weights(Weights& to, const Scores& from) {
    EACH(sixteen, TILE / 16) EACH(i, 4) {
        const float* two = &from[2 * sixteen + i / 2][i % 2 * 2];
        to[sixteen][i] = pair(ELEMENT(), two[0], two[1]);
    }
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// As many as a multiprocessor's registers hold, with few or none spilt.
constexpr int LEAST_BLOCKS = (WIDTH <= 64 ? 3 : 2) + (PASS == FORWARD || (PASS == QUERIES && WIDTH <= 64 && !HAS_DROPOUT)) - HAS_BIAS;

// scores = own · othersᵀ
INLINE void start_scores(Scores& scores, Tile& own, Tile& others) {
    begin_products();
    EACH(step, STEPS) multiply_group(scores, own.panels[step / 4][0] + step % 4 * 16, others.panels[step / 4][0] + step % 4 * 16, step > 0);
    end_products();
}

// sums += weights · others
INLINE void start_mix(Sums& sums, const Weights& weights, Tile& others) {
    EACH(panel, PANELS) pin(sums[panel]);
    begin_products();
    EACH(sixteen, TILE / 16) EACH(panel, PANELS)
        multiply_group(sums[panel], weights[sixteen], others.panels[panel][16 * sixteen], true);
    end_products();
}

INLINE void await(Scores& scores) { await_products(), pin(scores); }

#else

constexpr int LEAST_BLOCKS = WIDTH <= 64 ? 3 : 2;

INLINE void start_scores(Scores& scores, Tile& own, Tile& others) {
    const int lane = threadIdx.x % 32;
    EACH(eight, TILE / 8) EACH(i, 4) scores[eight][i] = 0.0f;
    EACH(step, STEPS) {
        unsigned a[4], b[4];
        load_matrices<false>(a, own.piece(threadIdx.x / 32 * 16 + lane % 16, 16 * step + lane / 16 * 8));
        EACH(sixteen, TILE / 16) {
            load_matrices<false>(b, others.piece(16 * sixteen + lane / 16 * 8 + lane % 8, 16 * step + lane / 8 % 2 * 8));
            EACH(i, 2) multiply(ELEMENT(), scores[2 * sixteen + i], a, b[2 * i], b[2 * i + 1]);
        }
    }
}

INLINE void start_mix(Sums& sums, const Weights& weights, Tile& others) {
    const int lane = threadIdx.x % 32;
    EACH(sixteen, TILE / 16) EACH(step, STEPS) {
        unsigned b[4];
        load_matrices<true>(b, others.piece(16 * sixteen + lane % 16, 16 * step + lane / 16 * 8));
        EACH(i, 2) multiply(ELEMENT(), sums[step / 4][step % 4 * 2 + i], weights[sixteen], b[2 * i], b[2 * i + 1]);
    }
}

INLINE void await(Scores&) {}

#endif
