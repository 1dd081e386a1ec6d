// What the two convolution kernels for Hopper share: bulk copies into a ring of stages in shared
// memory, and products of matrices that lie there.
//
// A pixel's 32 channels are a row of 64 bytes. The copy engine and the tensor cores both swizzle
// rows by their address, so a matrix may start at any row: one copy of a tile with its border
// serves all nine taps. The host defines COLUMNS, a product's width, and the function `multiply`.

constexpr u32 CHUNK = 32, ROW = 64;
// The swizzle repeats after this many bytes.
constexpr u32 PERIOD = 512;

struct alignas(64) TensorMap { u64 opaque[16]; };

// Of the tensor that is read in shifted windows (`source`), and of the other.
struct Geometry {
    u32 batch, source_frames, frames, rows, columns, source_channels, channels;
    u32 depth;   // the kernel's frames
    u32 before;  // the source's frames of padding
};

__device__ constexpr u32 round_up(u32 count, u32 unit) { return (count + unit - 1) / unit * unit; }
INLINE u32 parts(u32 count, u32 unit) { return (count + unit - 1) / unit; }

INLINE u32 shared_memory() {
    extern __shared__ char dynamic[];
    return round_up(__cvta_generic_to_shared(dynamic), 2 * PERIOD);
}

// A stage is filled by the producer's copies, and free again when each consumer warp has said so.
template <u32 STAGES>
struct Ring {
    u32 barriers, stage = 0, lap = 0;

    INLINE u32 full() const { return barriers + 16 * stage; }
    INLINE u32 free() const { return full() + 8; }
    INLINE void advance() { if (++stage == STAGES) stage = 0, lap ^= 1; }

    INLINE void create(u32 consumer_warps) const {
        EACH(i, 2 * STAGES) asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barriers + 8 * i), "r"(i % 2 ? consumer_warps : 1));
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    INLINE void await_full() const { await(full(), lap); }
    INLINE void await_free() const { await(free(), lap ^ 1); }
    INLINE void expect(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes) : "memory");
    }

    static INLINE void await(u32 barrier, u32 parity) {
        asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }"
                     ::"r"(barrier), "r"(parity) : "memory");
    }
};

// A barrier of 0 is none.
INLINE void release(u32 barrier) {
    if (barrier && threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Whatever lies outside the tensor arrives as zeros.
INLINE void load_box(u32 target, const TensorMap& map, u32 barrier, int channel, int column, int row, int frame, int sample) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
                 ::"r"(target), "l"(&map), "r"(barrier), "r"(channel), "r"(column), "r"(row), "r"(frame), "r"(sample) : "memory");
}

INLINE void load_bytes(u32 target, const void* source, u32 bytes, u32 barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(target), "l"(source), "r"(bytes), "r"(barrier) : "memory");
}

// `chunk_gap` bytes lie between chunks of channels, and `eight_gap` between runs of eight rows.
// Adding 1 to the result moves the matrix by 16 bytes.
INLINE u64 matrix(u32 address, u32 chunk_gap, u32 eight_gap) {
    return (address & 0x3ffff) >> 4 | (u64)(chunk_gap >> 4) << 16 | (u64)(eight_gap >> 4) << 32 | 2ull << 62;
}

// Ends a run of products, and returns when all earlier runs are done.
INLINE void end_run() {
    end_products();
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// Keeps the compiler from moving other work on the sums across this point. It must also see that
// the loop of products runs at least once, or it waits after each.
template <u32 COUNT, u32 LEN>
INLINE void pin(float (&sums)[COUNT][LEN]) {
    EACH(m, COUNT) EACH(i, LEN) asm volatile("" : "+f"(sums[m][i])::"memory");
}

template <u32 COUNT>
INLINE void await_sums(float (&sums)[COUNT][COLUMNS / 2]) {
    await_products();
    pin(sums);
}

// The same in a whole warp, and known to the compiler to be.
INLINE u32 warp_group() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// True in one thread of a warp.
INLINE bool elected() {
    u32 chosen;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(chosen));
    return chosen;
}
