#include "experts/checkpoint/gguf_folder.h"

#include <unistd.h>

#include "base/text.h"
#include "experts/checkpoint/gguf.h"
#include "experts/checkpoint/gguf_parts.h"
#include "experts/checkpoint/gguf_pieces.h"
#include "experts/checkpoint/model_file.h"

enum { MAX_LISTED_BYTES = 600 }; /* of names in a message, which holds 1,024 */

struct model_search {
    struct arena *arena;
    const char *folder, *tag;
    const char *model, *accessory; /* the path of the last of each kind that was found, or NULL */
    size_t models;
    struct error names; /* the models' paths within the folder, for a message */
};

/* A gguf_visit that does nothing. */
static enum status skip_tensor(UNUSED void *context, UNUSED const struct gguf_tensor *tensor,
                               UNUSED struct error *err)
{
    return OK;
}

/* A file_parser that reads a GGUF's metadata into a JSON object, and ignores its tensors. */
static enum status parse_metadata(const void *bytes, size_t size, void *metadata, struct error *err)
{
    return gguf_parse(bytes, size, metadata, skip_tensor, NULL, err);
}

/* Whether the key's value is one of values, which are separated by spaces. */
static bool says(const json_t *metadata, const char *key, const char *values)
{
    const char *value = json_string_value(json_object_get(metadata, key));
    return value && is_among(value, values);
}

/* Whether a GGUF is a vision projector or an importance matrix. These are published beside models,
 * and change no block. A damaged file counts as a model unless its name has "mmproj", so that no
 * other model is served in its place. */
static bool is_accessory(const char *path)
{
    json_auto_t *metadata = json_object();
    struct error ignored;

    if (!metadata || file_parse(path, parse_metadata, metadata, NULL, &ignored) != OK)
        return strstr(basename(path), "mmproj") != NULL;
    return says(metadata, "general.type", "mmproj imatrix") ||
           says(metadata, "general.architecture", "clip");
}

/* Whether path is another part, or another piece, of the model in the file earlier. A model's files
 * are neighbours in a listing, so only the latest model need be compared. */
static bool is_same_model(const char *earlier, const char *path)
{
    size_t joined = gguf_joined_length(path);

    if (joined)
        return strncmp(earlier, path, joined) == 0;
    return gguf_are_parts_of_one(earlier, path);
}

/* Whether tag, in either case, is a whole word of name. So F16 is no word of "model-BF16.gguf", and
 * Q4_K is none of "model-Q4_K_M.gguf". */
static bool has_tag(const char *name, const char *tag)
{
    static const char separators[] = "-./";

    for (const char *at = name; (at = strcasestr(at, tag)); at++)
        if ((at == name || strchr(separators, at[-1])) && strchr(separators, at[strlen(tag)]))
            return true;
    return false;
}

/* Adds the GGUF models and accessories in one folder to the search, and the models' names to its
 * message. A model of several files counts once. If the search has a tag, files without that tag in
 * their paths are skipped. */
static enum status search_files(struct model_search *s, const struct listing *listing,
                                struct error *err)
{
    const char *earlier = "";

    for (size_t i = 0; i < listing->count; i++) {
        const char *file = listing->files[i];
        if ((!ends_with(file, ".gguf") && !gguf_joined_length(file)) ||
            is_same_model(earlier, file))
            continue;
        earlier = file;

        const char *path = path_join(s->arena, listing->folder, file);
        if (!path)
            return no_memory_to_open(err);
        const char *name = path + strlen(s->folder);
        if (s->tag && !has_tag(name, s->tag))
            continue;
        if (is_accessory(path)) {
            s->accessory = path;
            continue;
        }
        if (strlen(s->names.message) < MAX_LISTED_BYTES)
            error_set(&s->names, "%s%s%s", s->names.message, s->models ? ", " : "",
                      name + strspn(name, "/"));
        else if (!ends_with(s->names.message, ", ..."))
            error_set(&s->names, "%s, ...", s->names.message);
        s->model = path;
        s->models++;
    }
    return OK;
}

/* Searches each readable subfolder, one level down. Publishers give each quantization of a large
 * model its own subfolder, such as Q4_K_M/. */
static enum status search_subfolders(struct model_search *s, const struct listing *folder,
                                     struct error *err)
{
    for (size_t i = 0; i < folder->count; i++) {
        const char *path = path_join(s->arena, folder->folder, folder->files[i]);
        struct listing subfolder;
        struct stat file;

        if (!path)
            return no_memory_to_open(err);
        if (stat(path, &file) == 0 && S_ISDIR(file.st_mode) && access(path, R_OK) == 0) {
            TRY(listing_read(s->arena, path, &subfolder, err));
            TRY(search_files(s, &subfolder, err));
        }
    }
    return OK;
}

enum status gguf_folder_choose(struct arena *arena, const struct listing *folder, const char *tag,
                               const char **path, struct error *err)
{
    struct model_search s = {.arena = arena, .folder = folder->folder, .tag = tag};

    TRY(search_files(&s, folder, err));
    if (!s.models || tag)
        TRY(search_subfolders(&s, folder, err));
    if (s.models > 1)
        return fail(err, ERR_INVALID, "%s: it holds %zu GGUF models; name one of them: %s",
                    s.folder, s.models, s.names.message);

    /* If there is only an accessory, opening it fails with a message that says what it is. */
    *path = s.model || tag ? s.model : s.accessory;
    return OK;
}
