// One time step of a recurrent layer, or of its gradient. A thread takes one hidden unit of one sample.
//
// The pointers to sequences, which are `[batch, length, …]`, already point at the current time step.
// An LSTM's gates are in the order input, output, cell, forget, and a GRU's update, reset, new.

enum class Cell { Lstm, Gru, Tanh, Relu };
constexpr bool IS_LSTM = CELL == Cell::Lstm, IS_GRU = CELL == Cell::Gru;
constexpr int GATES = IS_LSTM ? 4 : IS_GRU ? 3 : 1, SAVED = GATES > 1 ? 4 : 1;

// The sums are saved and not the gates, since a rounded gate near 1 would lose its slope.
// A GRU's last two sums are the input's and the hidden state's parts of its new gate.
INLINE void activate(float (&gates)[4], const float (&sums)[4]) {
    if (GATES == 1) gates[0] = CELL == Cell::Tanh ? tanhf(sums[0]) : Max()(sums[0], 0.0f);
    else EACH(gate, 2) gates[gate] = sigmoid(sums[gate]);
    if (IS_LSTM) gates[2] = tanhf(sums[2]), gates[3] = sigmoid(sums[3]);
    if (IS_GRU) gates[2] = tanhf(fmaf(gates[1], sums[3], sums[2]));
}

#define FIND_UNIT                                                                 \
    const int own = blockIdx.x * 128 + threadIdx.x, sample = own / width, unit = own % width; \
    if (sample >= batch) return;                                                  \
    const auto in_sequence = [&](int part, int parts) { return (sample * length * parts + part) * width + unit; }; \
    const auto in_step = [&](int gate) { return (sample * GATES + gate) * width + unit; }; \
    const float earlier_cell = earlier_cells[sample * earlier_stride + unit]

#if !IS_GRADIENT

// `of_hidden` is the product of the previous output with the weight, and `hidden` is the next product's factor.
KERNEL(128) kernel(const ELEMENT* of_input, const float* of_hidden, const float* bias, ELEMENT* outputs, float* cells, ELEMENT* saved,
                   ELEMENT* hidden, const float* earlier_cells, int earlier_stride, int batch, int length, int width) {
    BEGIN;
    FIND_UNIT;
    float sums[4], gates[4];
    EACH(gate, GATES) {
        const float first = widen(of_input[in_sequence(gate, GATES)]), second = of_hidden[in_step(gate)] + bias[gate * width + unit];
        if (IS_GRU && gate == 2) sums[2] = first, sums[3] = second;
        else sums[gate] = first + second;
    }
    activate(gates, sums);
    float cell = gates[0];
    if (IS_LSTM) cell = gates[3] * earlier_cell + gates[0] * gates[2];
    if (IS_GRU) cell = (1.0f - gates[0]) * gates[2] + gates[0] * earlier_cell;
    const float output = IS_LSTM ? gates[1] * tanhf(cell) : cell;
    EACH(sum, SAVED) narrow(saved[in_sequence(sum, SAVED)], sums[sum]);
    cells[in_sequence(0, 1)] = cell;
    narrow(outputs[in_sequence(0, 1)], output);
    narrow(hidden[own], output);
}

#else

// All but the saved values are gradients. `through_hidden` comes from the next time step's product, and is null
// at the last one. `factor` is a copy of this step's part of `of_hidden`, for the next product.
KERNEL(128) kernel(const ELEMENT* outputs, const float* through_hidden, const float* later_cell, const float* cells, const ELEMENT* saved,
                   ELEMENT* of_input, ELEMENT* of_hidden, ELEMENT* factor, float* through_cell, const float* earlier_cells,
                   int earlier_stride, int batch, int length, int width) {
    BEGIN;
    FIND_UNIT;
    float sums[4], gates[4], slopes[4];
    EACH(sum, SAVED) sums[sum] = widen(saved[in_sequence(sum, SAVED)]);
    activate(gates, sums);
    const auto of_sigmoid = [&](int gate) { return gates[gate] * (1.0f - gates[gate]); };
    const auto of_tanh = [](float result) { return 1.0f - result * result; };
    const float output = widen(outputs[in_sequence(0, 1)]) + (through_hidden ? through_hidden[own] : 0.0f);
    float cell = later_cell[own];
    if (IS_LSTM) {
        const float squashed = tanhf(cells[in_sequence(0, 1)]);
        cell += output * gates[1] * of_tanh(squashed);
        slopes[0] = cell * gates[2] * of_sigmoid(0);
        slopes[1] = output * squashed * of_sigmoid(1);
        slopes[2] = cell * gates[0] * of_tanh(gates[2]);
        slopes[3] = cell * earlier_cell * of_sigmoid(3);
    } else {
        cell += output;
        if (IS_GRU) {
            slopes[0] = cell * (earlier_cell - gates[2]) * of_sigmoid(0);
            slopes[2] = cell * (1.0f - gates[0]) * of_tanh(gates[2]);
            slopes[1] = slopes[2] * sums[3] * of_sigmoid(1);
        } else {
            slopes[0] = CELL == Cell::Tanh ? cell * of_tanh(gates[0]) : sums[0] <= 0.0f ? 0.0f : cell;
        }
    }
    through_cell[own] = IS_LSTM ? cell * gates[3] : IS_GRU ? cell * gates[0] : 0.0f;
    EACH(gate, GATES) {
        const float slope = IS_GRU && gate == 2 ? slopes[2] * gates[1] : slopes[gate];
        narrow(of_input[in_sequence(gate, GATES)], slopes[gate]);
        if (IS_GRU) narrow(of_hidden[in_sequence(gate, GATES)], slope);
        narrow(factor[in_step(gate)], slope);
    }
}

#endif
