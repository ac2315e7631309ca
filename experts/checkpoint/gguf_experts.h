/* gguf_experts.h - the routed experts of a GGUF, known by their standard names and shapes alone.
 *
 * This serves a file whose architecture, routing or block moed does not understand. Its layers
 * have no router, no shared expert and no activation: the caller brings those.
 */
#pragma once

#include "experts/checkpoint/catalog.h"
#include "experts/checkpoint/checkpoint.h"
#include "experts/checkpoint/model_config.h"

/* Whether any layer has a tensor such as blk.0.ffn_up_exps.weight. */
bool gguf_has_experts(struct catalog *c);

/* Rewrites b, as model_config_from_gguf left it, so that the layers with expert tensors are
 * servable, prediction layers included. rule.experts becomes the most that any layer has. */
MUST_CHECK enum status gguf_experts_survey(struct catalog *c, json_t *metadata,
                                           struct model_config *config, struct error *err);

/* Fills a layer that has only its index, given the surveyed model config. */
MUST_CHECK enum status gguf_experts_layer(struct catalog *c, json_t *metadata,
                                          const struct model_config *config,
                                          struct stored_layer *layer, struct error *err);
