/* layer.h - one mixture-of-experts layer: its weights, and running tokens through them.
 *
 * A token's result depends on the layer, the instruction set and that token alone: never on its
 * batch-mates or on the number of threads.
 */
#pragma once

#include "base/error.h"
#include "experts/formats/matrix.h"
#include "experts/kernels/isa.h"
#include "experts/moed.h"
#include "experts/threads/team.h"
#include "router/router.h"

/* Computes scale * (matrix x) + bias. */
struct projection {
    struct matrix matrix;
    const float *bias;  /* NULL, or the rows rounded up to PANEL_ROWS, zero padded */
    const float *scale; /* NULL, or one value */

    /* If reordered is set, the matrix's column c takes input order[c]. */
    bool reordered;
    const int32_t *order;
};

struct expert {
    struct projection gate, up; /* [d_hidden][d_model]; an ungated expert has no gate */
    struct projection down;     /* [d_model][d_hidden] */
    struct moed_activation activation;
};

struct layer {
    unsigned index; /* as numbered in the checkpoint */
    size_t d_model;

    struct routing_rule rule;
    struct projection router;    /* f32 or bf16 [experts][d_model]; a dense layer has none */
    const float *selection_bias; /* NULL or [experts] */
    bool weights_scale_input;    /* routing weights multiply an expert's input, not its output */

    const float *weight_factors; /* NULL, or [experts]: each multiplies its expert's weight */
    bool averages_shared;        /* the block's output is half of the routed and shared sum */

    /* NULL, or [vocab_size][rule.top_k]: the experts of each token id. The router only weighs them.
     */
    const int32_t *token_experts;
    size_t vocab_size;

    /* NULL, or [d_model]. The router then reads router_x, divided by its root mean square and by
     * the square root of d_model, and multiplied by this. The epsilon is added to the mean square.
     */
    const float *router_norm;
    float router_norm_epsilon;

    /* None, or the projections into and out of the space in which the routed experts work. */
    struct projection latent_in, latent_out;

    struct expert *experts;        /* [rule.experts], all of one shape */
    struct expert shared;          /* runs for every token, if it has an up matrix */
    struct projection shared_gate; /* none, or f32 [1][d_model]: its sigmoid weighs shared */

    /* For clients; set by the loader. */
    char format[48];      /* the experts' formats, such as "bf16" or "q4_k+q6_k" */
    char fingerprint[33]; /* equal for the same stored weights, whatever --weights is */
    char etag[33];        /* hex digits that stand for the stored weights, routing and activation */
    struct moed_fingerprints projections[MOED_PROJECTION_COUNT];
};

static inline bool has_matrix(const struct projection *projection)
{
    return projection->matrix.rows > 0;
}

static inline const struct projection *expert_projection(const struct expert *expert,
                                                         enum moed_projection which)
{
    return which == MOED_GATE ? &expert->gate : which == MOED_UP ? &expert->up : &expert->down;
}

/* The expert with this number. The shared expert has the number that follows the routed ones. */
static inline const struct expert *layer_expert(const struct layer *layer, size_t expert)
{
    return expert < layer->rule.experts ? &layer->experts[expert] : &layer->shared;
}

/* Whether a span wants each expert's output by itself, instead of their weighted sum. */
static inline bool span_is_unmerged(const struct moed_span *span)
{
    return span->operation == MOED_EXPERTS && !span->weights;
}

/* The most that one batch may hold. A pair is a token and one of its routed experts. */
struct batch_limit {
    size_t tokens, pairs;
};

/* The scratch memory that some layers need, as the largest of each dimension over all of them. */
struct demands {
    const struct isa *isa; /* the first layer's, whose kernels these figures are for */
    size_t steps;          /* in a token */
    size_t experts, top_k; /* routed ones */
    size_t hidden_panels;  /* of gate and up */
    size_t routed_hidden, shared_hidden; /* the bytes of one token's hidden values, once encoded */
    size_t operands;                     /* a bit for each operand in which a token is taken */
    size_t shared;                       /* 1 if any layer has a shared expert */
    size_t reordered_steps; /* of the inputs of a down matrix that is reordered, or 0 */
    size_t latent_steps;    /* of a token in a latent space, or 0 */
    size_t least_steps;     /* in the narrowest token, or 0 if no layer merges */
};

/* The demands of some layers. It reads only their shapes and formats, so none need be loaded. */
struct demands layer_demands(const struct layer *layers, size_t count, const struct isa *isa);

/* Raises each of the demands to at least that in more, except least_steps, which takes the smaller
 * figure that is not 0. Returns whether any changed. */
bool demands_merge(struct demands *demands, const struct demands *more);

/* The thread team's scratch memory, sized once for the largest batch of any of some layers. */
struct workspace;

struct workspace_options {
    struct demands demands;
    unsigned threads;
    size_t max_tokens;
    struct team *team; /* borrowed; it never has more than `threads` while the workspace is used */
};

/* The memory that workspace_create would allocate for these options. */
size_t workspace_bytes(const struct workspace_options *options);

/* Allocates a workspace and all its arrays as one mapping, or fails with ERR_MEMORY. */
MUST_CHECK enum status workspace_create(const struct workspace_options *options,
                                        struct workspace **workspace, struct error *err);
void workspace_destroy(struct workspace *workspace);

/* Readies a workspace for layers with other demands, which do not exceed those it was made for. */
void workspace_use(struct workspace *workspace, const struct demands *demands);

/* The largest batch that fits: max_tokens at a layer's own top_k, and at least one token at any. */
struct batch_limit workspace_limit(const struct workspace *workspace);

/* The most threads that are worth calling for so many of a layer's pairs. */
size_t layer_threads(const struct layer *layer, size_t pairs);

/* Runs a batch that is within the workspace's limit, as one job of its team. It allocates
 * nothing and cannot fail.
 *
 * The spans are valid, and all have the same activation. None is MOED_PROJECT. Each states its
 * top_k, has routed set if its experts are given, and has no y if it only routes. A layer with
 * latent projections needs block_run instead. */
void layer_run(const struct layer *layer, struct workspace *workspace, struct moed_span *spans,
               size_t span_count);
