#include "server/routes/query.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "base/text.h"

/* Makes the text of ?top_k the request's top_k input. A .npy body has no other place for it. */
static enum status read_top_k(struct request *request, const char *text, struct error *err)
{
    struct array_view *input;
    char *end;
    float top_k = strtof(text, &end), *held;

    if (end == text || *end)
        return fail(err, ERR_INVALID, "?top_k takes a number, not \"%.40s\"", text);
    TRY(request_input(request, "top_k", &input, err));
    TRY(request_hold_input(request, input, 1, &held, err));
    *held = top_k;
    return OK;
}

/* Makes the text of ?exclude, such as "3,17", the request's exclude input. */
static enum status read_exclude(struct request *request, const char *text, struct error *err)
{
    struct array_view *input;
    float *held;

    TRY(request_input(request, "exclude", &input, err));
    input->shape = (struct shape){1, {0}};
    TRY(request_hold_input(request, input, strlen(text) / 2 + 1, &held, err));
    for (const char *at = text; *at;) {
        size_t digits = strspn(at, "0123456789");
        if (!digits || (at[digits] && (at[digits] != ',' || !at[digits + 1])))
            return fail(err, ERR_INVALID, "?exclude takes a list such as 3,17, not \"%.40s\"",
                        text);
        held[input->shape.lengths[0]++] = (float)strtoul(at, NULL, 10);
        at += digits + (at[digits] == ',');
    }
    return OK;
}

enum status query_read_router(struct call *call, struct error *err)
{
    const char *exclude = call_query(call, "exclude"), *logits = call_query(call, "logits");

    if (logits && !is_among(logits, "true false True False 1 0"))
        return fail(err, ERR_INVALID, "?logits takes true or false, not \"%.40s\"", logits);
    call->request.wants_logits = logits && is_among(logits, "true True 1");
    return exclude ? read_exclude(&call->request, exclude, err) : OK;
}

enum status query_read_common(struct call *call, struct error *err)
{
    const char *dtype = call_query(call, "dtype"), *top_k = call_query(call, "top_k");

    if (dtype && strcasecmp(dtype, "f32") != 0)
        return fail(err, ERR_INVALID, "?dtype takes f32, not \"%.40s\"", dtype);
    call->request.f32_outputs = dtype;
    return top_k ? read_top_k(&call->request, top_k, err) : OK;
}

/* Makes the request one for the single projection of that name: gate, up or down. It refuses any
 * other name, and gate if the layer's experts are not gated. */
static enum status read_projection(struct request *request, const char *name, struct error *err)
{
    request->operation = MOED_PROJECT;
    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
        if (strcmp(name, moed_projection_names[p]) != 0)
            continue;
        if (p == MOED_GATE && !request->layer->gated)
            return fail(err, ERR_INVALID, "the experts of layer %u have no gate matrix",
                        request->layer->index);
        request->projection = p;
        return OK;
    }
    return fail(err, ERR_INVALID, "?projection takes gate, up or down, not \"%.40s\"", name);
}

/* Finds the function of an activation such as "swiglu". Gated experts take only the gated names,
 * and ungated experts only the ungated names. */
static enum status find_function(const struct moed_layer_info *layer, const char *name,
                                 enum moed_function *function, struct error *err)
{
    for (*function = 0; (int)*function < MOED_FUNCTION_COUNT; ++*function)
        if (strcmp(name, moed_activation_name(*function, layer->gated)) == 0)
            return OK;

    error_set(err, "?activation is \"%.40s\", but the %s experts of layer %u take one of:", name,
              layer->gated ? "gated" : "ungated", layer->index);
    for (enum moed_function known = 0; (int)known < MOED_FUNCTION_COUNT; known++)
        error_set(err, "%s %s", err->message, moed_activation_name(known, layer->gated));
    return ERR_INVALID;
}

/* Reads one of the activation's numbers from the query. It must be finite, and is refused without
 * ?activation. *value is unchanged if it is not there. */
static enum status read_parameter(const struct call *call, const char *name, float *value,
                                  struct error *err)
{
    const char *text = call_query(call, name);
    char *end;

    if (!text)
        return OK;
    if (!call->request.has_activation)
        return fail(err, ERR_INVALID, "?%s needs ?activation too", name);
    *value = strtof(text, &end);
    if (end == text || *end || !isfinite(*value))
        return fail(err, ERR_INVALID, "?%s takes a finite number, not \"%.40s\"", name, text);
    return OK;
}

/* Sets the request's activation from ?activation, ?beta (1 by default), ?limit and ?up_offset, and
 * notes whether the query names one. A negative limit is refused. */
static enum status read_activation(struct call *call, struct error *err)
{
    const char *name = call_query(call, "activation");
    struct moed_activation *activation = &call->request.activation;

    call->request.has_activation = name;
    activation->beta = 1;
    if (name)
        TRY(find_function(call->layer, name, &activation->function, err));
    TRY(read_parameter(call, "beta", &activation->beta, err));
    TRY(read_parameter(call, "limit", &activation->limit, err));
    TRY(read_parameter(call, "up_offset", &activation->up_offset, err));
    if (activation->limit < 0)
        return fail(err, ERR_INVALID, "?limit must be positive, or 0 for no limit");
    return OK;
}

enum status query_read_experts(struct call *call, struct error *err)
{
    const char *projection = call_query(call, "projection");

    call->request.operation = MOED_EXPERTS;
    if (projection && call_query(call, "activation"))
        return fail(err, ERR_INVALID, "?projection is one matrix, so it takes no ?activation");
    if (projection)
        TRY(read_projection(&call->request, projection, err));
    return read_activation(call, err);
}
