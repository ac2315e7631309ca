/* assemble.h - one layer of a model config, made of a catalog's tensors or of random numbers. */
#pragma once

#include "experts/checkpoint/catalog.h"
#include "experts/checkpoint/checkpoint.h"
#include "experts/checkpoint/model_config.h"
#include "experts/checkpoint/names.h"

/* Reads a layer's experts of one kind: b->rule.experts of them if they are routed, or else one. */
MUST_CHECK enum status assemble_experts(const struct scope *scope,
                                        const struct model_config *config, unsigned layer,
                                        enum expert_kind kind, struct stored_expert *experts,
                                        struct error *err);

/* Both take a layer that has its index and its zeroed experts. Every tensor of the block must be
 * accounted for: one that is left over would have changed the result. */
MUST_CHECK enum status assemble_layer(struct catalog *c, const struct model_config *config,
                                      struct stored_layer *layer, struct error *err);
