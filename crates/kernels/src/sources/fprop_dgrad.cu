// A convolution with 3 × 3 taps in space and a stride of 1, or its input's gradient.
//
// A block takes tiles of TILE_ROWS × TILE_COLUMNS pixels and COLUMNS channels until none is left.
// One thread copies; each of two warp groups sums half of the tile's patches of 8 × 8 pixels.
// Frames of padding are skipped, not multiplied.

constexpr u32 ACROSS = TILE_COLUMNS / 8, PATCHES = TILE_ROWS / 8 * ACROSS / 2;
constexpr u32 PITCH = (TILE_COLUMNS + 2) * ROW, TILE_BYTES = (TILE_ROWS + 2) * PITCH;
constexpr u32 TILE_STAGE = round_up(TILE_BYTES, PERIOD), TILE_STAGES = 3;
// A stage of the filter is one row of taps for one chunk.
constexpr u32 TAP_BYTES = COLUMNS * ROW, FILTER_STAGE = 3 * TAP_BYTES, FILTER_STAGES = 4;

// From cuDNN's [output][tap][input] to [tile of channels][frame tap][chunk][9 taps][column][32], swizzled.
// Columns are ordered so that the eight sums that a thread holds of 32 are neighbouring channels.
extern "C" __global__ void arrange_filter(u32 count, const ELEMENT* filter, Pack* arranged, Geometry g, u32 mirrored) {
    BEGIN;
    u32 index = blockIdx.x * blockDim.x + threadIdx.x, chunks = parts(g.source_channels, CHUNK), taps = 9 * g.depth;
    if (index >= count) return;
    u32 column = index / 4 % COLUMNS, rest = index / 4 / COLUMNS, tap = rest % 9 + rest / 9 / chunks % g.depth * 9;
    u32 source = rest / 9 % chunks * CHUNK + (index % 4 ^ column / 2 % 4) * 8;
    u32 channel = rest / taps / chunks * COLUMNS + (column & ~31) + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2;
    Pack pack = {};
    if (source < g.source_channels && channel < g.channels) {
        if (!mirrored) pack = *(const Pack*)(filter + (channel * taps + tap) * g.source_channels + source);
        else EACH(i, 8) pack.at[i] = filter[((source + i) * taps + taps - 1 - tap) * g.channels + channel];
    }
    arranged[index] = pack;
}

struct Tile { u32 channel, column, row, sample, frame, first_tap, end_tap; };

// Frames that skip taps come last, where their short tiles even out the blocks' work.
INLINE Tile locate(u32 index, const Geometry& g) {
    auto take = [&](u32 count) { u32 place = index % count; index /= count; return place; };
    Tile tile;
    tile.channel = take(parts(g.channels, COLUMNS)) * COLUMNS;
    tile.column = take(parts(g.columns, TILE_COLUMNS)) * TILE_COLUMNS;
    tile.row = take(parts(g.rows, TILE_ROWS)) * TILE_ROWS;
    tile.sample = take(g.batch);
    tile.frame = g.before ? g.frames - 1 - index : index;
    tile.first_tap = g.before - min(g.before, tile.frame);
    tile.end_tap = min(g.depth, g.source_frames + g.before - tile.frame);
    return tile;
}

// `bias` and `residual` may be null. `taken` counts the tiles handed out, and is 0 before and after.
extern "C" __global__ __launch_bounds__(384, 1) void fprop_dgrad(const __grid_constant__ TensorMap source, Geometry g, u32 tiles,
        u32* taken, const char* filter, const float* __restrict__ bias, const ELEMENT* __restrict__ residual, ELEMENT* __restrict__ y) {
    __shared__ u64 barriers[2 * (TILE_STAGES + FILTER_STAGES)];
    __shared__ u32 tile_of_stage[TILE_STAGES];
    const u32 pixels = shared_memory(), weights = pixels + TILE_STAGES * TILE_STAGE, chunks = parts(g.source_channels, CHUNK);
    Ring<TILE_STAGES> pixel_ring{(u32)__cvta_generic_to_shared(barriers)};
    Ring<FILTER_STAGES> weight_ring{pixel_ring.barriers + 16 * TILE_STAGES};
    if (threadIdx.x == 0) pixel_ring.create(8), weight_ring.create(8);
    __syncthreads();
    BEGIN;

    const u32 group = warp_group();
    if (group == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        while (threadIdx.x == 256) {
            u32 index = atomicInc(taken, tiles + gridDim.x - 1);
            pixel_ring.await_free();
            tile_of_stage[pixel_ring.stage] = index;
            if (index >= tiles) return pixel_ring.expect(0);
            Tile tile = locate(index, g);
            const char* next = filter + (tile.channel / COLUMNS * g.depth + tile.first_tap) * chunks * 3 * FILTER_STAGE;
            for (u32 tap = tile.first_tap; tap < tile.end_tap; tap++) {
                for (u32 chunk = 0; chunk < chunks; chunk++) {
                    pixel_ring.await_free();
                    pixel_ring.expect(TILE_BYTES);
                    load_box(pixels + pixel_ring.stage * TILE_STAGE, source, pixel_ring.full(), chunk * CHUNK, tile.column - 1,
                             tile.row - 1, tile.frame + tap - g.before, tile.sample);
                    pixel_ring.advance();
                    for (u32 row = 0; row < 3; row++, next += FILTER_STAGE) {
                        weight_ring.await_free();
                        weight_ring.expect(FILTER_STAGE);
                        load_bytes(weights + weight_ring.stage * FILTER_STAGE, next, FILTER_STAGE, weight_ring.full());
                        weight_ring.advance();
                    }
                }
            }
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        const u32 lane = threadIdx.x % 32, top = group * (TILE_ROWS / 2);
        for (;;) {
            pixel_ring.await_full();
            const u32 index = __shfl_sync(~0u, tile_of_stage[pixel_ring.stage], 0);
            if (index >= tiles) return;
            const Tile tile = locate(index, g);
            const u32 channel = tile.channel + lane % 4 * 8, column = tile.column + lane / 4, row = tile.row + top + threadIdx.x / 32 % 4 * 2;
            const u32 corner = (((tile.sample * g.frames + tile.frame) * g.rows + row) * g.columns + column) * g.channels + channel;
            // A thread holds two pixels of each patch, one above the other. Beyond the tensor, -1.
            auto place = [&](int patch, int lower, int chunk) {
                u32 down = patch / ACROSS * 8 + lower, across = patch % ACROSS * 8;
                bool inside = row + down < g.rows && column + across < g.columns && channel + chunk * CHUNK < g.channels;
                return inside ? (int)(corner + (down * g.columns + across) * g.channels + chunk * CHUNK) : -1;
            };

            float sums[PATCHES][COLUMNS / 2];
            EACH(chunk, COLUMNS / CHUNK) {
                Floats start = {};
                if (bias && channel + chunk * CHUNK < g.channels) start = *(const Floats*)(bias + channel + chunk * CHUNK);
                EACH(patch, PATCHES) EACH(i, 16) sums[patch][16 * chunk + i] = start.at[i / 4 * 2 + i % 2];
            }
            pin(sums);
            u32 used_pixels = 0, used_weights = 0, steps = (tile.end_tap - tile.first_tap) * chunks;
            do {
                if (steps == 1 && residual && lane % 4 == 0) {
                    EACH(patch, PATCHES) EACH(lower, 2) EACH(chunk, COLUMNS / CHUNK) {
                        int at = place(patch, lower, chunk);
                        if (at >= 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(residual + at));
                    }
                }
                pixel_ring.await_full();
                _Pragma("unroll 1") for (u32 down = 0; down < 3; down++) {
                    weight_ring.await_full();
                    u64 left = matrix(pixels + pixel_ring.stage * TILE_STAGE + (top + down) * PITCH, 16, PITCH);
                    u64 right = matrix(weights + weight_ring.stage * FILTER_STAGE, 16, 8 * ROW);
                    begin_products();
                    EACH(across, 3) EACH(half, 2) EACH(patch, PATCHES) {
                        u32 shift = patch / ACROSS * 8 * PITCH + (patch % ACROSS * 8 + across) * ROW + 32 * half;
                        multiply<0>(sums[patch], left + shift / 16, right + (across * TAP_BYTES + 32 * half) / 16);
                    }
                    end_run();
                    release(used_pixels), release(used_weights);
                    used_pixels = down == 2 ? pixel_ring.free() : 0, used_weights = weight_ring.free();
                    weight_ring.advance();
                }
                pixel_ring.advance();
            } while (--steps > 0);
            await_sums(sums);
            release(used_pixels), release(used_weights);

            EACH(pixel, 2 * PATCHES) {
                const int patch = pixel / 2, lower = pixel % 2;
                Pack addends[COLUMNS / CHUNK] = {};
                EACH(chunk, COLUMNS / CHUNK) {
                    int at = place(patch, lower, chunk);
                    if (residual && at >= 0) addends[chunk] = *(const Pack*)(residual + at);
                }
                EACH(chunk, COLUMNS / CHUNK) {
                    Floats values = widen(addends[chunk]);
                    EACH(i, 8) values.at[i] += sums[patch][16 * chunk + i / 2 * 4 + 2 * lower + i % 2];
                    int at = place(patch, lower, chunk);
                    if (at >= 0) *(Pack*)(y + at) = narrow(values);
                }
            }
        }
    }
}
