/* adapter.h - a LoRA or other PEFT adapter in a model's folder. moed applies none. */
#pragma once

#include "experts/checkpoint/listing.h"
#include "experts/checkpoint/model_config.h"

#define ADAPTER_CONFIG "adapter_config.json"

/* Whether a file has one of the names under which PEFT or MLX saves an adapter. */
bool is_adapter_file(const char *file);

/* The error for an adapter that was given in place of a model. */
MUST_CHECK enum status adapter_refuse_alone(const char *path, struct error *err);

/* Fails if the folder has an adapter that changes the block of a chosen layer. Some trainers save
 * the base weights beside an adapter and others the merged ones, and no file says which. */
MUST_CHECK enum status adapter_check(struct arena *arena, const char *folder,
                                     const struct model_config *config,
                                     const bool chosen[MOED_MAX_LAYERS], struct error *err);
