// Adds a bias and a residual to cuDNN's result, in place. Either may be null. Counts are in packs.
KERNEL(THREADS) add_addends(u32 count, Pack* y, const Floats* bias, const Pack* residual, u32 channels) {
    u32 index = thread_index();
    if (index >= count) return;
    Floats sum = widen(y[index]);
    if (bias) add_to(sum, bias[index % channels]);
    if (residual) add_to(sum, widen(residual[index]));
    y[index] = narrow(sum);
}
