// Writes a matrix in FP8, scaled so that its largest magnitude is the format's, as it lies or
// transposed or both. A thread takes 8 × 8 elements, and a warp 32 rows of 64, so that every read and
// write is of whole sectors without shared memory. A matrix that isn't finite gets such a scale, and
// passes that on to its products.

KERNEL(256) kernel(const bf16* __restrict__ from, const float* __restrict__ largest, float* scale,
                   unsigned char* plain, unsigned char* transposed, int rows, int columns) {
    BEGIN;
    const int tiles = (columns + 127) / 128, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int row = blockIdx.x / tiles * 128 + warp / 2 * 32 + lane / 8 * 8;
    const int column = blockIdx.x % tiles * 128 + warp % 2 * 64 + lane % 8 * 8;
    const float step = Max()(*largest, 1e-30f) / FORMAT::LARGEST, gain = 1.0f / step;
    if (blockIdx.x == 0 && threadIdx.x == 0) *scale = step;
    if (row >= rows || column >= columns) return;

    float values[8][8];
    EACH(i, 8) load(values[i], from + (row + i) * columns + column, true);
    EACH(i, 8) EACH(j, 8) values[i][j] *= gain;
    Pack<unsigned short, 4> bytes;
    if (plain) EACH(i, 8) {
        EACH(j, 4) bytes.at[j] = pair(FORMAT(), values[i][2 * j], values[i][2 * j + 1]);
        *(Pack<unsigned short, 4>*)(plain + (row + i) * columns + column) = bytes;
    }
    if (transposed) EACH(j, 8) {
        EACH(i, 4) bytes.at[i] = pair(FORMAT(), values[2 * i][j], values[2 * i + 1][j]);
        *(Pack<unsigned short, 4>*)(transposed + (column + j) * rows + row) = bytes;
    }
}
