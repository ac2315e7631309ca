/* listing.h - the names in a folder. */
#pragma once

#include <stdbool.h>

#include "base/arena.h"
#include "base/error.h"

struct listing {
    const char *folder;
    const char **files; /* without hidden ones; sorted, with part2 before part10 */
    size_t count;
};

/* The listing borrows folder, and the rest of it is in the arena. */
MUST_CHECK enum status listing_read(struct arena *arena, const char *folder,
                                    struct listing *listing, struct error *err);

bool listing_has(const struct listing *listing, const char *file);

/* folder/file, or NULL for want of memory. */
const char *path_join(struct arena *arena, const char *folder, const char *file);

/* The folder that holds path, or NULL for want of memory. */
const char *path_folder(struct arena *arena, const char *path);

/* True also of a link that leads nowhere, so that opening it can say what is wrong. */
bool path_exists(const char *path);
