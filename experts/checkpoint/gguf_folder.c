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
    const char *folder;
    const char *model, *accessory; /* the path of the last that was found, or NULL */
    size_t models;
    struct error names; /* of the models, from the folder down */
};

static enum status skip_tensor(UNUSED void *context, UNUSED const struct gguf_tensor *tensor,
                               UNUSED struct error *err)
{
    return OK;
}

static enum status parse_metadata(const void *bytes, size_t size, void *metadata, struct error *err)
{
    return gguf_parse(bytes, size, metadata, skip_tensor, NULL, err);
}

static bool says(const json_t *metadata, const char *key, const char *values)
{
    const char *value = json_string_value(json_object_get(metadata, key));
    return value && is_among(value, values);
}

/* Vision projectors and importance matrices are published beside models, and change no block. A
 * damaged file counts as a model unless its name says otherwise, so that no other model is served
 * in its place. */
static bool is_accessory(const char *path)
{
    json_auto_t *metadata = json_object();
    struct error ignored;

    if (!metadata || file_parse(path, parse_metadata, metadata, NULL, &ignored) != OK)
        return strstr(basename(path), "mmproj") != NULL;
    return says(metadata, "general.type", "mmproj imatrix") ||
           says(metadata, "general.architecture", "clip");
}

/* A model's parts, or a joined file and its pieces, are neighbours in a listing. */
static bool is_same_model(const char *earlier, const char *path)
{
    size_t joined = gguf_joined_length(path);

    if (joined)
        return strncmp(earlier, path, joined) == 0;
    return gguf_are_parts_of_one(earlier, path);
}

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
        if (is_accessory(path)) {
            s->accessory = path;
            continue;
        }
        const char *name = path + strlen(s->folder);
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

/* Publishers give each quantization of a large model a subfolder, such as Q4_K_M/. */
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

enum status gguf_folder_choose(struct arena *arena, const struct listing *folder, const char **path,
                               struct error *err)
{
    struct model_search s = {.arena = arena, .folder = folder->folder};

    TRY(search_files(&s, folder, err));
    if (!s.models)
        TRY(search_subfolders(&s, folder, err));
    if (s.models > 1)
        return fail(err, ERR_INVALID, "%s: it holds %zu GGUF models; name one of them: %s",
                    s.folder, s.models, s.names.message);
    *path = s.model ? s.model : s.accessory; /* opening an accessory says what it is */
    return OK;
}
