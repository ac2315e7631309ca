/* activation.h - what stands between an expert's two halves.
 *
 * Gated:    hidden = function(gate) * (up + up_offset)
 * Ungated:  hidden = function(up)
 */
#pragma once

enum activation_function {
    ACTIVATION_SWISH, /* t * sigmoid(beta * t); SiLU has beta 1 */
    ACTIVATION_GELU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_RELU,
    ACTIVATION_RELU_SQUARED,
    ACTIVATION_SIGMOID,
    ACTIVATION_IDENTITY,
};

struct activation {
    enum activation_function function;
    float beta;
    float limit; /* unless 0: gate is first capped at limit, and up kept within +-limit */
    float up_offset;
};
