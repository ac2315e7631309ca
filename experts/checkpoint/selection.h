/* selection.h - which layers --layers asks for. */
#pragma once

#include "base/text.h"
#include "experts/checkpoint/model_config.h"

/* Sets chosen for the servable layers that text names. text is "all", or a list such as "0-15,31".
 * A range may span layers that have no experts, but each item in the list must choose a layer. */
MUST_CHECK enum status select_layers(const char *text, const struct model_config *config,
                                     bool chosen[MOED_MAX_LAYERS], struct error *err);

/* Writes the indexes of the flags that are set, and returns how many they are. */
size_t list_layers(const bool flags[MOED_MAX_LAYERS], unsigned indexes[MOED_MAX_LAYERS]);
