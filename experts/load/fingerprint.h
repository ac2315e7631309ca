/* fingerprint.h - hashes by which a client recognizes a layer. None depends on --weights. */
#pragma once

#include "experts/checkpoint/checkpoint.h"
#include "experts/load/layout.h"

#define FINGERPRINT_START 0xcbf29ce484222325U

/* Continues a 64-bit FNV-1a hash with the first 256 stored bytes (or all, if fewer) of a matrix. A
 * matrix with no rows adds nothing. */
MUST_CHECK enum status fingerprint_add(uint64_t *hash, const struct stored *matrix,
                                       struct error *err);

/* A hash of samples of a whole layer, which a client can compute cheaply from its own files.
 *
 * It is the 64-bit FNV-1a hash of the first 256 stored bytes (or all, if fewer) of the router, and
 * then of the gate, up and down of each routed expert and of the shared expert. An up that is in
 * its gate's tensor is left out. The bytes are consecutive in the file, from the matrix's first
 * byte on.
 *
 * The same samples also give each projection of the routed experts a hash of its matrices, of its
 * biases and of its scales. Each equals moed_fingerprint of that GGUF tensor, or 0 if it is absent.
 */
MUST_CHECK enum status
fingerprint_layer(const struct stored_layer *layer, uint64_t *fingerprint,
                  struct moed_fingerprints projections[MOED_PROJECTION_COUNT], struct error *err);

/* A hash of all that decides the layer's results: every stored weight, the routing rule and the
 * activation. placements are the layer's own, and must be loaded, since that computes their
 * checksums. */
uint64_t layer_etag(const struct stored_layer *layer, const struct placement *placements,
                    size_t count);
