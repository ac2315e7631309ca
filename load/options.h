/* options.h - what moed-load was asked to do. */
#pragma once

#include <stdbool.h>

#include "wire/client.h"

enum wire { WIRE_SAFETENSORS, WIRE_JSON, WIRE_NPY, WIRE_COUNT };

/* The name that --format takes for each format of body. */
static const char *const wire_names[WIRE_COUNT] = {"safetensors", "json", "npy"};

struct load_options {
    struct endpoint endpoint;
    const char *api_key_file;

    const char *layer; /* a number, or "all" */
    unsigned tokens;
    unsigned wire; /* an enum wire */
    const char *input;
    double skew; /* negative if the daemon's own router is to choose the experts */
    unsigned seed;

    unsigned concurrency;
    double rate;     /* requests a second; 0 is flat out: each is sent when a connection is free */
    double duration; /* in seconds */
    bool sweep;
    double p99_ms; /* a sweep's latency target */

    bool json;
};
