/* folder.h - the safetensors files of a Hugging Face folder. */
#pragma once

#include "experts/checkpoint/catalog.h"
#include "experts/checkpoint/listing.h"

/* Whether the folder has a safetensors file or an index, other than an adapter's. */
bool folder_has_safetensors(const struct listing *folder);

/* Fills an empty catalog from the weights files that transformers would load with this config. If
 * there is an index, only the index is read, so the files that it lists may be absent. */
MUST_CHECK enum status folder_list(struct catalog *c, const char *folder, const json_t *config,
                                   struct error *err);
