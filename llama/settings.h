/* settings.h - what the user tells the plugin, which can only be through the environment. */
#pragma once

#include <stdbool.h>

#include "wire/client.h"

struct plugin_settings {
    bool dense;       /* whether to take the dense matrices too; MOED_DENSE=0 turns this off */
    size_t max_bytes; /* MOED_MAX_MIB: the most memory for a model's weights, or 0 */
    bool no_numa;     /* MOED_NO_NUMA=1: the kernel chooses which NUMA node holds a weight */
    const char *isa;  /* MOED_ISA, or NULL */

    struct endpoint daemon; /* its url is MOED_URL, or NULL to run the experts in this process */
    long wait_seconds;      /* MOED_WAIT: how long a request waits for a daemon that is away */
};

/* Constant once plugin_settings_read has succeeded. */
extern struct plugin_settings plugin_settings;

/* Fills plugin_settings from the MOED_* variables, and reads the API key. Refuses a number out of
 * range, a bad key or key file, and an unknown MOED_ISA. */
MUST_CHECK enum status plugin_settings_read(struct error *err);
