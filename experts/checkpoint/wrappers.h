/* wrappers.h - a tensor's name without the modules that only wrap the model or its layers.
 *
 * A tensor is named by the path of PyTorch modules that leads to it, so each wrapper that was in
 * place when the weights were saved adds a word. All of these are layers.0.mlp.gate.weight:
 *
 *     model.layers.0.mlp.gate.weight
 *     _orig_mod.model.layers.0.mlp.gate.weight                      torch.compile
 *     model.layers.0._checkpoint_wrapped_module.mlp.gate.weight     activation checkpointing
 *     model.language_model.language_model.layers.0.mlp.gate.weight  a multimodal model, saved twice
 *
 * Any other word stays. So model.visual.layers.0 and mtp.layers.0 are never taken for layers.0.
 */
#pragma once

#include "base/arena.h"

/* The name without its wrappers. The result points into name, or into the arena. NULL if memory ran
 * out. */
const char *unwrap_name(struct arena *arena, const char *name);
