// Runs an optimizer's elementwise update over a table of parameters, in one pass over their memory.
// The compiler writes `elementwise`. Its inputs are the gradient's factor, the weight, the gradient and
// the states, and its outputs are the new weight and the new states.

KERNEL(THREADS) kernel(Table table, const float* factor PARAMETERS) {
    LOCATE(table)
    float* const states[] = {STATES nullptr};
    const float scalars[] = {SCALARS 0.0f}, own_factor = *factor;
    constexpr int SLOTS = sizeof(states) / sizeof(float*) - 1;
    EACH_FOUR(i) {
        Four read[2 + SLOTS], written[1 + SLOTS];
        read[0] = load_four(part.weight, i, end), read[1] = load_four(part.gradient, i, end);
        EACH(slot, SLOTS) read[2 + slot] = load_four(states[slot] + part.state_offset, i, end);
        EACH(e, 4) {
            float inputs[3 + SLOTS] = {own_factor}, outputs[1 + SLOTS];
            EACH(tensor, 2 + SLOTS) inputs[1 + tensor] = read[tensor].at[e];
            elementwise(inputs, scalars, outputs);
            EACH(tensor, 1 + SLOTS) written[tensor].at[e] = outputs[tensor];
        }
        save_four(part.target, i, end, written[0]);
        EACH(slot, SLOTS) save_four(states[slot] + part.state_offset, i, end, written[1 + slot]);
    }
}
