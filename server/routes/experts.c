/* experts.c - the query of /v1/layers/{n}/experts, which runs the experts that the client names.
 * From there on, the request takes the same path as one to /forward. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "server/routes/routes.h"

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

/* Reads ?projection or ?activation, which exclude each other, and then leaves the call to
 * handle_forward, to run only the experts that its body names. */
enum status handle_experts(struct call *call, struct error *err)
{
    const char *projection = call_query(call, "projection");

    call->request.layer = call->layer;
    call->request.operation = MOED_EXPERTS;
    if (projection && call_query(call, "activation"))
        return fail(err, ERR_INVALID, "?projection is one matrix, so it takes no ?activation");
    if (projection)
        TRY(read_projection(&call->request, projection, err));
    TRY(read_activation(call, err));
    return handle_forward(call, err);
}
