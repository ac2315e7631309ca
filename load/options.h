/* options.h - what moed-load was asked to do. */
#pragma once

#include <stdbool.h>

enum wire { WIRE_SAFETENSORS, WIRE_JSON, WIRE_NPY, WIRE_COUNT };

/* As --format spells them. */
extern const char *const wire_names[WIRE_COUNT];

struct load_options {
    const char *url, *unix_path, *ca_file;
    const char *api_key, *api_key_file;

    const char *layer; /* a number, or "all" */
    unsigned tokens;
    unsigned wire; /* an enum wire */
    const char *input;
    double skew; /* negative leaves the routing to the daemon */
    unsigned seed;

    unsigned concurrency;
    double rate; /* requests a second; 0 sends each as soon as a connection is free */
    double duration, timeout;
    bool sweep;
    double p99_ms;

    bool json;
};
