// The filter's gradient of a convolution with 3 × 3 taps in space and a stride of 1.
//
// A plane is one frame tap of one chunk of the input. A job is the nine taps of two planes against
// COLUMNS channels of the output's gradient. Several blocks share a job's tiles of 16 × 8 pixels,
// and all jobs cross the frames at one pace, so that they meet in the cache. In a block, each of two
// warp groups sums four taps, and CENTRE columns of the middle one. That leaves no registers for a
// third group, so the first warp copies too.

constexpr u32 TILE_ROWS = 16, PITCH = 10 * ROW, PLANE_BYTES = (TILE_ROWS + 2) * PITCH, PLANE = round_up(PLANE_BYTES, PERIOD);
constexpr u32 DY_CHUNK = TILE_ROWS * 8 * ROW, STAGE = 2 * PLANE + COLUMNS / CHUNK * DY_CHUNK, STAGES = 4;
constexpr u32 CENTRE = COLUMNS > 64 ? 64 : 32;
// Of one block: [tap][column][64 channels of the two planes].
constexpr u32 PARTIAL = 9 * COLUMNS * 64;

// `hopper.rs` declares the same structs.
struct Job {
    short first_block, blocks, first_frame, frames, output;
    // Each plane's first channel, and its frame less the output's. A channel beyond the input's reads as zeros.
    short input[2], shift[2];
};
struct Jobs { Job at[160]; };

extern "C" __global__ __launch_bounds__(256, 1) void wgrad(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
        Geometry g, const __grid_constant__ Jobs jobs, float* partials) {
    __shared__ u64 barriers[2 * STAGES];
    Ring<STAGES> ring{(u32)__cvta_generic_to_shared(barriers)};
    if (threadIdx.x == 0) ring.create(8);
    __syncthreads();
    BEGIN;

    u32 number = 0;
    while (blockIdx.x >= jobs.at[number].first_block + jobs.at[number].blocks) number++;
    const Job job = jobs.at[number];
    const u32 across = parts(g.columns, 8), down = parts(g.rows, TILE_ROWS), tiles = g.batch * down * across * job.frames;
    const u32 stages = shared_memory(), first = blockIdx.x - job.first_block, group = warp_group();
    const bool copies = __shfl_sync(~0u, threadIdx.x / 32, 0) == 0;
    Ring<STAGES> filling = ring;
    auto order = [&](u32 tile) {
        if (!copies || tile >= tiles) return;
        u32 frame = job.first_frame + tile % job.frames, place = tile / job.frames, stage = stages + filling.stage * STAGE;
        u32 column = place % across * 8, row = place / across % down * TILE_ROWS, sample = place / across / down;
        filling.await_free();
        if (elected()) {
            filling.expect(STAGE - 2 * (PLANE - PLANE_BYTES));
            EACH(i, 2) load_box(stage + i * PLANE, x, filling.full(), job.input[i], column - 1, row - 1, frame + job.shift[i], sample);
            EACH(i, COLUMNS / CHUNK) load_box(stage + 2 * PLANE + i * DY_CHUNK, dy, filling.full(), job.output + i * CHUNK, column, row, frame, sample);
        }
        filling.advance();
    };

    _Pragma("unroll 1") for (u32 ahead = 0; ahead < STAGES - 2; ahead++) order(first + ahead * job.blocks);
    float sums[4][COLUMNS / 2] = {}, centre[1][CENTRE / 2] = {};
    pin(sums), pin(centre);
    auto tap = [&](u32 own) { return group ? 8 - own : own; };
    auto shift = [](u32 tap, u32 pair) { return ((2 * pair + tap / 3) * PITCH + tap % 3 * ROW) / 16; };
    const u32 centre_start = group * (COLUMNS - CENTRE);
    u32 used = 0, tile = first;
    _Pragma("unroll 1") do {
        // This stage was last read two tiles ago, so the wait for it is short.
        order(tile + (STAGES - 2) * job.blocks);
        ring.await_full();
        u32 stage = stages + ring.stage * STAGE;
        u64 left = matrix(stage, PLANE, PITCH), right = matrix(stage + 2 * PLANE, DY_CHUNK, 8 * ROW);
        begin_products();
        EACH(pair, TILE_ROWS / 2) {
            EACH(own, 4) multiply<1>(sums[own], left + (group ? shift(8 - own, 0) : shift(own, 0)) + shift(0, pair), right + pair * ROW);
            multiply<1>(centre[0], left + shift(4, pair), right + centre_start / CHUNK * DY_CHUNK / 16 + pair * ROW);
        }
        end_run();
        release(used);
        used = ring.free();
        ring.advance();
    } while ((tile += job.blocks) < tiles);
    await_sums(sums), pin(centre);

    partials += blockIdx.x * PARTIAL + threadIdx.x % 4 * 2 * 64 + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    auto place = [](u32 i) { return (i / 4 * 8 + i % 2) * 64 + i / 2 % 2 * 8; };
    EACH(own, 4) { EACH(i, COLUMNS / 2) partials[tap(own) * COLUMNS * 64 + place(i)] = sums[own][i]; }
    // Where the groups' columns overlap, they store the same values.
    EACH(i, CENTRE / 2) partials[(4 * COLUMNS + centre_start) * 64 + place(i)] = centre[0][i];
}

// Adds each job's blocks in order, into cuDNN's [output][tap][input]. A thread takes four inputs.
extern "C" __global__ void gather_filter(u32 count, const float4* partials, Geometry g, const __grid_constant__ Jobs jobs, ELEMENT* filter) {
    BEGIN;
    u32 index = blockIdx.x * blockDim.x + threadIdx.x, at = index % (PARTIAL / 4), plane = at / 8 % 2;
    if (index >= count) return;
    const Job& job = jobs.at[index / (PARTIAL / 4)];
    u32 input = job.input[plane] + at % 8 * 4, output = job.output + at / 16 % COLUMNS;
    if (input >= g.source_channels || output >= g.channels) return;
    float4 sum = {};
    for (u32 block = job.first_block; block < job.first_block + job.blocks; block++) {
        float4 part = partials[block * (PARTIAL / 4) + at];
        sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
    }
    filter += ((output * g.depth + job.shift[plane] + g.before) * 9 + at / 16 / COLUMNS) * g.source_channels + input;
    narrow(filter[0], sum.x), narrow(filter[1], sum.y), narrow(filter[2], sum.z), narrow(filter[3], sum.w);
}
