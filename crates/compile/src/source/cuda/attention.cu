// Attention and its gradients without the matrix of scores, after FlashAttention-2.
//
// A warp keeps 16 · SLABS rows of its own in registers, and tiles of 64 other rows go by in shared
// memory. Its own are queries, except in the pass for keys, where every matrix is transposed. No sum
// crosses a block, so the results repeat to the bit.
//
//   pass      own                   others                results
//   FORWARD   queries               keys, values          the output, and the softmax's statistics
//   QUERIES   queries, gradient     keys, values          their gradient, and the terms for KEYS
//   KEYS      keys, values          queries, gradient     their two gradients
//
// Scores stay unscaled until they are exponentiated.

enum { FORWARD, QUERIES, KEYS };
enum { CLEAR, MIXED, MASKED };
constexpr int TILE = 64, THREADS = 32 * WARPS, OWN = 16 * SLABS * WARPS;
// A row in shared memory is padded so that eight of them lie in different banks.
constexpr int STEPS = (WIDTH + 15) / 16, PITCH = 16 * STEPS + 8;
constexpr float LOG2_E = 1.4426950408889634f;

// What the backward pass knows of a query: its greatest score, the logarithm of its softmax's sum, and
// the product of its output with that output's gradient.
struct alignas(16) Terms { float most, log_sum, delta, unused; };
struct Stage { ELEMENT rows[2][TILE][PITCH]; Terms terms[TILE]; };

typedef unsigned Rows[SLABS][STEPS][4];
typedef float Scores[SLABS][TILE / 8][4];
typedef float Sums[SLABS][2 * STEPS][4];

// A thread has values of two rows in each slab, eight apart, and of pairs of columns in each eight.
#define EACH_ROW EACH(slab, SLABS) EACH(half, 2)
#define EACH_SCORE EACH(eight, TILE / 8) EACH(side, 2)
#define ROW (first_row + 16 * slab + 8 * half)
#define COLUMN (8 * eight + 2 * (lane % 4) + side)
#define AT [slab][eight][2 * half + side]

INLINE void load_rows(Rows& to, const ELEMENT* from, int stride, int first_row, int count, int lane) {
    EACH_ROW EACH(step, STEPS) EACH(part, 2) {
        const int column = 16 * step + 8 * part + 2 * (lane % 4);
        const bool is_there = ROW < count && 16 * step + 8 * part < WIDTH;
        to[slab][step][2 * part + half] = is_there ? *(const unsigned*)(from + ROW * stride + column) : 0;
    }
}

INLINE void save_rows(ELEMENT* to, int stride, const Sums& sums, const float (&factors)[SLABS][2], int first_row, int count, int lane) {
    EACH_ROW EACH(eight, WIDTH / 8) if (ROW < count) {
        const float factor = factors[slab][half], *two = &sums[slab][eight][2 * half];
        *(unsigned*)(to + ROW * stride + 8 * eight + 2 * (lane % 4)) = pair(ELEMENT(), two[0] * factor, two[1] * factor);
    }
}

// scores = own · othersᵀ
INLINE void score(Scores& scores, const Rows& own, const ELEMENT (&others)[TILE][PITCH], int lane) {
    EACH_ROW EACH_SCORE scores AT = 0.0f;
    EACH(step, STEPS) EACH(sixteen, TILE / 16) {
        unsigned b[4];
        load_matrices<false>(b, &others[16 * sixteen + lane / 16 * 8 + lane % 8][16 * step + lane / 8 % 2 * 8]);
        EACH(slab, SLABS) EACH(i, 2) multiply(ELEMENT(), scores[slab][2 * sixteen + i], own[slab][step], b[2 * i], b[2 * i + 1]);
    }
}

// sums += weights · others
INLINE void mix(Sums& sums, const Scores& weights, const ELEMENT (&others)[TILE][PITCH], int lane) {
    EACH(sixteen, TILE / 16) {
        unsigned a[SLABS][4];
        EACH(slab, SLABS) EACH(i, 4) {
            const float* two = &weights[slab][2 * sixteen + i / 2][i % 2 * 2];
            a[slab][i] = pair(ELEMENT(), two[0], two[1]);
        }
        EACH(step, STEPS) {
            unsigned b[4];
            load_matrices<true>(b, &others[16 * sixteen + lane % 16][16 * step + lane / 16 * 8]);
            EACH(slab, SLABS) EACH(i, 2) multiply(ELEMENT(), sums[slab][2 * step + i], a[slab], b[2 * i], b[2 * i + 1]);
        }
    }
}

template <class Combine>
INLINE float along_row(float x, Combine combine) {
    x = combine(x, __shfl_xor_sync(~0u, x, 1));
    return combine(x, __shfl_xor_sync(~0u, x, 2));
}

#define TENSOR(name) const ELEMENT* __restrict__ name, int name##_batch, int name##_head, int name##_row
#define BY_SCORE(type, name) const type* __restrict__ name, int name##_batch, int name##_head, int name##_query, int name##_key
#define SEEK(name) name += batch * name##_batch + head * name##_head

KERNEL(32 * WARPS, LEAST_BLOCKS) kernel(TENSOR(q), TENSOR(k), TENSOR(v), TENSOR(gradient), BY_SCORE(unsigned char, mask), BY_SCORE(float, bias),
                          const unsigned* key, BY_SCORE(unsigned char, summary), const ELEMENT* output, float* statistics,
                          Terms* terms, ELEMENT* first_result, ELEMENT* second_result, int heads, int queries, int keys,
                          float scale, float fill, float keep, float gain, float empty) {
    DYNAMIC_SHARED(memory);
    Stage* stages = (Stage*)memory;
    const int own_count = PASS == KEYS ? keys : queries, other_count = PASS == KEYS ? queries : keys;
    const int tiles = (other_count + TILE - 1) / TILE, parts = (own_count + OWN - 1) / OWN, matrices = gridDim.x / parts;
    // Under a causal mask, the blocks with the most work go first.
    const int part = PASS == KEYS ? blockIdx.x / matrices : parts - 1 - blockIdx.x / matrices;
    const int matrix = blockIdx.x % matrices, batch = matrix / heads, head = matrix % heads;
    const int lane = threadIdx.x % 32, warp_row = part * OWN + threadIdx.x / 32 * 16 * SLABS, first_row = warp_row + lane / 4;
    SEEK(q), SEEK(k), SEEK(v), SEEK(gradient), SEEK(mask), SEEK(bias), SEEK(summary);
    statistics += 2 * matrix * queries;
    terms += matrix * ((queries + TILE - 1) / TILE * TILE);
    const int result_start = (batch * own_count * heads + head) * WIDTH, result_stride = heads * WIDTH;
    const unsigned first_key = HAS_DROPOUT ? key[0] : 0, second_key = HAS_DROPOUT ? key[1] : 0;
    const float exponent = scale * LOG2_E;

    auto state = [&](int row, int tile) -> int {
        const int own = min(row, own_count - 1) / TILE;
        return !HAS_MASK ? CLEAR : PASS == KEYS ? summary[tile * summary_query + own * summary_key] : summary[own * summary_query + tile * summary_key];
    };
    auto next_needed = [&](int tile) {
        for (; HAS_MASK && !HAS_FINITE_FILL && tile < tiles; tile++) {
            bool is_needed = false;
            EACH(i, OWN / TILE) is_needed |= state(part * OWN + i * TILE, tile) != MASKED;
            if (is_needed) break;
        }
        return tile;
    };
    auto fetch = [&](Stage& stage, int tile) {
        EACH(i, (TILE * 2 * STEPS + THREADS - 1) / THREADS) {
            const int piece = i * THREADS + threadIdx.x, row = piece / (2 * STEPS), column = piece % (2 * STEPS) * 8;
            const bool is_there = tile * TILE + row < other_count && column < WIDTH;
            const int from = is_there ? tile * TILE + row : 0, start = is_there ? column : 0;
            if (row >= TILE) break;
            start_copy(&stage.rows[0][row][column], (PASS == KEYS ? q + from * q_row : k + from * k_row) + start, is_there);
            start_copy(&stage.rows[1][row][column], (PASS == KEYS ? gradient + from * gradient_row : v + from * v_row) + start, is_there);
        }
        if (PASS == KEYS && threadIdx.x < TILE) start_copy(&stage.terms[threadIdx.x], terms + tile * TILE + threadIdx.x, true);
    };

    int tile = next_needed(0);
    if (tile < tiles) fetch(stages[0], tile);
    Rows own, second_own;
    load_rows(own, PASS == KEYS ? k : q, PASS == KEYS ? k_row : q_row, first_row, own_count, lane);
    if (PASS != FORWARD) load_rows(second_own, PASS == KEYS ? v : gradient, PASS == KEYS ? v_row : gradient_row, first_row, own_count, lane);
    Sums sums = {}, second_sums = {};
    // In the forward pass `log_sum` is this thread's part of the sum itself.
    Terms known[SLABS][2];
    EACH_ROW known[slab][half] = {-infinity(), 0.0f, 0.0f, 0.0f};
    if (PASS == QUERIES) {
        Rows outputs;
        load_rows(outputs, output + result_start, result_stride, first_row, queries, lane);
        EACH_ROW {
            float delta = 0.0f;
            EACH(step, STEPS) EACH(i, 2) EACH(side, 2) {
                const ELEMENT a = {(unsigned short)(outputs[slab][step][2 * i + half] >> 16 * side)};
                const ELEMENT b = {(unsigned short)(second_own[slab][step][2 * i + half] >> 16 * side)};
                delta = fmaf(widen(a), widen(b), delta);
            }
            delta = along_row(delta, Sum());
            // A query past the end gets no weight.
            known[slab][half] = {0.0f, infinity(), 0.0f, 0.0f};
            if (ROW < queries) known[slab][half] = {statistics[2 * ROW], statistics[2 * ROW + 1], delta, 0.0f};
            if (lane % 4 == 0 && ROW / TILE <= (queries - 1) / TILE) terms[ROW] = known[slab][half];
        }
    }

    for (int turn = 0; tile < tiles; turn++) {
        const int current = tile, masking = state(warp_row, tile);
        const Stage& stage = stages[turn % 2];
        tile = next_needed(tile + 1);
        await_copies();
        __syncthreads();
        if (tile < tiles) fetch(stages[(turn + 1) % 2], tile);
        if (masking == MASKED && !HAS_FINITE_FILL) continue;

        Scores scores, slopes;
        score(scores, own, stage.rows[0], lane);
        if (PASS != FORWARD) score(slopes, second_own, stage.rows[1], lane);
        // One bit for each of this thread's scores that the fill has replaced.
        unsigned filled[SLABS] = {};
        if (HAS_BIAS || masking != CLEAR || (PASS != KEYS && (current + 1) * TILE > keys)) {
                        // Otherwise each score's address is computed before the loop, and takes a register.
            const int row_now = opaque(first_row);
            EACH_ROW EACH_SCORE {
                const int own_row = min(ROW - first_row + row_now, own_count - 1), other = min(current * TILE + COLUMN, other_count - 1);
                const int query = PASS == KEYS ? other : own_row, place = PASS == KEYS ? own_row : other;
                if (HAS_MASK && mask[query * mask_query + place * mask_key]) {
                    scores AT = fill;
                    filled[slab] |= 1u << (4 * eight + 2 * half + side);
                }
                if (HAS_BIAS) {
                    const float addend = bias[query * bias_query + place * bias_key];
                    scores AT += addend == -infinity() ? addend : Max()(addend * (1.0f / scale), -1e30f);
                }
                if (PASS != KEYS && current * TILE + COLUMN >= keys) scores AT = -infinity();
            }
        }
        auto is_kept = [&](int row, int column) {
            const unsigned other = current * TILE + column, query = PASS == KEYS ? other : row, place = PASS == KEYS ? row : other;
            return !HAS_DROPOUT || uniform(first_key, second_key, (matrix * queries + query) * keys + place) < keep;
        };
        // A huge score must cancel exactly, which it doesn't in one fused product.
        auto weight = [&](float x, float most, float log_sum) {
            if (HAS_FINITE_FILL || HAS_BIAS || PASS == KEYS) return power_of_two(fmaf(x - most, exponent, -log_sum));
            return power_of_two(fmaf(x, exponent, -fmaf(most, exponent, log_sum)));
        };

        if (PASS == FORWARD) {
            EACH_ROW {
                Terms& row = known[slab][half];
                float most = row.most;
                EACH_SCORE most = fmaxf(most, scores AT);
                most = along_row(most, [](float a, float b) { return fmaxf(a, b); });
                const float shift = most == -infinity() ? 0.0f : most, decay = power_of_two((row.most - shift) * exponent);
                row.most = most;
                row.log_sum *= decay;
                EACH(eight, 2 * STEPS) EACH(side, 2) sums AT *= decay;
                EACH_SCORE {
                    const float power = weight(scores AT, shift, 0.0f);
                    row.log_sum += power;
                    scores AT = is_kept(ROW, COLUMN) ? power : 0.0f;
                }
            }
            mix(sums, scores, stage.rows[1], lane);
        } else {
            EACH_SCORE EACH_ROW {
                const Terms query = PASS == KEYS ? stage.terms[COLUMN] : known[slab][half];
                const float power = weight(scores AT, query.most, query.log_sum);
                const bool keeps = is_kept(ROW, COLUMN);
                const bool is_filled = HAS_FINITE_FILL && filled[slab] >> (4 * eight + 2 * half + side) & 1;
                slopes AT = is_filled ? 0.0f : power * fmaf(keeps ? slopes AT : 0.0f, gain, -query.delta);
                scores AT = keeps ? power : 0.0f;
            }
            if (PASS == KEYS) mix(second_sums, scores, stage.rows[1], lane);
            mix(sums, slopes, stage.rows[0], lane);
        }
    }

    float factors[SLABS][2];
    EACH_ROW {
        factors[slab][half] = scale;
        if (PASS == FORWARD) {
            const Terms row = known[slab][half];
            const float sum = along_row(row.log_sum, Sum());
            factors[slab][half] = sum == 0.0f ? empty : gain / sum;
            if (lane % 4 == 0 && ROW < queries) {
                statistics[2 * ROW] = sum == 0.0f ? 0.0f : row.most;
                statistics[2 * ROW + 1] = sum == 0.0f ? infinity() : log2f(sum);
            }
        }
    }
    save_rows(first_result + result_start, result_stride, sums, factors, first_row, own_count, lane);
    if (PASS == KEYS) {
        EACH_ROW factors[slab][half] = gain;
        save_rows(second_result + result_start, result_stride, second_sums, factors, first_row, own_count, lane);
    }
}
