/* folder.h - the safetensors files of a Hugging Face folder. */
#pragma once

#include "experts/checkpoint/catalog.h"
#include "experts/checkpoint/listing.h"

/* Whether there is a safetensors file or an index, other than an adapter's. */
bool folder_has_safetensors(const struct listing *folder);

/* Fills a catalog that has no tensors yet, from the files that transformers would load with this
 * config. If there is an index, only that is read, so shards may be absent. */
MUST_CHECK enum status folder_list(struct catalog *c, const char *folder, const json_t *config,
                                   struct error *err);
