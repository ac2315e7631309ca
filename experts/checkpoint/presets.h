/* presets.h - the config.json files that are built in. */
#pragma once

struct preset {
    const char *name, *config;
};

/* Ends with an entry whose name is NULL. */
extern const struct preset presets[];
