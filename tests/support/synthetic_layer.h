/* synthetic_layer.h - seeded random layers, and what they compute in float64. */
#pragma once

#include "experts/run/layer.h"
#include "tests/support/synthetic.h"

enum part { GATE, UP, DOWN, PARTS };

/* The router is a softmax that is not normalized again. */
struct recipe {
    size_t width, hidden;
    size_t shared_hidden; /* 0 for no shared expert */
    unsigned experts, top_k;
    enum format_id formats[PARTS];
    unsigned group;
    struct moed_activation activation; /* with no limit */
    bool gated, biased, gates_shared, weights_scale_input;
};

struct synthetic_projection {
    struct synthetic weights; /* with no rows, if the layer has no such projection */
    float *bias;
};

struct synthetic_layer {
    struct layer layer;
    struct recipe recipe;
    struct synthetic_projection router, shared_gate;
    struct synthetic_projection (*parts)[PARTS]; /* of each routed expert, and then the shared */
};

struct synthetic_layer synthetic_layer_create(struct recipe recipe);
void synthetic_layer_destroy(struct synthetic_layer *s);

/* Every expert's score for one token. */
void synthetic_layer_score(const struct synthetic_layer *s, const float *x, double *scores);

/* One token's result. Its experts are given, since rounding may settle a near tie either way. */
void synthetic_layer_forward(const struct synthetic_layer *s, const float *x,
                             const int32_t *experts, unsigned top_k, double *y);
