/* assemble.h - finds, among a catalog's tensors, the weights of one layer that a model config
 * describes. It checks their shapes and records where they lie, but reads no weights. */
#pragma once

#include "experts/checkpoint/catalog.h"
#include "experts/checkpoint/checkpoint.h"
#include "experts/checkpoint/model_config.h"
#include "experts/checkpoint/names.h"

/* Fills experts with a layer's experts of one kind: as many as its rule has if the kind is
 * EXPERT_ROUTED, and otherwise one. */
MUST_CHECK enum status assemble_experts(const struct scope *scope,
                                        const struct model_config *config, unsigned layer,
                                        enum expert_kind kind, struct stored_expert *experts,
                                        struct error *err);

/* Fills in a layer's routed experts and whichever of these it has: router, shared expert and latent
 * projections. A dense block becomes one expert. The layer must have its index, its rule and a
 * zeroed array of experts. Fails if the block has a tensor that the config does not account for,
 * since ignoring that tensor could change the result. */
MUST_CHECK enum status assemble_layer(struct catalog *c, const struct model_config *config,
                                      struct stored_layer *layer, struct error *err);
