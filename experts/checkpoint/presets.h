/* presets.h - the config.json files that are built in. */
#pragma once

struct preset {
    const char *name, *config;
};

/* Ends with one that has no name. */
extern const struct preset presets[];
