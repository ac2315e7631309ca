#include "load/replay.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/resources.h"
#include "base/text.h"
#include "wire/npy.h"

struct tensor_search {
    const char *file;
    struct array_view *found;
    size_t floats; /* how many float tensors have been seen */
    bool named;    /* whether *found is the tensor named "tokens" */
};

/* A safetensors_visit that counts the float tensors and ignores all others. It keeps a view of the
 * one named "tokens", or until that is seen, of the latest. */
static enum status consider(void *context, const struct safetensor *tensor, struct error *err)
{
    struct tensor_search *search = context;

    (void)err;
    if (search->named || !dtype_is_float(tensor->dtype))
        return OK;
    search->floats++;
    search->named = strcmp(tensor->name, "tokens") == 0;
    *search->found = view_of_safetensor(search->file, tensor);
    return OK;
}

/* Sets *tensor to the tokens in a file's bytes: a .npy file's array, or a safetensors file's float
 * tensor named "tokens", or else its only float tensor. Fails if there is no such array. */
static enum status find_tensor(const char *file, size_t size, struct array_view *tensor,
                               struct error *err)
{
    struct tensor_search search = {file, tensor, 0, false};

    if (starts_with(file, NPY_MAGIC))
        return npy_parse(file, size, "is the file whole?", tensor, err);
    if (safetensors_parse(file, size, consider, &search, err) != OK)
        return fail(err, ERR_INVALID, "neither .npy nor sound safetensors: %s", err->message);
    if (!search.named && search.floats != 1)
        return fail(err, ERR_INVALID, "it has %zu float tensors, and none is named \"tokens\"",
                    search.floats);
    return OK;
}

/* Copies the tensor to newly allocated f32 *values, and sets *tokens to its number of rows. Refuses
 * rows that are not d_model wide, an empty tensor, and a value that is not finite. The caller frees
 * *values, whatever the result. */
static enum status convert(const struct array_view *tensor, size_t d_model, float **values,
                           size_t *tokens, struct error *err)
{
    const struct shape *shape = &tensor->shape;
    size_t count = shape_values(shape), width = shape->rank ? shape->lengths[shape->rank - 1] : 1;

    if (width != d_model)
        return fail(err, ERR_INVALID,
                    "its shape is (%s): tokens of %zu values, but the model takes %zu",
                    shape_text(shape).text, width, d_model);
    if (count == 0)
        return fail(err, ERR_INVALID, "it holds no tokens");
    if (!(*values = calloc(count, sizeof **values)))
        return fail(err, ERR_MEMORY, "no memory for %zu values", count);

    for (size_t i = 0; i < count; i++) {
        (*values)[i] = (float)view_value(tensor, i);
        if (!isfinite((*values)[i]))
            return fail(err, ERR_INVALID, "value %s is %g, which is not finite in f32",
                        shape_place(shape, i).text, view_value(tensor, i));
    }
    *tokens = count / d_model;
    return OK;
}

enum status replay_read(const char *path, size_t d_model, float **values, size_t *tokens,
                        struct error *err)
{
    struct array_view tensor = {0};
    char *file;
    size_t size;

    *values = NULL;
    TRY(file_read(path, usable_memory("").bytes / 4, &file, &size, err));
    enum status status = find_tensor(file, size, &tensor, err);
    if (status == OK)
        status = convert(&tensor, d_model, values, tokens, err);
    free(file);
    return status == OK ? OK : fail(err, status, "%s: %s", path, err->message);
}
