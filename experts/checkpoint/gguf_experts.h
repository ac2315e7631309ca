/* gguf_experts.h - finds the routed experts of a GGUF by their standard names and shapes alone.
 *
 * This serves a file whose architecture, routing or block moed does not understand. Such a model is
 * "experts-only": its layers have no router, no shared expert and no activation, and whoever calls
 * them supplies those.
 */
#pragma once

#include "experts/checkpoint/catalog.h"
#include "experts/checkpoint/checkpoint.h"
#include "experts/checkpoint/model_config.h"

/* Whether any layer has a tensor such as blk.0.ffn_up_exps.weight. */
bool gguf_has_experts(struct catalog *c);

/* Marks exactly the layers that have a router or experts as servable, for an architecture whose
 * metadata does not tell. If a part of the file is missing, every layer that is not seen to be
 * dense is marked too, since its experts may be in that part. */
void gguf_find_expert_layers(struct catalog *c, struct model_config *config);

/* Turns config, as model_config_from_gguf left it, into that of an experts-only model. Exactly the
 * layers with expert tensors become servable, including those for multi-token prediction.
 * rule.experts becomes the most experts that any layer has. Every tensor is marked as unused again.
 * Fails if a part of a split GGUF is missing. */
MUST_CHECK enum status gguf_experts_survey(struct catalog *c, json_t *metadata,
                                           struct model_config *config, struct error *err);

/* Locates the routed experts of a layer that has only its index, taking their number and widths
 * from the tensors, and top_k from the metadata. config has been through gguf_experts_survey. Fails
 * if the shapes disagree, or if the experts have a tensor that moed does not know. */
MUST_CHECK enum status gguf_experts_layer(struct catalog *c, json_t *metadata,
                                          const struct model_config *config,
                                          struct stored_layer *layer, struct error *err);
