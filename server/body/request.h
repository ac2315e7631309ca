/* request.h - what every body format decodes into. validate.h checks it, and prepare.h makes it
 * ready to run. */
#pragma once

#include <jansson.h>

#include "server/work/batcher.h"
#include "server/work/budget.h"
#include "wire/array.h"
#include "wire/array_view.h"

enum input {
    INPUT_TOKENS,
    INPUT_EXPERTS,
    INPUT_WEIGHTS,
    INPUT_TOP_K,
    INPUT_EXCLUDE,
    INPUT_TOKEN_IDS,
    INPUT_ROUTER_TOKENS,
    INPUT_COUNT
};

struct request {
    /* The caller sets these. The later members start as zeros. */
    const struct moed_layer_info *layer;
    struct budget *budget;
    struct batcher *batcher; /* only asked for room, so that a refusal comes before decoding */
    struct workers *workers; /* NULL, or they help with long arrays of numbers */
    size_t max_tokens;
    size_t max_unmerged_pairs; /* the limit on tokens * top_k, if each expert's output is sent */
    bool f32_outputs;          /* sends the outputs as f32, whatever the tokens' type */
    bool wants_logits;         /* adds the router's logits to the reply */

    enum moed_operation operation;
    enum moed_projection projection; /* for MOED_PROJECT */
    bool has_activation;             /* for MOED_EXPERTS: activation replaces the layer's own */
    struct moed_activation activation;

    /* The body format's decode sets these. */
    struct array_view inputs[INPUT_COUNT]; /* data is NULL in one that was not sent */
    struct buffer held[INPUT_COUNT];       /* each is empty, or has that input as row-major f32 */
    json_t *notes;                         /* NULL, or what the format keeps for its reply */

    /* request_prepare sets these. */
    struct moed_span span;
    struct named_array results[4]; /* outputs, experts, weights and logits, or some of them */
    size_t result_count;
    struct buffer experts, weights, logits, excluded, token_ids;
    struct buffer unmerged; /* each expert's output; merged outputs overwrite the tokens instead */
};

/* The number of values in each of the request's tokens: d_model for the whole layer or its router,
 * d_hidden for the down projection alone, and otherwise the experts' own expert_d_model. */
static inline size_t request_width(const struct request *request)
{
    bool is_hidden = request->operation == MOED_PROJECT && request->projection == MOED_DOWN;

    if (request->operation <= MOED_ROUTE)
        return request->layer->d_model;
    return is_hidden ? request->layer->d_hidden : request->layer->expert_d_model;
}

/* Whether the request is for the experts that it names alone, with no router or shared expert. */
static inline bool is_experts_call(const struct request *request)
{
    return request->operation == MOED_EXPERTS || request->operation == MOED_PROJECT;
}

/* Whether the reply has an output for each expert of a token, in place of their weighted sum. */
static inline bool is_unmerged(const struct request *request)
{
    return is_experts_call(request) && !request->inputs[INPUT_WEIGHTS].data;
}

/* Points *input to the input of that name, for the body format to fill in. Fails if the name is
 * unknown, or if that input has been filled in already. */
MUST_CHECK enum status request_input(struct request *request, const char *name,
                                     struct array_view **input, struct error *err);

/* Makes the input an f32 array of count values that the request owns, for the caller to fill. */
MUST_CHECK enum status request_hold_input(struct request *request, struct array_view *input,
                                          size_t count, float **values, struct error *err);

/* Frees the request's buffers and notes. It may be called more than once. */
void request_release(struct request *request);
