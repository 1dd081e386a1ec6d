// Frames, rows and columns. A pixel of `to` comes from the one `shift` further on in `from`.
struct Window { int from[3], to[3], shift[3]; };

// Pads with zeros, or crops. `count` and `channels` are in packs.
KERNEL(THREADS) copy_window(u32 count, const Pack* from, Pack* to, Window window, u32 channels) {
    u32 index = thread_index(), rest = index / channels, place = index % channels, pitch = channels;
    if (index >= count) return;
    bool inside = true;
    for (int axis = 2; axis >= 0; axis--) {
        int at = (int)(rest % window.to[axis]) + window.shift[axis];
        rest /= window.to[axis];
        inside &= at >= 0 && at < window.from[axis];
        place += at * pitch;
        pitch *= window.from[axis];
    }
    Pack pack = {};
    if (inside) pack = from[place + rest * pitch];
    to[index] = pack;
}

// All lengths are in packs.
KERNEL(THREADS) copy_rows(u32 count, u32 width, const Pack* from, u32 from_pitch, Pack* to, u32 to_pitch) {
    u32 index = thread_index(), row = index / width, column = index % width;
    if (index < count) to[row * to_pitch + column] = from[row * from_pitch + column];
}
