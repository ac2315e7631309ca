/* assemble.h - one layer of a blueprint, made of a catalog's tensors or of random numbers. */
#pragma once

#include "experts/checkpoint/blueprint.h"
#include "experts/checkpoint/catalog.h"
#include "experts/checkpoint/checkpoint.h"
#include "experts/checkpoint/names.h"

/* Reads a layer's experts of one kind: b->rule.experts of them if they are routed, or else one. */
MUST_CHECK enum status assemble_experts(const struct scope *scope, const struct blueprint *b,
                                        unsigned layer, enum expert_kind kind,
                                        struct stored_expert *experts, struct error *err);

/* Both take a layer that has its index and its zeroed experts. Every tensor of the block must be
 * accounted for: one that is left over would have changed the result. */
MUST_CHECK enum status assemble_layer(struct catalog *c, const struct blueprint *b,
                                      struct stored_layer *layer, struct error *err);
void invent_layer(const struct blueprint *b, enum storage type, struct stored_layer *layer);
