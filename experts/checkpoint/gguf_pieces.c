#include "experts/checkpoint/gguf_pieces.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "base/text.h"
#include "experts/checkpoint/model_file.h"

#define PIECE_ENDING ".gguf[-._]?(part|split)?([-._])@(+([0-9])?(?(-)of?(-)+([0-9]))|[a-z]|a[a-z])"

enum { MAX_SHOWN = 4 }; /* pieces that the message lists, before an ellipsis */

size_t gguf_joined_length(const char *path)
{
    for (const char *at = basename(path); (at = strstr(at, ".gguf")); at++)
        if (fnmatch(PIECE_ENDING, at, FNM_EXTMATCH) == 0)
            return (size_t)(at - path) + strlen(".gguf");
    return 0;
}

/* The 3 of ".part1of3", or 0 if the ending has no such number. */
static size_t announced_count(const char *ending)
{
    const char *of = strstr(ending, "of");
    return of ? strtoul(of + strcspn(of, "0123456789"), NULL, 10) : 0;
}

enum status gguf_refuse_pieces(struct arena *arena, const char *path, struct error *err)
{
    const char *file = basename(path), *folder = path_folder(arena, path), *last = NULL;
    size_t length = gguf_joined_length(file) ? gguf_joined_length(file) : strlen(file), count = 0;
    struct error shown = {""}, ignored;
    struct listing listing;

    if (!folder || listing_read(arena, folder, &listing, &ignored) != OK)
        return OK;
    for (size_t i = 0; i < listing.count; i++) {
        const char *piece = listing.files[i];
        if (!length || gguf_joined_length(piece) != length || strncmp(piece, file, length) != 0)
            continue;
        if (last && count <= MAX_SHOWN)
            error_set(&shown, "%s%s ", shown.message, count < MAX_SHOWN ? last : "...");
        last = piece;
        count++;
    }
    size_t announced = last ? announced_count(last + length) : 0;
    if (count < announced)
        return fail(err, ERR_INVALID,
                    "%s: this GGUF was cut by bytes into %zu pieces, and the folder has %zu; "
                    "download the rest, and join them all with `cat`",
                    path, announced, count);
    if (count < 2) /* such as NAME.gguf.1, which is what wget calls a second download */
        return OK;
    return fail(err, ERR_INVALID,
                "%s: this GGUF was cut by bytes into %zu pieces; join them in their folder with "
                "`cat %s%s > %.*s`, and serve that file",
                path, count, shown.message, last, (int)length, file);
}
