#include "experts/checkpoint/gguf_parts.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "experts/checkpoint/gguf_pieces.h"

enum { PART_SUFFIX = sizeof "-00001-of-00002.gguf" - 1 };

/* The N of a path that ends in "-0000K-of-0000N.gguf", or 0 if it has no such ending. */
static unsigned count_parts(const char *path)
{
    size_t length = strlen(path);
    char count[6];
    int end = 0;

    if (length < PART_SUFFIX ||
        sscanf(path + length - PART_SUFFIX, "-%*5[0-9]-of-%5[0-9].gguf%n", count, &end) != 1)
        return 0;
    return end == PART_SUFFIX ? (unsigned)strtoul(count, NULL, 10) : 0;
}

size_t gguf_stem_length(const char *path)
{
    if (count_parts(path))
        return strlen(path) - PART_SUFFIX;
    return strlen(path) - (ends_with(path, ".gguf") ? strlen(".gguf") : 0);
}

bool gguf_are_parts_of_one(const char *a, const char *b)
{
    return count_parts(a) && count_parts(a) == count_parts(b) && strlen(a) == strlen(b) &&
           strncmp(a, b, gguf_stem_length(a)) == 0;
}

/* Adds the tensors of a part after the first, and drops its metadata. If the part is absent or
 * damaged, this adds nothing, records why in c->part_error (unless an earlier part has) and
 * succeeds, because the chosen layers may not need that part. */
static enum status add_later_part(struct catalog *c, const char *path, struct error *err)
{
    size_t count = c->tensors.count;
    json_t *metadata = json_object();
    enum status status =
        metadata ? catalog_add_file(c, path, metadata, err) : no_memory_to_open(err);

    json_decref(metadata);
    if (status != ERR_NOT_FOUND && status != ERR_INVALID)
        return status;
    c->tensors.count = count;
    if (status == ERR_NOT_FOUND)
        error_set(err, "%s: " MISSING_FILE, path);
    if (!c->part_error)
        c->part_error = arena_copy(c->arena, err->message);
    return c->part_error ? OK : no_memory_to_open(err);
}

/* The path of the part with this number, given the path of any part. NULL if memory ran out. */
static const char *part_path(struct catalog *c, const char *path, unsigned part)
{
    return arena_printf(c->arena, "%.*s-%05u-of-%05u.gguf", (int)gguf_stem_length(path), path, part,
                        count_parts(path));
}

enum status gguf_list(struct catalog *c, const char *path, json_t *metadata, struct error *err)
{
    unsigned parts = count_parts(path);

    c->path = parts ? part_path(c, path, 1) : arena_copy(c->arena, path);
    enum status status = catalog_add_file(c, c->path, metadata, err);
    if (status == ERR_INVALID && gguf_joined_length(path))
        TRY(gguf_refuse_pieces(c->arena, path, err));
    TRY(status);

    double stated = json_number_value(json_object_get(metadata, "split.count"));
    if (stated > 1 && stated != parts)
        return fail(err, ERR_INVALID,
                    "%s: it is one of %g parts, which must be named like NAME-00001-of-%05.0f.gguf",
                    c->path, stated, stated);
    for (unsigned part = 2; part <= parts; part++)
        TRY(add_later_part(c, part_path(c, path, part), err));
    return c->part_error && !c->tensors.count ? OK : catalog_sort(c, err);
}
