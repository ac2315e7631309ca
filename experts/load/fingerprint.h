/* fingerprint.h - a short name for a layer's stored weights. model.h defines it. */
#pragma once

#include "experts/checkpoint/checkpoint.h"

MUST_CHECK enum status fingerprint_layer(const struct stored_layer *layer, uint64_t *fingerprint,
                                         struct error *err);
