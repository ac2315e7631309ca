/* layer.h - one mixture-of-experts layer: its weights, and running tokens through them.
 *
 * A token's result depends on the layer, the instruction set and that token alone: never on its
 * batch-mates or on the number of threads.
 */
#pragma once

#include "base/error.h"
#include "experts/formats/matrix.h"
#include "experts/kernels/activation.h"
#include "experts/kernels/isa.h"
#include "router/router.h"

struct projection {
    struct matrix matrix;
    const float *bias; /* NULL, or the rows rounded up to PANEL_ROWS, zero padded */
};

struct expert {
    struct projection gate, up; /* [d_hidden][d_model]; an ungated expert has no gate */
    struct projection down;     /* [d_model][d_hidden] */
    struct activation activation;
};

struct layer {
    unsigned index; /* as numbered in the checkpoint */
    size_t d_model;

    struct routing_rule rule;
    struct projection router;    /* f32 [experts][d_model]; a dense layer has none */
    const float *selection_bias; /* NULL or [experts] */
    bool weights_scale_input;    /* routing weights multiply an expert's input, not its output */

    struct expert *experts;        /* [rule.experts], all of one shape */
    struct expert shared;          /* runs for every token, if it has an up matrix */
    struct projection shared_gate; /* none, or f32 [1][d_model]: its sigmoid weighs shared */

    /* For clients; set by the loader. */
    char format[48];      /* the experts' formats, such as "bf16" or "q4_k+q6_k" */
    char fingerprint[33]; /* equal for the same stored weights, whatever --weights is */
    char etag[33];        /* hex digits that stand for the stored weights, routing and activation */
};

/* Consecutive tokens from one caller. A batch is any number of spans. */
struct span {
    size_t tokens;
    unsigned top_k;
    bool routed;      /* experts and weights are given: in range, finite and without repeats */
    const float *x;   /* [tokens][d_model], finite */
    float *y;         /* [tokens][d_model], or NULL to route only; may be x itself */
    int32_t *experts; /* [tokens][top_k] */
    float *weights;   /* [tokens][top_k] */
    size_t overflow;  /* out: the first token with a result that is not finite, else tokens */
};

/* The most that one batch may hold. A pair is a token and one of its routed experts. */
struct batch_limit {
    size_t tokens, pairs;
};

/* The thread team's scratch memory, sized once for the largest batch of any of the layers. */
struct workspace;

struct workspace_options {
    const struct layer *layers; /* only their shapes and formats are read */
    size_t layer_count;
    const struct isa *isa;
    unsigned threads;
    size_t max_tokens;
};

size_t workspace_bytes(const struct workspace_options *options);
MUST_CHECK enum status workspace_create(const struct workspace_options *options,
                                        struct workspace **workspace, struct error *err);
void workspace_destroy(struct workspace *workspace);

/* max_tokens at any layer's own top_k, and at least one token at any top_k. */
struct batch_limit workspace_limit(const struct workspace *workspace);

/* Runs a batch that is within the workspace's limit, in one OpenMP region. It allocates nothing
 * and cannot fail. Call it from one thread only: every caller would get a team of its own. */
void layer_run(const struct layer *layer, struct workspace *workspace, struct span *spans,
               size_t span_count);
