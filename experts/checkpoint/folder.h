/* folder.h - the safetensors files of a Hugging Face folder. */
#pragma once

#include "experts/checkpoint/catalog.h"

/* Fills an empty catalog. If there is an index, only that is read, so shards may be absent. */
MUST_CHECK enum status folder_list(struct catalog *c, const char *folder, struct error *err);
