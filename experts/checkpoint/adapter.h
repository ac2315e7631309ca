/* adapter.h - notices a LoRA or other PEFT adapter in a model's folder. moed applies no adapter, so
 * it refuses a model that an adapter would change. */
#pragma once

#include "experts/checkpoint/listing.h"
#include "experts/checkpoint/model_config.h"

#define ADAPTER_CONFIG "adapter_config.json"

/* Whether a file has one of the names under which PEFT or MLX saves an adapter. */
bool is_adapter_file(const char *file);

/* Always fails, with the message for an adapter that the user named in place of a model. */
MUST_CHECK enum status adapter_refuse_alone(const char *path, struct error *err);

/* Fails if the folder has an adapter that renumbers the layers, or changes the feed-forward block
 * of a chosen layer. The adapter's tensors decide; if they cannot be read, its settings must rule
 * out such a change. Some trainers save the base weights beside an adapter and others the merged
 * weights. No file says which, so serving them could be wrong either way. */
MUST_CHECK enum status adapter_check(struct arena *arena, const char *folder,
                                     const struct model_config *config,
                                     const bool chosen[MOED_MAX_LAYERS], struct error *err);
