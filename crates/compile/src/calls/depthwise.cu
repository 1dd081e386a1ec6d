// A convolution in which no channels mix, or one of its gradients. A thread takes LANES channels of a
// STRIP of columns, and keeps what all the taps of a row see of them in registers. Neighbouring threads
// take a TILE of channels and then the next row, so that a block shares what it reads.

struct Axis { int taps, stride, dilation, before; };

// Where `tap` takes this place in the tensor that is read, or -1 if nowhere.
INLINE int partner(Axis axis, int own, int tap, int len) {
    const int shift = tap * axis.dilation - axis.before;
    const int at = IS_TRANSPOSED ? (own - shift) / axis.stride : own * axis.stride + shift;
    return at >= 0 && at < len && (!IS_TRANSPOSED || (own - shift) % axis.stride == 0) ? at : -1;
}

// The sizes are those of `from`, then those of the other tensor.
KERNEL(256) kernel(const ELEMENT* __restrict__ from, const FACTOR* __restrict__ factors, RESULT* __restrict__ to,
                   int from_frames, int from_rows, int from_columns, int frames, int rows, int columns, int batch, int chunks) {
    BEGIN;
    constexpr Axis FRAMES = FRAME_AXIS, ROWS = ROW_AXIS, COLUMNS = COLUMN_AXIS;
    constexpr int LINES = FRAMES.taps * ROWS.taps, TILES = CHANNELS / LANES / TILE;
    // The columns that a strip sees, counted from its own start.
    constexpr int REACH = (COLUMNS.taps - 1) * COLUMNS.dilation;
    constexpr int FIRST = IS_TRANSPOSED ? -(REACH / COLUMNS.stride) - 1 : -COLUMNS.before;
    constexpr int SPAN = IS_TRANSPOSED ? (STRIP + COLUMNS.before) / COLUMNS.stride + 1 - FIRST : (STRIP - 1) * COLUMNS.stride + REACH + 1;
    const unsigned thread = blockIdx.x * 256 + threadIdx.x, strips = (columns + STRIP - 1) / STRIP;
    const unsigned down = IS_FILTER_GRADIENT ? LINES : rows, rest = thread / TILE / down / TILES;
    const int channel = (thread / TILE / down % TILES * TILE + thread % TILE) * LANES;

    float seen[SPAN][LANES];
    const auto look = [&](int plane, int row, int start, int line) {
        const int frame = partner(FRAMES, plane % frames, line / ROWS.taps, from_frames);
        row = partner(ROWS, row, line % ROWS.taps, from_rows);
        if (frame < 0 || row < 0) return false;
        const int first = (IS_TRANSPOSED ? start / COLUMNS.stride : start * COLUMNS.stride) + FIRST;
        const ELEMENT* at = from + (((plane / frames * from_frames + frame) * from_rows + row) * from_columns + first) * CHANNELS + channel;
        EACH(i, SPAN) load(seen[i], at + i * CHANNELS, (unsigned)(first + i) < (unsigned)from_columns);
        return true;
    };

#if IS_FILTER_GRADIENT
    // Each of the `chunks` sums over some bands of rows.
    if (rest >= chunks) return;
    const unsigned line = thread / TILE % LINES, bands = (rows + BAND - 1) / BAND;
    float sums[COLUMNS.taps][LANES] = {};
    for (unsigned part = rest; part < batch * frames * bands * strips; part += chunks) {
        const int start = part % strips * STRIP, top = part / strips % bands * BAND, plane = part / strips / bands;
        for (int row = top; row < min(top + BAND, rows); row++) {
            if (!look(plane, row, start, line)) continue;
            const FACTOR* at = factors + ((plane * rows + row) * columns + start) * CHANNELS + channel;
            EACH(i, STRIP) {
                float slopes[LANES];
                load(slopes, at + i * CHANNELS, start + i < columns);
                EACH(tap, COLUMNS.taps) EACH(e, LANES)
                    sums[tap][e] = fmaf(seen[i * COLUMNS.stride + tap * COLUMNS.dilation][e], slopes[e], sums[tap][e]);
            }
        }
    }
    EACH(tap, COLUMNS.taps) save(to + ((rest * LINES + line) * COLUMNS.taps + tap) * CHANNELS + channel, sums[tap]);
#else
    const int row = thread / TILE % rows, start = rest % strips * STRIP, plane = rest / strips;
    if (plane >= batch * frames) return;
    float sums[STRIP][LANES] = {};
    UNROLL(3) for (int line = 0; line < LINES; line++) {
        if (!look(plane, row, start, line)) continue;
        EACH(tap, COLUMNS.taps) {
            float weights[LANES];
            load(weights, factors + (line * COLUMNS.taps + tap) * CHANNELS + channel, true);
            EACH(i, STRIP) {
                const int shift = tap * COLUMNS.dilation - COLUMNS.before;
                if (IS_TRANSPOSED && (i - shift) % COLUMNS.stride != 0) continue;
                const int place = (IS_TRANSPOSED ? (i - shift) / COLUMNS.stride : i * COLUMNS.stride + shift) - FIRST;
                EACH(e, LANES) sums[i][e] = fmaf(seen[place][e], weights[e], sums[i][e]);
            }
        }
    }
    to += ((plane * rows + row) * columns + start) * CHANNELS + channel;
    EACH(i, STRIP) if (start + i < columns) save(to + i * CHANNELS, sums[i]);
#endif
}
