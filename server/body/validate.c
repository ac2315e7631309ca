#include "server/body/validate.h"

enum status request_check_operation(const struct request *request, struct error *err)
{
    const struct moed_layer_info *layer = request->layer;

    if (!layer->experts_only || request->operation == MOED_PROJECT || request->has_activation)
        return OK;
    if (request->operation == MOED_EXPERTS)
        return fail(err, ERR_INVALID, "layer %u needs ?activation=NAME, such as %s: %s",
                    layer->index, moed_activation_name(MOED_SWISH, layer->gated),
                    layer->experts_only);
    return fail(err, ERR_INVALID, "layer %u serves only POST /v1/layers/%u/experts: %s",
                layer->index, layer->index, layer->experts_only);
}

/* The work that this many tokens put in the queue, if each goes to top_k experts. */
static size_t request_work(const struct request *request, size_t tokens, unsigned top_k)
{
    const struct moed_span span = {.operation = request->operation, .top_k = top_k};

    return work_of(request->layer, &span, tokens);
}

/* Fails with ERR_TOO_LARGE, and a message that gives the request's tokens and the limit. */
static enum status too_many_tokens(const struct request *request, size_t tokens, struct error *err)
{
    return fail(err, ERR_TOO_LARGE, "the request has %zu tokens, but the limit is %zu; split it",
                tokens, request->max_tokens);
}

enum status request_check_size(const struct request *request, const struct array_view *input,
                               size_t values, struct error *err)
{
    const struct moed_layer_info *layer = request->layer;
    size_t max_pairs = max_size(request->max_tokens * layer->top_k, layer->experts);

    if (input != &request->inputs[INPUT_TOKENS] && input != &request->inputs[INPUT_ROUTER_TOKENS]) {
        if (values > max_pairs)
            return fail(err, ERR_TOO_LARGE, "%s has %zu values, but the limit is %zu; split it",
                        input->name, values, max_pairs);
        return OK;
    }
    size_t tokens = values / request_width(request);
    if (tokens > request->max_tokens)
        return too_many_tokens(request, tokens, err);
    return batcher_check_room(request->batcher, request_work(request, tokens, 1), err);
}

/* Fails unless an input has the right kind of type: floats for tokens, router_tokens and weights,
 * and integers for the others. An input that is absent, or was read from text, always passes. */
static enum status check_type(const struct request *request, enum input which, struct error *err)
{
    const struct array_view *input = &request->inputs[which];
    bool is_float = which == INPUT_TOKENS || which == INPUT_WEIGHTS || which == INPUT_ROUTER_TOKENS;
    bool from_text = request->held[which].bytes; /* JSON has one kind of number */

    if (!input->data || from_text || dtype_is_float(input->dtype) == is_float)
        return OK;
    return fail(err, ERR_INVALID, "%s must be %s, not %s", input->name,
                is_float ? "F32, BF16, F16 or F64" : "I32 or I64", dtypes[input->dtype].name);
}

/* Checks which inputs a call to /experts has. It needs experts, and takes no top_k or exclude. A
 * single projection takes no weights either. */
static enum status check_experts_inputs(const struct request *request, struct error *err)
{
    const struct array_view *inputs = request->inputs;

    if (!inputs[INPUT_EXPERTS].data)
        return fail(err, ERR_INVALID,
                    "experts is missing; this call has no router, so name each token's experts");
    if (inputs[INPUT_TOP_K].data)
        return fail(err, ERR_INVALID, "this call takes no top_k; the shape of experts gives it");
    if (inputs[INPUT_EXCLUDE].data)
        return fail(err, ERR_INVALID, "this call has no router, so it takes no exclude");
    if (inputs[INPUT_WEIGHTS].data && request->operation == MOED_PROJECT)
        return fail(err, ERR_INVALID, "?projection sums nothing, so it takes no weights");
    return OK;
}

/* Checks which inputs a call to /forward or /route has. experts and weights must come together.
 * They replace the router, so they rule out top_k, exclude and ?logits. */
static enum status check_forward_inputs(const struct request *request, struct error *err)
{
    const struct array_view *inputs = request->inputs;

    if (!inputs[INPUT_EXPERTS].data != !inputs[INPUT_WEIGHTS].data)
        return fail(err, ERR_INVALID, "experts and weights go together, but %s is missing",
                    inputs[INPUT_EXPERTS].data ? "weights" : "experts");
    if (inputs[INPUT_EXPERTS].data && inputs[INPUT_TOP_K].data)
        return fail(err, ERR_INVALID, "give either top_k, or experts and weights");
    if (inputs[INPUT_EXPERTS].data && (inputs[INPUT_EXCLUDE].data || request->wants_logits))
        return fail(err, ERR_INVALID, "experts and weights replace the router, so %s cannot apply",
                    request->wants_logits ? "?logits" : "exclude");
    return OK;
}

/* Checks that the router gets the token_ids or router_tokens that it needs, unless the request
 * names its own experts and so skips the router. Any layer accepts
 * token_ids, so that a client can send the same keys to each. But router_tokens are refused where
 * the layer never reads them, and so is exclude where token ids choose the experts. */
static enum status check_router_inputs(const struct request *request, struct error *err)
{
    const struct moed_layer_info *layer = request->layer;
    const struct array_view *inputs = request->inputs;
    const bool uses_router = !inputs[INPUT_EXPERTS].data;

    if (uses_router && layer->vocab_size && !inputs[INPUT_TOKEN_IDS].data)
        return fail(err, ERR_INVALID,
                    "token_ids is missing; layer %u chooses experts by each token's id in the "
                    "vocabulary, so send the ids with the tokens, in JSON or safetensors",
                    layer->index);
    if (layer->vocab_size && inputs[INPUT_EXCLUDE].data)
        return fail(err, ERR_INVALID,
                    "layer %u takes no exclude; each token id has its own experts", layer->index);
    if (uses_router && layer->needs_router_x && !inputs[INPUT_ROUTER_TOKENS].data)
        return fail(err, ERR_INVALID,
                    "router_tokens is missing; the router of layer %u reads the residual stream "
                    "before its norm, so send that with the tokens, in JSON or safetensors",
                    layer->index);
    if (inputs[INPUT_ROUTER_TOKENS].data && !layer->needs_router_x)
        return fail(err, ERR_INVALID,
                    "layer %u takes no router_tokens; its router reads the tokens", layer->index);
    return OK;
}

/* Checks which inputs were sent, and their types, against what the request's operation takes. */
static enum status check_inputs(const struct request *request, struct error *err)
{
    if (!request->inputs[INPUT_TOKENS].data)
        return fail(err, ERR_INVALID, "tokens is missing");
    TRY(is_experts_call(request) ? check_experts_inputs(request, err)
                                 : check_forward_inputs(request, err));
    TRY(check_router_inputs(request, err));
    for (enum input i = 0; i < INPUT_COUNT; i++)
        TRY(check_type(request, i, err));
    return OK;
}

/* Checks the shape of the tokens against the layer and the limit, and sets span.tokens. An empty
 * list is given the shape [0, width]. */
static enum status count_tokens(struct request *request, struct error *err)
{
    const size_t width = request_width(request);
    struct shape *shape = &request->inputs[INPUT_TOKENS].shape;

    if (shape->rank == 1 && shape->lengths[0] == 0)
        *shape = (struct shape){2, {0, width}};
    if (shape->rank == 0 || last_length(shape) != width)
        return fail(err, ERR_INVALID, "tokens has shape [%s]; layer %u takes [..., %zu]",
                    shape_text(shape).text, request->layer->index, width);
    if (shape->rank == MAX_RANK && is_unmerged(request))
        return fail(err, ERR_INVALID, "without weights, tokens may have at most %d dimensions",
                    MAX_RANK - 1);

    /* Empty lists count too, since a reply in JSON spells them out. */
    for (size_t depth = shape->rank; depth-- > 0;)
        if (shape_product(shape, depth) > request->max_tokens)
            return too_many_tokens(request, shape_product(shape, depth), err);
    request->span.tokens = shape_product(shape, shape->rank - 1);
    return OK;
}

/* Sets span.top_k from the top_k input, or to the layer's own if that was not sent. It must be one
 * whole number from 1 to max_top_k, and cannot be changed where token ids choose the experts. */
static enum status read_top_k(struct request *request, struct error *err)
{
    const struct array_view *given = &request->inputs[INPUT_TOP_K];
    const struct moed_layer_info *layer = request->layer;
    unsigned most = layer->max_top_k;

    if (given->data && shape_values(&given->shape) != 1)
        return fail(err, ERR_INVALID, "top_k must be one number");

    double top_k = given->data ? view_value(given, 0) : layer->top_k;
    if (!is_whole(top_k, 1, most))
        return fail(err, ERR_INVALID, "top_k is %.9g; layer %u takes a whole number from 1 to %u",
                    top_k, layer->index, most);
    if (layer->vocab_size && top_k != layer->top_k)
        return fail(err, ERR_INVALID, "top_k is %.9g, but layer %u gives each token id %u experts",
                    top_k, layer->index, layer->top_k);
    request->span.top_k = (unsigned)top_k;
    return OK;
}

/* Checks the shapes of the experts and weights that were sent, and sets span.top_k from them. They
 * must have the tokens' leading dimensions, or be matrices with a row for each token. */
static enum status measure_routing(struct request *request, struct error *err)
{
    const struct moed_layer_info *layer = request->layer;
    struct shape tokens = request->inputs[INPUT_TOKENS].shape;
    struct shape experts = request->inputs[INPUT_EXPERTS].shape;
    struct shape weights = request->inputs[INPUT_WEIGHTS].shape;
    size_t count = request->span.tokens, top_k = experts.rank ? last_length(&experts) : 0;

    if (!is_unmerged(request) && !same_shape(experts, weights))
        return fail(err, ERR_INVALID, "experts has shape [%s], but weights has [%s]",
                    shape_text(&experts).text, shape_text(&weights).text);
    if (count == 0 && shape_values(&experts) == 0) {
        bool keeps_top_k = is_unmerged(request) && top_k >= 1 && top_k <= layer->experts;
        request->span.top_k = keeps_top_k ? (unsigned)top_k : layer->top_k;
        return OK;
    }
    if (!same_shape(experts, with_last_length(tokens, top_k)) &&
        !same_shape(experts, (struct shape){2, {count, top_k}}))
        return fail(err, ERR_INVALID,
                    "experts has shape [%s], but needs a row for each token, and tokens has [%s]",
                    shape_text(&experts).text, shape_text(&tokens).text);
    if (top_k < 1 || top_k > layer->experts)
        return fail(err, ERR_INVALID, "experts gives a token %zu experts; layer %u takes 1 to %u",
                    top_k, layer->index, layer->experts);
    request->span.top_k = (unsigned)top_k;
    return OK;
}

/* Fails with ERR_TOO_LARGE if the span is more than one request may ask for, and with ERR_BUSY if
 * the queue has no room for it now. */
static enum status check_work(const struct request *request, struct error *err)
{
    const struct moed_span *span = &request->span;
    size_t work = request_work(request, span->tokens, span->top_k);
    size_t pairs = span->tokens * span->top_k;

    if (is_unmerged(request) && pairs > request->max_unmerged_pairs)
        return fail(err, ERR_TOO_LARGE,
                    "%zu tokens with %u experts each have %zu outputs, but the limit without "
                    "weights is %zu; split it",
                    span->tokens, span->top_k, pairs, request->max_unmerged_pairs);
    if (span->tokens > 1 && work > request->max_tokens)
        return fail(err, ERR_TOO_LARGE,
                    "%zu tokens with %u experts each count as %zu, but the limit is %zu; split it",
                    span->tokens, span->top_k, work, request->max_tokens);
    return batcher_check_room(request->batcher, work, err);
}

/* Fails unless an input that was sent has width values for each token. It may have the tokens'
 * leading dimensions or just one, and a width of 1 needs no dimension of its own. */
static enum status check_row_for_each_token(const struct request *request, enum input which,
                                            size_t width, struct error *err)
{
    const struct array_view *input = &request->inputs[which];
    const struct shape *tokens = &request->inputs[INPUT_TOKENS].shape;
    const struct shape wanted[] = {with_last_length(*tokens, width),
                                   {2, {request->span.tokens, width}}};

    if (!input->data || request->span.tokens + shape_values(&input->shape) == 0)
        return OK;
    for (size_t i = 0; i < COUNT_OF(wanted); i++) {
        struct shape bare = wanted[i];
        bare.rank -= width == 1;
        if (same_shape(input->shape, wanted[i]) || same_shape(input->shape, bare))
            return OK;
    }
    return fail(err, ERR_INVALID,
                "%s has shape [%s], but needs %zu value%s for each token, and tokens has [%s]",
                input->name, shape_text(&input->shape).text, width, width == 1 ? "" : "s",
                shape_text(tokens).text);
}

enum status request_validate(struct request *request, struct error *err)
{
    struct moed_span *span = &request->span;

    TRY(check_inputs(request, err));
    TRY(count_tokens(request, err));
    TRY(check_row_for_each_token(request, INPUT_TOKEN_IDS, 1, err));
    TRY(check_row_for_each_token(request, INPUT_ROUTER_TOKENS, request->layer->d_model, err));
    span->routed = request->inputs[INPUT_EXPERTS].data;
    TRY(span->routed ? measure_routing(request, err) : read_top_k(request, err));
    return check_work(request, err);
}
