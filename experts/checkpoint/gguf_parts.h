/* gguf_parts.h - the files of a GGUF model: one, or NAME-00001-of-0000N.gguf and the rest. */
#pragma once

#include "experts/checkpoint/catalog.h"

/* Fills an empty catalog with the tensors of all the model's parts. path may be any part. metadata
 * receives the keys of the first part. A later part that is absent or damaged is no error yet: it
 * is recorded in c->part_error, and reported if a tensor is missed. Fails if the first part is
 * unreadable, or if the files' names disagree with its split.count. */
MUST_CHECK enum status gguf_list(struct catalog *c, const char *path, json_t *metadata,
                                 struct error *err);

/* The length of path without its ".gguf" or "-00001-of-00002.gguf". */
size_t gguf_stem_length(const char *path);

/* Whether two paths are named as parts of the same split model. */
bool gguf_are_parts_of_one(const char *a, const char *b);
