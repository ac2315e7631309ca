/* synthetic_layer.h - seeded random layers, and what they compute in float64. */
#pragma once

#include "experts/run/layer.h"
#include "tests/support/synthetic.h"

enum part { GATE, UP, DOWN, PARTS };

/* What kind of layer to draw. Its router is a softmax over all the experts, and the chosen experts'
 * weights are not normalized again. */
struct layer_recipe {
    size_t width, hidden;
    size_t shared_hidden; /* 0 for no shared expert */
    unsigned experts, top_k;
    enum format_id formats[PARTS];
    unsigned group;
    struct moed_activation activation; /* its limit must be 0 */
    bool gated, biased, gates_shared, weights_scale_input;
};

struct synthetic_projection {
    struct synthetic weights; /* with no rows, if the layer has no such projection */
    float *bias;
};

struct synthetic_layer {
    struct layer layer;
    struct layer_recipe recipe;
    struct synthetic_projection router, shared_gate;
    struct synthetic_projection (*parts)[PARTS]; /* [experts + 1]; the shared expert is last */
};

struct synthetic_layer synthetic_layer_create(struct layer_recipe recipe);
void synthetic_layer_destroy(struct synthetic_layer *s);

/* Gives the router's softmax score of every expert, for one token. */
void synthetic_layer_score(const struct synthetic_layer *s, const float *x, double *scores);

/* Computes the layer's output for one token. The caller names the experts, since the engine's
 * rounding may settle a near tie either way. */
void synthetic_layer_forward(const struct synthetic_layer *s, const float *x,
                             const int32_t *experts, unsigned top_k, double *y);
