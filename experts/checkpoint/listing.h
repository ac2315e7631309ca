/* listing.h - the names of the files in a folder, and helpers for paths. */
#pragma once

#include <stdbool.h>

#include "base/arena.h"
#include "base/error.h"

struct listing {
    const char *folder;
    const char **files; /* but not hidden files; sorted so that part2 is before part10 */
    size_t count;
};

/* Lists a folder's files and subfolders, sorted and without the hidden ones. The listing borrows
 * the string folder, and its names are in the arena. */
MUST_CHECK enum status listing_read(struct arena *arena, const char *folder,
                                    struct listing *listing, struct error *err);

bool listing_has(const struct listing *listing, const char *file);

/* The path folder/file, in the arena. NULL if memory ran out. */
const char *path_join(struct arena *arena, const char *folder, const char *file);

/* The folder that holds path, in the arena. NULL if memory ran out. */
const char *path_folder(struct arena *arena, const char *path);

/* Whether anything is at path. A link that leads nowhere counts, so that the caller goes on to open
 * it, and the error then says what is wrong. */
bool path_exists(const char *path);
