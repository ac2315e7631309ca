/* reference.h - seeded random experts in GGUF's types, and what moed.h says that they compute, in
 * float64. */
#pragma once

#include "tests/support/gguf_tensor.h"

struct reference_options {
    size_t count, d_model, d_hidden;
    const char *types[MOED_PROJECTION_COUNT]; /* NULL for the gate if the experts have none */
    bool fused;                               /* the up tensor holds the gate's rows first */
    bool biased, scaled;
};

struct reference {
    struct reference_options options;

    /* If the experts are fused or ungated, the gate's entries are empty. */
    struct random_tensor tensors[MOED_PROJECTION_COUNT];
    float *biases[MOED_PROJECTION_COUNT]; /* each NULL or [count][its tensor's rows] */
    float *scales[MOED_PROJECTION_COUNT]; /* each NULL or [count] */
};

struct reference reference_create(struct reference_options options);
void reference_destroy(struct reference *reference);

/* The floats that one token of a span takes in x, and in y. */
size_t reference_inputs(const struct reference *reference, const struct moed_span *span);
size_t reference_outputs(const struct reference *reference, const struct moed_span *span);

/* Returns the y that a span should get, which the caller frees. The span's top_k, experts and
 * activation must be set. MOED_FORWARD is taken as MOED_EXPERTS with the same weights. */
double *reference_run(const struct reference *reference, const struct moed_span *span);

/* The error that is typical of such a span; see tolerance.h. */
double reference_error(const struct reference *reference, const struct moed_span *span);
