/* fingerprint.h - two hashes by which a client recognizes a layer. Neither depends on --weights. */
#pragma once

#include "experts/checkpoint/checkpoint.h"
#include "experts/load/layout.h"

/* A hash of samples, which a client can also compute, cheaply, from its own copy of the files.
 *
 * It is the 64-bit FNV-1a hash of the first 256 stored bytes (or all, if fewer) of: the router;
 * then the gate, up and down of each routed expert, and of the shared one. An up that is in its
 * gate's tensor is left out. The bytes are taken as they lie in the file, from the matrix's first
 * on. */
MUST_CHECK enum status fingerprint_layer(const struct stored_layer *layer, uint64_t *fingerprint,
                                         struct error *err);

/* A hash of all that decides the layer's results: every stored weight, the routing rule and the
 * activation. placements are the layer's own, and have been loaded. */
uint64_t layer_etag(const struct stored_layer *layer, const struct placement *placements,
                    size_t count);
