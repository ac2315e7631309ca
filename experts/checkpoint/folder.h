/* folder.h - the safetensors files of a Hugging Face folder. */
#pragma once

#include "experts/checkpoint/catalog.h"
#include "experts/checkpoint/listing.h"

/* Whether the folder has a safetensors file or an index, other than an adapter's. */
bool folder_has_safetensors(const struct listing *folder);

/* Fills and sorts an empty catalog from the file that the config's transformers_weights names, or
 * else model.safetensors, or else the index, or else every safetensors file in the folder. Of an
 * index, only the index is read, so the files that it lists may be absent. */
MUST_CHECK enum status folder_list(struct catalog *c, const char *folder, const json_t *config,
                                   struct error *err);
