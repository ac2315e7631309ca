/* gguf_experts.h - the routed experts of a GGUF, known by their standard names and shapes alone.
 *
 * This serves a file whose architecture, routing or block moed does not understand. Its layers
 * have no router, no shared expert and no activation: the caller brings those.
 */
#pragma once

#include "experts/checkpoint/blueprint.h"
#include "experts/checkpoint/catalog.h"
#include "experts/checkpoint/checkpoint.h"

/* Whether any layer has a tensor such as blk.0.ffn_up_exps.weight. */
bool gguf_has_experts(struct catalog *c);

/* Rewrites b, as blueprint_from_gguf left it, so that the layers with expert tensors are servable,
 * prediction layers included. rule.experts becomes the most that any layer has. */
MUST_CHECK enum status gguf_experts_survey(struct catalog *c, json_t *metadata, struct blueprint *b,
                                           struct error *err);

/* Fills a layer that has only its index, given the surveyed blueprint. */
MUST_CHECK enum status gguf_experts_layer(struct catalog *c, json_t *metadata,
                                          const struct blueprint *b, struct stored_layer *layer,
                                          struct error *err);
