#include "experts/checkpoint/listing.h"

#include <dirent.h>
#include <errno.h>
#include <libgen.h>
#include <stdlib.h>

#include "base/text.h"
#include "experts/checkpoint/model_file.h"

/* A filter for scandir that leaves out names that begin with a dot. */
static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

enum status listing_read(struct arena *arena, const char *folder, struct listing *listing,
                         struct error *err)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, is_visible, versionsort);

    if (count < 0)
        return fail(err, ERR_SYSTEM, "%s: %s", folder, strerror(errno));
    const char **files = arena_alloc(arena, (size_t)count + 1, sizeof *files);
    bool ok = files != NULL;
    for (int i = 0; i < count; i++) {
        if (ok)
            files[i] = arena_copy(arena, entries[i]->d_name);
        ok = ok && files[i];
        free(entries[i]);
    }
    free(entries);
    *listing = (struct listing){folder, files, (size_t)count};
    return ok ? OK : no_memory_to_open(err);
}

/* Compares a name with an entry of a listing, for bsearch, so that part2 is before part10. */
static int by_version(const void *file, const void *listed)
{
    return strverscmp(file, *(const char *const *)listed);
}

bool listing_has(const struct listing *listing, const char *file)
{
    return bsearch(file, listing->files, listing->count, sizeof *listing->files, by_version);
}

const char *path_join(struct arena *arena, const char *folder, const char *file)
{
    return arena_printf(arena, "%s%s%s", folder, ends_with(folder, "/") ? "" : "/", file);
}

const char *path_folder(struct arena *arena, const char *path)
{
    char *copy = arena_copy(arena, path);
    return copy ? dirname(copy) : NULL;
}

bool path_exists(const char *path)
{
    struct stat link;
    return lstat(path, &link) == 0 || errno != ENOENT;
}
