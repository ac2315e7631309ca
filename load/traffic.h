/* traffic.h - makes request bodies, and reads the routing out of their replies. */
#pragma once

#include <curl/curl.h>

#include "base/random.h"
#include "load/target.h"
#include "load/zipf.h"
#include "wire/writer.h"

struct traffic {
    const struct target *target;
    const struct array_writer *writer;
    struct curl_slist *headers; /* for every request */

    float *replayed; /* with --input, [replayed_tokens][d_model]; otherwise NULL */
    size_t replayed_tokens;
    struct zipf *zipfs; /* with --skew, one for each layer; otherwise NULL */

    /* Tokens, routing and arrival times each have a random stream of their own. With one stream,
     * the order of the draws would depend on timing, and --seed would not repeat a run. */
    uint64_t token_seed;
    struct random routing, arrivals;
    size_t requests_made;

    /* The arrays of the request being made. traffic_read_reply also writes to experts. */
    float *tokens, *weights;
    int32_t *experts;
    size_t body_room; /* bytes, enough for any request */
};

/* A request that is ready to send. */
struct message {
    size_t layer; /* an index into target->layers */
    char *body;   /* traffic_next allocates it if NULL, or else reuses it; the owner frees it */
    size_t body_bytes;
};

/* Sets up what making requests needs: the random streams, the arrays, the HTTP headers, the chances
 * for --skew and the tokens of --input. Call traffic_release afterwards, whatever the result. */
MUST_CHECK enum status traffic_prepare(const struct target *target, struct traffic *traffic,
                                       struct error *err);
void traffic_release(struct traffic *traffic);

/* Makes the next request: draws its tokens, and with --skew its routing, and encodes them into
 * message->body. Requests go to the layers in turn. */
MUST_CHECK enum status traffic_next(struct traffic *traffic, struct message *message,
                                    struct error *err);

/* Draws the seconds until the next Poisson arrival, at one arrival a second. Divide by the rate. */
double traffic_pause(struct traffic *traffic);

/* Copies the experts that a reply names for each token into traffic->experts. Fails if any is
 * missing or out of range. A NUL must follow the reply's bytes. */
MUST_CHECK enum status traffic_read_reply(struct traffic *traffic, size_t layer, const char *reply,
                                          size_t bytes, struct error *err);
