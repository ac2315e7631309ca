#include "experts/checkpoint/function_names.h"

#include "base/compiler.h"
#include "base/text.h"

static const struct {
    const char *names;
    enum moed_function function;
    float beta;
} activation_names[] = {
    {"silu swish", MOED_SWISH, 1},
    {"quick_gelu", MOED_SWISH, 1.702F},
    {"gelu gelu_python", MOED_GELU, 1},
    {"gelu_pytorch_tanh gelu_new gelu_fast gelu_accurate gelu_python_tanh", MOED_GELU_TANH, 1},
    {"relu", MOED_RELU, 1},
    {"relu2", MOED_RELU_SQUARED, 1},
    {"sigmoid", MOED_SIGMOID, 1},
    {"linear", MOED_IDENTITY, 1},
};

bool activation_by_name(const char *name, struct moed_activation *activation)
{
    for (size_t i = 0; i < COUNT_OF(activation_names); i++) {
        if (is_among(name, activation_names[i].names)) {
            activation->function = activation_names[i].function;
            activation->beta = activation_names[i].beta;
            return true;
        }
    }
    return false;
}

const char *moed_activation_name(enum moed_function function, bool gated)
{
    static const char *const names[MOED_FUNCTION_COUNT][2] = {
        [MOED_SWISH] = {"swish", "swiglu"},
        [MOED_GELU] = {"gelu", "geglu"},
        [MOED_GELU_TANH] = {"gelu_tanh", "geglu_tanh"},
        [MOED_RELU] = {"relu", "reglu"},
        [MOED_RELU_SQUARED] = {"relu2", "reglu2"},
        [MOED_SIGMOID] = {"sigmoid", "glu"},
        [MOED_IDENTITY] = {"linear", "bilinear"},
    };

    return (unsigned)function < MOED_FUNCTION_COUNT ? names[function][gated] : NULL;
}

bool score_by_name(const char *name, enum score *score)
{
    /* dots.llm1 was published with DeepSeek-V3's topk_method as its scoring_func. */
    if (is_among(name, "sigmoid noaux_tc"))
        *score = SCORE_SIGMOID;
    else if (strcmp(name, "softmax") == 0)
        *score = SCORE_SOFTMAX;
    else if (strcmp(name, "sqrtsoftplus") == 0)
        *score = SCORE_SQRT_SOFTPLUS;
    else
        return false;
    return true;
}
