/* hub.h - finds a repository's files in the Hugging Face cache, which `hf download` fills.
 *
 *     CACHE/models--OWNER--NAME/refs/main             holds the hash of a commit
 *     CACHE/models--OWNER--NAME/snapshots/HASH/       holds that commit's files, as links
 */
#pragma once

#include <stdbool.h>

#include "base/arena.h"
#include "base/error.h"

/* Whether text is OWNER/NAME or OWNER/NAME:TAG, and does not end as a model's files do. The other
 * functions take only such a name. */
bool hub_is_name(const char *text);

/* The name's TAG, such as "Q4_K_M", which chooses one of several GGUFs; NULL if it has none. */
const char *hub_tag(const char *name);

/* Sets *snapshot to the folder of the repository's main branch, or fails with ERR_NOT_FOUND. The
 * cache is where the environment tells Hugging Face's own tools to put it. */
MUST_CHECK enum status hub_find_snapshot(struct arena *arena, const char *name,
                                         const char **snapshot, struct error *err);

/* Ends err's message with the `hf download` command that gets the model. With a tag, the command
 * gets only the files that have it. A GGUF repository's name without a tag also gets advice to add
 * one. */
void hub_advise_download(const char *name, struct error *err);
