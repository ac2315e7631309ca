/* traffic.h - makes request bodies, and reads the routing out of their replies. */
#pragma once

#include <curl/curl.h>

#include "base/random.h"
#include "load/target.h"
#include "load/zipf.h"
#include "server/body/body.h"

struct traffic {
    const struct target *target;
    const struct body_format *format;
    struct curl_slist *headers; /* for every request */

    float *replayed; /* NULL, or [replayed_tokens][d_model] */
    size_t replayed_tokens;
    struct zipf *zipfs; /* NULL, or one for each layer */

    /* Three streams, so that a seed fixes each whatever the timing. */
    uint64_t token_seed;
    struct random routing, arrivals;
    size_t requests_made;

    /* One request's arrays. Reading a reply also sets experts. */
    float *tokens, *weights;
    int32_t *experts;
    size_t body_room;
};

struct message {
    size_t layer; /* a place in target->layers */
    char *body;   /* allocated if NULL, and otherwise used again; free it */
    size_t body_bytes;
};

/* Call traffic_release afterwards, whatever the result. */
MUST_CHECK enum status traffic_prepare(const struct target *target, struct traffic *traffic,
                                       struct error *err);
void traffic_release(struct traffic *traffic);

/* The next tokens, for the next layer in turn. */
MUST_CHECK enum status traffic_next(struct traffic *traffic, struct message *message,
                                    struct error *err);

/* The time to the next arrival, in a Poisson process of one a second. */
double traffic_pause(struct traffic *traffic);

/* Sets traffic->experts from a terminated reply. */
MUST_CHECK enum status traffic_read_reply(struct traffic *traffic, size_t layer, const char *reply,
                                          size_t bytes, struct error *err);
