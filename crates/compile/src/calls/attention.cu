// Attention and its gradients without the matrix of scores, after FlashAttention-2.
//
// A block keeps a tile of 64 rows of its own, and tiles of other rows go by. Its own are queries, except
// in the pass for keys, where every matrix is transposed. No sum crosses a block, so the results repeat
// to the bit.
//
//   pass      own                   others                results
//   FORWARD   queries               keys, values          the output, and the softmax's statistics
//   QUERIES   queries, gradient     keys, values          their gradient, the scores' gradient, and the terms for KEYS
//   KEYS      keys, values          queries, gradient     their two gradients
//
// GIVES_FIRST and GIVES_SECOND say which of a backward pass's two gradients are wanted.
// Without a bias, scores stay unscaled until they are exponentiated.

enum { CLEAR, MIXED, MASKED };
constexpr bool SAVES_SLOPES = PASS == QUERIES && GIVES_SECOND, MIXES_SECOND = PASS == KEYS && GIVES_SECOND;
constexpr bool HAS_SLOPES = PASS != FORWARD && GIVES_FIRST;
constexpr float LOG2_E = 1.4426950408889634f;

// What the backward pass knows of a query: the product of its output with that output's gradient, the
// logarithm of its softmax's sum, and its greatest score.
struct alignas(16) Terms { float delta, log_sum, most, unused; };
struct Stage { Tile tiles[2]; Terms terms[TILE]; };

#define EACH_SCORE EACH(eight, TILE / 8) EACH(side, 2)
#define ROW (first_row + 8 * half)
#define COLUMN (8 * eight + 2 * (lane % 4) + side)
#define AT [eight][2 * half + side]
#define BIT (1u << (4 * eight + 2 * half + side))

// A warp's rows pass through its part of a `spare` tile, so that each thread writes 16 bytes at once.
INLINE void save_rows(ELEMENT* to, int stride, const Sums& sums, const float (&factors)[2], int first_row, int count, Tile& spare) {
    constexpr int PIECES = WIDTH / PIECE;
    const int lane = threadIdx.x % 32;
    EACH(half, 2) EACH(eight, WIDTH / 8) {
        const float factor = factors[half], *two = &sums[eight / 8][eight % 8][2 * half];
#if IS_F32
        save(spare.piece(ROW % TILE, 8 * eight + lane % 4 / 2 * 4) + lane % 2 * 2, {two[0] * factor, two[1] * factor});
#else
        *(unsigned*)(spare.piece(ROW % TILE, 8 * eight) + 2 * (lane % 4)) = pair(ELEMENT(), two[0] * factor, two[1] * factor);
#endif
    }
    __syncwarp();
    EACH(i, STEPS) {
        const int piece = 32 * i + lane, row = first_row / 16 * 16 + piece / PIECES, column = piece % PIECES * PIECE;
        if (piece < 16 * PIECES && row < count) *(Pack<ELEMENT, PIECE>*)(to + row * stride + column) = *(Pack<ELEMENT, PIECE>*)spare.piece(row % TILE, column);
    }
}

template <class Combine>
INLINE float along_row(float x, Combine combine) {
    x = combine(x, __shfl_xor_sync(~0u, x, 1));
    return combine(x, __shfl_xor_sync(~0u, x, 2));
}

#define TENSOR(name) const ELEMENT* __restrict__ name, int name##_batch, int name##_head, int name##_row
#define BY_SCORE(type, name) const type* __restrict__ name, int name##_batch, int name##_head, int name##_query, int name##_key
#define SEEK(name, own_head) name += batch * name##_batch + own_head * name##_head

KERNEL(THREADS, LEAST_BLOCKS) kernel(TENSOR(q), TENSOR(k), TENSOR(v), TENSOR(gradient), BY_SCORE(float, bias), const unsigned* key,
                                     BY_SCORE(unsigned, summary), const ELEMENT* output, float* statistics, Terms* terms,
                                     ELEMENT* first_result, ELEMENT* second_result, int heads, int group, int queries, int keys, int section,
                                     float scale, float fill, float keep, float gain, float empty) {
    BEGIN;
    DYNAMIC_SHARED(memory);
    Stage* stages = (Stage*)memory;
    const int own_count = PASS == KEYS ? keys : queries, other_count = PASS == KEYS ? queries : keys;
    const int tiles = (other_count + TILE - 1) / TILE, parts = (own_count + TILE - 1) / TILE, matrices = gridDim.x / parts;
    // Under a causal mask, a section's blocks with the most work go first.
    const int first_matrix = blockIdx.x / parts / section * section, in_section = min(section, matrices - first_matrix);
    const int turn_in_section = (blockIdx.x - first_matrix * parts) / in_section, part = PASS == KEYS ? turn_in_section : parts - 1 - turn_in_section;
    const int matrix = first_matrix + (blockIdx.x - first_matrix * parts) % in_section, batch = matrix / heads, head = matrix % heads;
    const int lane = threadIdx.x % 32, first_row = part * TILE + threadIdx.x / 32 * 16 + lane / 4;
    SEEK(q, head), SEEK(k, head / group), SEEK(v, head / group), SEEK(gradient, head), SEEK(bias, head), SEEK(summary, head);
    statistics += 2 * matrix * queries;
    terms += matrix * ((queries + TILE - 1) / TILE * TILE);
    const int result_start = (batch * own_count * heads + head) * WIDTH, result_stride = heads * WIDTH;
    const unsigned first_key = HAS_DROPOUT ? key[0] : 0, second_key = HAS_DROPOUT ? key[1] : 0;
    const float exponent = HAS_BIAS ? LOG2_E : scale * LOG2_E;

    auto summary_of = [&](int tile) {
        return summary + (PASS == KEYS ? tile * summary_query + part * summary_key : part * summary_query + tile * summary_key);
    };
    // A bit for each of the 32 tiles from `window` on: whether it is yet to be taken, and whether it is clear.
    int window = -32;
    unsigned due = 0, clear = 0;
    auto next_needed = [&](int tile) {
        if (!HAS_MASK) return tile;
        while (due == 0) {
            if ((window += 32) >= tiles) return tiles;
            const int state = summary_of(min(window + lane, tiles - 1))[2 * THREADS];
            due = __ballot_sync(~0u, window + lane < tiles && (HAS_FINITE_FILL || SAVES_SLOPES || state != MASKED));
            clear = __ballot_sync(~0u, state == CLEAR);
        }
        tile = window + __ffs(due) - 1;
        due &= due - 1;
        return tile;
    };
    auto fetch = [&](Stage& stage, int tile) {
        start_tile(stage.tiles[0], PASS == KEYS ? q : k, PASS == KEYS ? q_row : k_row, tile * TILE, other_count);
        start_tile(stage.tiles[1], PASS == KEYS ? gradient : v, PASS == KEYS ? gradient_row : v_row, tile * TILE, other_count);
        if (PASS == KEYS && threadIdx.x < TILE) start_copy(&stage.terms[threadIdx.x], terms + tile * TILE + threadIdx.x, true);
    };
    // The difference comes first. In one fused product a huge score wouldn't cancel, and would overflow.
    auto weight = [&](float x, const Terms& query) { return power_of_two(fmaf(x - query.most, exponent, -query.log_sum)); };

    Tile* own = (Tile*)(stages + 2);
    start_tile(own[0], PASS == KEYS ? k : q, PASS == KEYS ? k_row : q_row, part * TILE, own_count);
    if (PASS != FORWARD) start_tile(own[1], PASS == KEYS ? v : gradient, PASS == KEYS ? v_row : gradient_row, part * TILE, own_count);
    int tile = next_needed(0);
    if (tile < tiles) fetch(stages[0], tile);
    Terms known[2];
    if (PASS == QUERIES) EACH(half, 2) {
        const int row = min(ROW, queries - 1);
        float delta = 0.0f;
        EACH(i, (WIDTH + 31) / 32) {
            const int column = 32 * i + lane % 4 * 8;
            float outputs[8], slopes[8];
            load(outputs, output + result_start + row * result_stride + column, column < WIDTH);
            load(slopes, gradient + row * gradient_row + column, column < WIDTH);
            EACH(e, 8) delta = fmaf(outputs[e], slopes[e], delta);
        }
        delta = along_row(delta, Sum());
        // A query that is past the end or has no keys gets no weight, even if its output is NaN.
        const float log_sum = ROW < queries ? statistics[2 * row + 1] : infinity();
        known[half] = Terms{log_sum == infinity() ? 0.0f : delta, log_sum, statistics[2 * row], 0.0f};
        if (lane % 4 == 0) terms[ROW] = known[half];
    }

    Sums sums = {}, second_sums = {};
    // Each row's greatest score so far, and this thread's part of its softmax's sum.
    float mosts[2] = {-infinity(), -infinity()}, totals[2] = {};
    for (int turn = 0; tile < tiles; turn++) {
        const int current = tile;
        const bool is_clear = !HAS_MASK || clear >> current % 32 & 1;
        // One bit for each of this thread's scores that the fill replaces.
        const unsigned filled = is_clear ? 0 : summary_of(current)[(PASS == KEYS ? THREADS : 0) + threadIdx.x];
        Stage& stage = stages[turn % 2];
        tile = next_needed(tile + 1);
        await_copies();
        __syncthreads();
        Scores scores, slopes;
        start_scores(scores, own[0], stage.tiles[0]);
        if (HAS_SLOPES) start_scores(slopes, own[1], stage.tiles[1]);
        if (tile < tiles) fetch(stages[(turn + 1) % 2], tile);
        await(scores);
        if (HAS_SLOPES) await(slopes);

        if (!HAS_BIAS && !is_clear) EACH(half, 2) EACH_SCORE if (filled & BIT) scores AT = fill;
        if (HAS_BIAS) {
            // Otherwise each score's address is computed before the loop, and takes a register.
            const int row_now = opaque(first_row);
            EACH(half, 2) EACH_SCORE {
                const int own_row = min(row_now + 8 * half, own_count - 1), other = min(current * TILE + COLUMN, other_count - 1);
                const float addend = bias[PASS == KEYS ? other * bias_query + own_row * bias_key : own_row * bias_query + other * bias_key];
                // A fill of minus infinity also hides a bias that isn't finite.
                scores AT = filled & BIT ? (HAS_FINITE_FILL ? fill + addend : fill) : fmaf(scores AT, scale, addend);
            }
        }
        if (PASS != KEYS && (current + 1) * TILE > keys) EACH(half, 2) EACH_SCORE if (COLUMN >= keys - current * TILE) scores AT = -infinity();
        auto is_kept = [&](int row, int column) {
            const unsigned other = current * TILE + column, query = PASS == KEYS ? other : row, place = PASS == KEYS ? row : other;
            return !HAS_DROPOUT || uniform(first_key, second_key, (matrix * queries + query) * keys + place) < keep;
        };

        Weights weights, second_weights;
        if (PASS == FORWARD) {
            EACH(half, 2) {
                float most = mosts[half];
                EACH_SCORE most = fmaxf(most, scores AT);
                most = along_row(most, [](float a, float b) { return fmaxf(a, b); });
                const Terms row = {0.0f, 0.0f, most == -infinity() ? 0.0f : most, 0.0f};
                const float decay = power_of_two((mosts[half] - row.most) * exponent);
                mosts[half] = most;
                totals[half] *= decay;
                EACH(eight, STEP * STEPS / 8) EACH(side, 2) sums[eight / 8][eight % 8][2 * half + side] *= decay;
                EACH_SCORE {
                    const float power = weight(scores AT, row);
                    totals[half] += power;
                    scores AT = is_kept(ROW, COLUMN) ? power : 0.0f;
                }
            }
            round_weights(weights, scores);
            start_mix(sums, weights, stage.tiles[1]);
        } else {
            EACH_SCORE EACH(half, 2) {
                const Terms query = PASS == KEYS ? stage.terms[COLUMN] : known[half];
                const float power = weight(scores AT, query);
                const bool keeps = is_kept(ROW, COLUMN);
                const float slope = HAS_SLOPES ? power * fmaf(keeps ? slopes AT : 0.0f, gain, -query.delta) : 0.0f;
                // A bias is added to the fill too, so it has a gradient where the products have none.
                if (SAVES_SLOPES && ROW < queries && current * TILE + COLUMN < keys)
                    narrow(second_result[(matrix * queries + ROW) * keys + current * TILE + COLUMN], slope);
                slopes AT = HAS_FINITE_FILL && filled & BIT ? 0.0f : slope;
                scores AT = keeps ? power : 0.0f;
            }
            if (HAS_SLOPES) round_weights(weights, slopes);
            if (MIXES_SECOND) round_weights(second_weights, scores);
            if (HAS_SLOPES) start_mix(sums, weights, stage.tiles[0]);
            if (MIXES_SECOND) start_mix(second_sums, second_weights, stage.tiles[1]);
        }
        if (GIVES_FIRST) EACH(panel, SUM_PANELS) await(sums[panel]);
        if (MIXES_SECOND) EACH(panel, SUM_PANELS) await(second_sums[panel]);
    }

    // If every tile was masked, the first copies are still under way.
    await_copies();
    __syncthreads();
    float factors[2] = {scale, scale};
    if (PASS == FORWARD) EACH(half, 2) {
        const float sum = along_row(totals[half], Sum());
        factors[half] = sum == 0.0f ? empty : gain / sum;
        if (lane % 4 == 0 && ROW < queries) {
            statistics[2 * ROW] = sum == 0.0f ? 0.0f : mosts[half];
            statistics[2 * ROW + 1] = sum == 0.0f ? infinity() : log2f(sum);
        }
    }
    if (GIVES_FIRST) save_rows(first_result + result_start, result_stride, sums, factors, first_row, own_count, own[0]);
    if (MIXES_SECOND) save_rows(second_result + result_start, result_stride, second_sums, {gain, gain}, first_row, own_count, own[1]);
}
