/* traffic.h - makes the bodies of requests. */
#pragma once

#include <curl/curl.h>

#include "base/random.h"
#include "load/states.h"
#include "load/zipf.h"
#include "wire/writer.h"

/* Which tokens go to which layer: rows first, first + stride and so on of the hidden states, which
 * wrap around. */
struct layer_call {
    size_t layer; /* an index into target->layers */
    size_t first, tokens, stride;
};

/* A request that is ready to send. All zeros is one that has not been made yet. */
struct message {
    struct layer_call call;
    char *body;
    size_t body_bytes, body_room;
    int32_t
        *experts; /* [tokens][top_k]: those that the request names, or else those of its reply */
    size_t experts_room;
};

struct traffic {
    const struct target *target;
    const struct array_writer *writer;
    struct curl_slist *headers, *route_headers; /* for traffic_make and traffic_make_route */

    struct hidden_states states; /* has no tokens if each request is to get fresh random ones */
    struct zipf *zipfs;          /* with --skew, one for each layer; otherwise NULL */

    /* Tokens, routing and timing each have a random sequence of their own. With one for all, the
     * order of the draws would depend on the daemon's speed, and --seed would not repeat a run. */
    uint64_t token_seed;
    struct random routing, timing;
    size_t requests_made;

    /* Room for the arrays of the request being made. */
    float *tokens, *router_tokens, *weights;
    int32_t *token_ids;
};

/* Sets up what making requests needs: the HTTP headers, the hidden states, and the chances for
 * --skew.
 * Call traffic_release afterwards, whatever the result. */
MUST_CHECK enum status traffic_prepare(const struct target *target, struct traffic *traffic,
                                       struct error *err);
void traffic_release(struct traffic *traffic);

/* Whether requests name the router's own choice of experts, which routes_fetch must get first. */
static inline bool traffic_needs_routes(const struct traffic *traffic)
{
    return traffic->target->options->call == CALL_EXPERTS && !traffic->zipfs;
}

/* Encodes a call into message, whose memory it reuses. */
MUST_CHECK enum status traffic_make(struct traffic *traffic, struct layer_call call,
                                    struct message *message, struct error *err);

/* The same for a request to /route, in safetensors. It sets only the message's body. */
MUST_CHECK enum status traffic_make_route(struct traffic *traffic, struct layer_call call,
                                          struct message *message, struct error *err);

void message_release(struct message *message);
