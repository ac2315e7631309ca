/* gguf_folder.h - finds the one GGUF model in a folder. */
#pragma once

#include "experts/checkpoint/listing.h"

/* Sets *path to a file of the one model in the folder or, if the folder has none, in its
 * subfolders. If there is no GGUF file in either, *path is NULL. Several models are an error that
 * lists them.
 *
 * tag is NULL, or a word such as "Q4_K_M". Then only files with that word in their paths count, in
 * the folder and its subfolders alike. */
MUST_CHECK enum status gguf_folder_choose(struct arena *arena, const struct listing *folder,
                                          const char *tag, const char **path, struct error *err);
