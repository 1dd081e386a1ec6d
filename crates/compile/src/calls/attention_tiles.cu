// Products of tiles of 64 rows in shared memory, by a block of four warps. Hopper runs those of half
// types in the background. Any other is done when its call returns.

enum { FORWARD, QUERIES, KEYS };
constexpr int THREADS = 128, TILE = 64;
// A piece has 16 bytes, a step of a product takes two pieces of each row, and a row of a panel has eight.
constexpr int PIECE = 16 / sizeof(ELEMENT), STEP = 2 * PIECE, PANEL = 8 * PIECE;
constexpr int STEPS = (WIDTH + STEP - 1) / STEP, PANELS = (WIDTH + PANEL - 1) / PANEL, SUM_PANELS = (WIDTH + 63) / 64;

// Pieces are swizzled, as Hopper's tensor cores expect. That also keeps the pieces of eight rows in
// different banks.
struct Tile {
    ELEMENT panels[PANELS][TILE][PANEL];
    INLINE ELEMENT* piece(int row, int column) { return &panels[column / PANEL][row][((column / PIECE ^ row) & 7) * PIECE]; }
};

// A thread has values of two rows, eight apart, and of a pair of columns in each eight.
typedef float Scores[TILE / 8][4];
typedef unsigned Weights[TILE / STEP][4];
typedef Scores Sums[SUM_PANELS];

// Rows from `count` on, and columns from WIDTH on, are zeros.
INLINE void start_tile(Tile& to, const ELEMENT* from, int stride, int first_row, int count) {
    EACH(i, TILE / 16) {
        const int row = 16 * i + threadIdx.x / 8;
        const ELEMENT* start = from + min(first_row + row, count - 1) * stride;
        EACH(panel, PANELS) {
            const int column = PANEL * panel + threadIdx.x % 8 * PIECE;
            if (column < STEP * STEPS) start_copy(to.piece(row, column), start + min(column, WIDTH - PIECE), first_row + row < count && column < WIDTH);
        }
    }
}

#if IS_F32

// The tensor cores truncate to TF32, so adding half of its last place rounds. A NaN stays one.
INLINE unsigned for_product(unsigned bits) {
    return __float_as_uint(fmaf(__uint_as_float(bits & 0xff800000u), 1.0f / 2048, __uint_as_float(bits)));
}

// A product expects a thread's two columns four apart, but they are neighbours. `start_mix` takes the
// other factor's rows in the same changed order, so no values move between threads.
INLINE void round_weights(Weights& to, const Scores& from) {
    EACH(eight, TILE / 8) EACH(i, 4) to[eight][i] = for_product(__float_as_uint(from[eight][i % 2 * 2 + i / 2]));
}

#else

INLINE unsigned for_product(unsigned bits) { return bits; }

INLINE void round_weights(Weights& to, const Scores& from) {
    EACH(sixteen, TILE / 16) EACH(i, 4) {
        const float* two = &from[2 * sixteen + i / 2][i % 2 * 2];
        to[sixteen][i] = pair(ELEMENT(), two[0], two[1]);
    }
}

#endif

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !IS_F32

// As many as a multiprocessor's registers hold, with few or none spilt.
constexpr int LEAST_BLOCKS = WIDTH > 128 ? 1 : (WIDTH <= 64 ? 3 : 2) + (PASS == FORWARD || (PASS == QUERIES && WIDTH <= 64 && !HAS_DROPOUT)) - HAS_BIAS;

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

constexpr int LEAST_BLOCKS = PANELS == 1 ? 3 : PANELS == 2 ? 2 : 1;

INLINE void start_scores(Scores& scores, Tile& own, Tile& others) {
    const int lane = threadIdx.x % 32;
    EACH(eight, TILE / 8) EACH(i, 4) scores[eight][i] = 0.0f;
    EACH(step, STEPS) {
        unsigned a[4], b[4];
        load_matrices<false>(a, own.piece(threadIdx.x / 32 * 16 + lane % 16, STEP * step + lane / 16 * PIECE));
        EACH(i, 4) a[i] = for_product(a[i]);
        EACH(sixteen, TILE / 16) {
            load_matrices<false>(b, others.piece(16 * sixteen + lane / 16 * 8 + lane % 8, STEP * step + lane / 8 % 2 * PIECE));
            EACH(i, 2) multiply(ELEMENT(), scores[2 * sixteen + i], a, for_product(b[2 * i]), for_product(b[2 * i + 1]));
        }
    }
}

INLINE void start_mix(Sums& sums, const Weights& weights, Tile& others) {
    const int lane = threadIdx.x % 32;
    EACH(part, TILE / STEP) EACH(step, STEPS) {
        unsigned b[4];
#if IS_F32
        // No instruction transposes words of 32 bits, so each thread reads its own.
        EACH(i, 2) b[i] = for_product(__float_as_uint(others.piece(8 * part + lane % 4 * 2 + i, 8 * step + lane / 16 * 4)[lane / 4 % 4]));
        multiply(ELEMENT(), sums[step / 8][step % 8], weights[part], b[0], b[1]);
#else
        load_matrices<true>(b, others.piece(16 * part + lane % 16, 16 * step + lane / 16 * 8));
        EACH(i, 2) multiply(ELEMENT(), sums[step / 4][step % 4 * 2 + i], weights[part], b[2 * i], b[2 * i + 1]);
#endif
    }
}

INLINE void await(Scores&) {}

#endif
