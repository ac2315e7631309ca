#include "experts/checkpoint/hub.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/text.h"
#include "experts/checkpoint/listing.h"
#include "experts/checkpoint/model_file.h"

enum { MAX_WORD = 96, HASH_DIGITS = 40 }; /* the Hub's limit on a name, and git's SHA-1 */

/* The length of the OWNER, NAME or TAG with which text begins, or 0 if that is not valid. None of
 * its characters needs quoting in a shell. */
static size_t word_length(const char *text)
{
    size_t length = 0;

    while (isalnum((unsigned char)text[length]) || (text[length] && strchr("_-.", text[length])))
        length++;
    return length <= MAX_WORD && *text != '.' && *text != '-' ? length : 0;
}

bool hub_is_name(const char *text)
{
    const char *slash = text + word_length(text);

    if (slash == text || *slash != '/' || !word_length(slash + 1))
        return false;
    const char *end = slash + 1 + word_length(slash + 1);
    if (*end == ':')
        return end[1] && !end[1 + word_length(end + 1)];
    return !*end && !ends_with(text, ".gguf") && !ends_with(text, ".json");
}

const char *hub_tag(const char *name)
{
    const char *colon = strchr(name, ':');

    return colon ? colon + 1 : NULL;
}

/* The Hugging Face cache's folder, by the first of these variables that is set, or else
 * ~/.cache/huggingface/hub. A leading ~ is expanded. NULL if memory ran out. */
static const char *cache_folder(struct arena *arena)
{
    static const struct {
        const char *variable, *subfolder;
    } places[] = {
        {"HF_HUB_CACHE", ""},
        {"HUGGINGFACE_HUB_CACHE", ""},
        {"HF_HOME", "/hub"},
        {"XDG_CACHE_HOME", "/huggingface/hub"},
    };
    const char *home = getenv("HOME") ? getenv("HOME") : "~";

    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const char *value = getenv(places[i].variable);
        if (!value || !*value)
            continue;
        bool in_home = starts_with(value, "~/");
        return arena_printf(arena, "%s%s%s", in_home ? home : "", value + in_home,
                            places[i].subfolder);
    }
    return arena_printf(arena, "%s/.cache/huggingface/hub", home);
}

/* A file_parser that copies a commit's hash to a zeroed char[HASH_DIGITS + 1]. ERR_NOT_FOUND unless
 * the file begins with 40 lowercase hexadecimal digits. */
static enum status parse_hash(const void *bytes, size_t size, void *hash, struct error *err)
{
    if (size >= HASH_DIGITS)
        memcpy(hash, bytes, HASH_DIGITS);
    if (strspn(hash, "0123456789abcdef") != HASH_DIGITS)
        return fail(err, ERR_NOT_FOUND, "it does not hold a commit's hash");
    return OK;
}

enum status hub_find_snapshot(struct arena *arena, const char *name, const char **snapshot,
                              struct error *err)
{
    const char *cache = cache_folder(arena), *slash = strchr(name, '/');
    const char *repository =
        cache ? arena_printf(arena, "%s/models--%.*s--%.*s", cache, (int)(slash - name), name,
                             (int)word_length(slash + 1), slash + 1)
              : NULL;
    const char *branch = repository ? path_join(arena, repository, "refs/main") : NULL;
    char hash[HASH_DIGITS + 1] = "";

    if (!branch)
        return no_memory_to_open(err);
    if (!path_exists(branch))
        return fail(err, ERR_NOT_FOUND,
                    "%s: there is no such file or folder, and no such model in the Hugging Face "
                    "cache at %s",
                    name, cache);
    TRY(file_parse(branch, parse_hash, hash, NULL, err));
    *snapshot = arena_printf(arena, "%s/snapshots/%s", repository, hash);
    if (!*snapshot)
        return no_memory_to_open(err);
    return path_exists(*snapshot) ? OK : fail(err, ERR_NOT_FOUND, "%s is missing", *snapshot);
}

void hub_advise_download(const char *name, struct error *err)
{
    const char *tag = hub_tag(name);
    char upper[MAX_WORD + 1] = "", lower[MAX_WORD + 1] = "";

    if (!tag && strcasestr(name, "gguf"))
        error_set(err, "%s; add a tag such as :Q4_K_M to choose one GGUF of several", err->message);
    error_set(err, "%.600s; to get it, run: hf download %.*s", err->message,
              (int)strcspn(name, ":"), name);
    if (!tag)
        return;

    /* hf's patterns depend on case, and publishers write tags both ways. */
    for (size_t i = 0; tag[i]; i++) {
        upper[i] = (char)toupper((unsigned char)tag[i]);
        lower[i] = (char)tolower((unsigned char)tag[i]);
    }
    bool is_mixed = strcmp(tag, upper) != 0 && strcmp(tag, lower) != 0;
    error_set(err, "%s --include '*%s*' --include '*%s*'", err->message, is_mixed ? tag : upper,
              lower);
}
