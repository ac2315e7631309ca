/* options.h - what moed-load was asked to do. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

#include "wire/client.h"

enum wire { WIRE_SAFETENSORS, WIRE_JSON, WIRE_NPY, WIRE_COUNT };
enum api_call { CALL_FORWARD, CALL_EXPERTS, CALL_COUNT };

/* The names that --format and --call take. */
static const char *const wire_names[WIRE_COUNT] = {"safetensors", "json", "npy"};
static const char *const call_names[CALL_COUNT] = {"forward", "experts"};

struct load_options {
    struct endpoint endpoint;
    const char *api_key_file;

    /* What a request holds. */
    const char *layer; /* a number, or "all" */
    unsigned call;     /* an enum api_call */
    unsigned wire;     /* an enum wire */
    const char *input;
    double skew; /* negative if the daemon's own router is to choose the experts */
    unsigned seed;

    /* Clients that walk through the layers. */
    unsigned streams; /* in a sweep, the most to try */
    double think_ms;
    double turn_ms; /* after each layer, on one processor that all the clients share */
    bool in_step;
    unsigned prompt_tokens; /* 0 if the streams have no prompts */
    unsigned reply_tokens;
    unsigned prefills, prefill_tokens;

    /* Independent requests, which are sent if there are neither streams nor prefills. */
    unsigned tokens;
    unsigned concurrency;
    double rate; /* requests a second; 0 is flat out: each is sent when a connection is free */

    double duration; /* in seconds */
    bool sweep;
    double p99_ms;         /* a sweep's target for a request, or for the time between tokens */
    double first_token_ms; /* its target for the time to the first token; may be infinite */

    const char *compare; /* the file of an earlier report, or NULL */
    bool json;
};

/* Reads and checks the flags and MOED_* variables, resolves the endpoint, and fills in the
 * defaults. Every failure is ERR_USAGE. */
MUST_CHECK enum status load_options_read(char *const *arguments, struct load_options *options,
                                         struct error *err);

/* Lists the flags, for --help. */
void load_options_describe(FILE *out);

/* Whether the test is of clients that walk through the layers, and not of independent requests. */
static inline bool has_streams(const struct load_options *options)
{
    return options->streams || options->prefills;
}

/* The most tokens in one request, and the flag that sets that number. */
struct largest_request {
    unsigned tokens;
    const char *flag;
};
struct largest_request largest_request(const struct load_options *options);
