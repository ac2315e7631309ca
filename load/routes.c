#include "load/routes.h"

#include <stdlib.h>

#include "load/reply.h"

enum { ROUTE_TOKENS = 256 }; /* in one request */

/* Has the daemon route the call's tokens, which must not wrap around, and keeps the result. */
static enum status fetch_call(struct traffic *traffic, struct layer_call call,
                              struct http_client *client, struct message *message,
                              struct error *err)
{
    const struct target_layer *layer = &traffic->target->layers[call.layer];
    const struct layer_states *states = &traffic->states.layers[call.layer];
    size_t at = call.first * layer->top_k;
    char path[32];

    snprintf(path, sizeof path, "/v1/layers/%u/route", layer->index);
    TRY(traffic_make_route(traffic, call, message, err));
    TRY(client_prepare(client, path, traffic->route_headers, message->body, message->body_bytes,
                       err));
    if (client_perform(client, err) != OK)
        return fail(err, ERR_SYSTEM, "%s%s: %s", traffic->target->url, path, err->message);
    return reply_read_routing(client->reply, client->reply_bytes, layer, call.tokens,
                              states->experts + at, states->weights + at, err);
}

/* Allocates and fills the routing of target->layers[layer]. */
static enum status fetch_layer(struct traffic *traffic, size_t layer, struct http_client *client,
                               struct message *message, struct error *err)
{
    const struct target *target = traffic->target;
    struct layer_states *states = &traffic->states.layers[layer];
    size_t count = traffic->states.token_count, top_k = target->layers[layer].top_k;
    size_t most = min_size(ROUTE_TOKENS, target->max_request_tokens);

    states->experts = calloc(count * top_k, sizeof *states->experts);
    states->weights = calloc(count * top_k, sizeof *states->weights);
    if (!states->experts || !states->weights)
        return fail(err, ERR_MEMORY, "no memory for the routing of %zu tokens", count);
    for (size_t t = 0; t < count; t += most)
        TRY(fetch_call(traffic, (struct layer_call){layer, t, min_size(most, count - t), 1}, client,
                       message, err));
    return OK;
}

enum status routes_fetch(struct traffic *traffic, struct error *err)
{
    const struct target *target = traffic->target;
    struct message message = {0};
    struct http_client client;

    if (!traffic_needs_routes(traffic))
        return OK;
    enum status status = client_open(&client, &target->options->endpoint, err);
    for (size_t i = 0; status == OK && i < target->layer_count; i++)
        status = fetch_layer(traffic, i, &client, &message, err);
    client_close(&client);
    message_release(&message);
    return status;
}
