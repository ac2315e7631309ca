#include "load/replay.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/resources.h"
#include "base/text.h"
#include "wire/npy.h"

/* One kind of states in a file: the tokens, or the router's tokens. A view with no data is absent.
 */
struct file_states {
    const char *name;
    struct array_view whole;   /* one array for all the layers */
    struct array_view *layers; /* or else an array for each of target->layers */
};

/* What a file holds. */
struct file_arrays {
    const struct target *target;
    const char *bytes;
    struct file_states tokens, router_tokens;
    struct array_view token_ids;
    bool names_layers; /* whether any tensor is a layer's, under test or not */

    struct array_view other; /* the latest float tensor of another name */
    size_t other_count;
};

/* If name is "layers.N.KEY", sets *index to N and returns KEY. Otherwise returns NULL. */
static const char *key_in_layer(const char *name, unsigned long *index)
{
    static const char prefix[] = "layers.";
    char *end;

    if (!starts_with(name, prefix))
        return NULL;
    *index = strtoul(name + strlen(prefix), &end, 10);
    return end > name + strlen(prefix) && *end == '.' ? end + 1 : NULL;
}

/* A safetensors_visit that files each tensor in a struct file_arrays, by its name. */
static enum status sort_tensor(void *context, const struct safetensor *tensor, struct error *err)
{
    struct file_arrays *file = context;
    struct array_view view = view_of_safetensor(file->bytes, tensor);
    unsigned long index = 0;
    const char *layer_key = key_in_layer(tensor->name, &index);
    const char *key = layer_key ? layer_key : tensor->name;
    struct file_states *kind = strcmp(key, file->tokens.name) == 0          ? &file->tokens
                               : strcmp(key, file->router_tokens.name) == 0 ? &file->router_tokens
                                                                            : NULL;

    (void)err;
    if (!dtype_is_float(tensor->dtype)) {
        if (strcmp(tensor->name, "token_ids") == 0 &&
            (tensor->dtype == DTYPE_I32 || tensor->dtype == DTYPE_I64))
            file->token_ids = view;
    } else if (!kind) {
        file->other = view;
        file->other_count++;
    } else if (!layer_key) {
        kind->whole = view;
    } else {
        file->names_layers = true;
        for (size_t i = 0; i < file->target->layer_count; i++)
            if (file->target->layers[i].index == index)
                kind->layers[i] = view;
    }
    return OK;
}

/* Finds the arrays in a file's bytes. Fails if it is not clear which hold the tokens. */
static enum status find_arrays(struct file_arrays *file, size_t size, struct error *err)
{
    if (starts_with(file->bytes, NPY_MAGIC))
        return npy_parse(file->bytes, size, "is the file whole?", &file->tokens.whole, err);
    if (safetensors_parse(file->bytes, size, sort_tensor, file, err) != OK)
        return fail(err, ERR_INVALID, "neither .npy nor sound safetensors: %s", err->message);
    if (file->names_layers && (file->tokens.whole.data || file->router_tokens.whole.data))
        return fail(err, ERR_INVALID,
                    "it has states both for single layers (\"layers.N.tokens\") and for all "
                    "(\"tokens\"); keep one kind");
    if (file->names_layers || file->tokens.whole.data)
        return OK;
    if (file->other_count != 1)
        return fail(err, ERR_INVALID,
                    "it has %zu float tensors, and none is named \"tokens\" or \"layers.N.tokens\"",
                    file->other_count);
    file->tokens.whole = file->other;
    return OK;
}

/* Sets *rows to the number of tokens in an array. Fails unless it has some, d_model wide. */
static enum status count_rows(const struct array_view *view, size_t d_model, size_t *rows,
                              struct error *err)
{
    const struct shape *shape = &view->shape;
    size_t width = shape->rank ? shape->lengths[shape->rank - 1] : 0;

    if (width != d_model)
        return fail(err, ERR_INVALID,
                    "its shape is (%s): tokens of %zu values, but the model takes %zu",
                    shape_text(shape).text, width, d_model);
    *rows = shape->rank ? shape_product(shape, shape->rank - 1) : 0;
    return *rows ? OK : fail(err, ERR_INVALID, "it holds no tokens");
}

/* Sets *layers to the number of layers that one array holds states for, or to 1 if it is the same
 * states for all. A batch of sequences has the rank of a stack of layers, so an array of that rank
 * is refused unless its length is a number of layers, or the model has only one layer. */
static enum status count_layers(const struct target *target, const struct shape *shape,
                                size_t *layers, struct error *err)
{
    size_t first = 0;

    while (first + 2 < shape->rank && shape->lengths[first] == 1)
        first++;
    *layers = first + 2 < shape->rank && target->model_layers > 1 ? shape->lengths[first] : 1;
    if (*layers == 1 || *layers == target->model_layers || *layers == target->layer_count)
        return OK;
    return fail(
        err, ERR_INVALID,
        "its shape is (%s), which reads as the states of %zu layers, but the model has %zu, "
        "with %zu under test; if it is a batch of sequences, reshape it to (%zu, %zu)",
        shape_text(shape).text, *layers, target->model_layers, target->layer_count,
        shape_values(shape) / target->d_model, target->d_model);
}

static enum status allocate(float **values, size_t count, struct error *err)
{
    *values = calloc(count, sizeof **values);
    return *values ? OK : fail(err, ERR_MEMORY, "no memory for %zu values", count);
}

/* Converts a file's one array of tokens, and of the router's tokens if it has any, and points each
 * layer's states at its share. */
static enum status read_whole(struct file_arrays *file, struct hidden_states *states,
                              struct error *err)
{
    const struct target *target = file->target;
    struct array_view *tokens = &file->tokens.whole, *router_tokens = &file->router_tokens.whole;
    size_t rows, layers;

    TRY(count_rows(tokens, target->d_model, &rows, err));
    TRY(count_layers(target, &tokens->shape, &layers, err));
    states->token_count = rows / layers;
    states->same_in_layers = layers == 1;

    tokens->name = "value ";
    TRY(allocate(&states->values, rows * target->d_model, err));
    TRY(view_to_f32(tokens, states->values, NULL, err));
    if (router_tokens->data) {
        if (!same_shape(tokens->shape, router_tokens->shape))
            return fail(err, ERR_INVALID,
                        "its router_tokens have the shape (%s), and its tokens (%s)",
                        shape_text(&router_tokens->shape).text, shape_text(&tokens->shape).text);
        router_tokens->name = file->router_tokens.name;
        TRY(allocate(&states->router_values, rows * target->d_model, err));
        TRY(view_to_f32(router_tokens, states->router_values, NULL, err));
    }

    for (size_t i = 0; i < target->layer_count; i++) {
        size_t nth = layers == target->model_layers ? target->layers[i].position : i % layers;
        size_t offset = nth * states->token_count * target->d_model;
        states->layers[i].tokens = states->values + offset;
        states->layers[i].router_tokens =
            router_tokens->data ? states->router_values + offset : NULL;
    }
    return OK;
}

/* Converts the tensor of one kind that the file has for target->layers[i] into that layer's share
 * of *values, and points *converted at it. The first tensor sets the number of tokens, and the
 * first of a kind allocates *values. */
static enum status read_layer(const struct target *target, const struct file_states *kind, size_t i,
                              size_t *token_count, float **values, const float **converted,
                              struct error *err)
{
    struct array_view view = kind->layers[i];
    char name[64];
    size_t rows;

    snprintf(name, sizeof name, "layers.%u.%s", target->layers[i].index, kind->name);
    view.name = name;
    if (!view.data)
        return fail(err, ERR_INVALID, "it has no \"%s\", which layer %u needs", name,
                    target->layers[i].index);
    if (count_rows(&view, target->d_model, &rows, err) != OK)
        return fail(err, ERR_INVALID, "%s: %s", name, err->message);
    if (*token_count && rows != *token_count)
        return fail(err, ERR_INVALID, "%s has %zu tokens, but layers.%u.tokens has %zu", name, rows,
                    target->layers[0].index, *token_count);
    *token_count = rows;

    if (!*values)
        TRY(allocate(values, target->layer_count * rows * target->d_model, err));
    float *share = *values + i * rows * target->d_model;
    *converted = share;
    return view_to_f32(&view, share, NULL, err);
}

/* Converts the tensors that a file has for each layer under test. */
static enum status read_layers(const struct file_arrays *file, struct hidden_states *states,
                               struct error *err)
{
    const struct target *target = file->target;

    for (size_t i = 0; i < target->layer_count; i++) {
        struct layer_states *layer = &states->layers[i];
        TRY(read_layer(target, &file->tokens, i, &states->token_count, &states->values,
                       &layer->tokens, err));
        if (target->layers[i].router_input == ROUTER_NEEDS_TOKENS)
            TRY(read_layer(target, &file->router_tokens, i, &states->token_count,
                           &states->router_values, &layer->router_tokens, err));
    }
    return OK;
}

/* Copies the file's token ids. There must be one for each token, and all in the vocabulary. */
static enum status read_token_ids(const struct file_arrays *file, struct hidden_states *states,
                                  struct error *err)
{
    size_t count = shape_values(&file->token_ids.shape), vocab_size = file->target->vocab_size;

    if (count != states->token_count)
        return fail(err, ERR_INVALID, "it has %zu token_ids for %zu tokens", count,
                    states->token_count);
    if (!(states->token_ids = calloc(count, sizeof *states->token_ids)))
        return fail(err, ERR_MEMORY, "no memory for %zu token ids", count);
    for (size_t t = 0; t < count; t++) {
        double id = view_value(&file->token_ids, t);
        if (id < 0 || id >= (double)vocab_size)
            return fail(err, ERR_INVALID, "token id %zu is %.0f, but the vocabulary has %zu", t, id,
                        vocab_size);
        states->token_ids[t] = (int32_t)id;
    }
    return OK;
}

/* Fills the states from a file's bytes, and checks that every router has what it needs. */
static enum status read_states(struct file_arrays *file, size_t size, struct hidden_states *states,
                               struct error *err)
{
    const struct target *target = file->target;

    if (!file->tokens.layers || !file->router_tokens.layers)
        return fail(err, ERR_MEMORY, "out of memory");
    TRY(find_arrays(file, size, err));
    TRY(file->names_layers ? read_layers(file, states, err) : read_whole(file, states, err));
    if (target->vocab_size && file->token_ids.data)
        TRY(read_token_ids(file, states, err));

    for (size_t i = 0; i < target->layer_count; i++) {
        enum router_input needs = target->layers[i].router_input;
        if (needs == ROUTER_NEEDS_IDS ? !states->token_ids
                                      : needs && !states->layers[i].router_tokens)
            return fail(err, ERR_INVALID,
                        "it has no \"%s\", which layer %u routes by; moed-capture "
                        "saves them",
                        needs == ROUTER_NEEDS_IDS ? "token_ids" : "router_tokens",
                        target->layers[i].index);
    }
    return OK;
}

enum status replay_read(const char *path, const struct target *target, struct hidden_states *states,
                        struct error *err)
{
    char *bytes;
    size_t size;

    TRY(file_read(path, usable_memory("").bytes / 4, &bytes, &size, err));
    struct file_arrays file = {
        .target = target,
        .bytes = bytes,
        .tokens = {"tokens", .layers = calloc(target->layer_count, sizeof(struct array_view))},
        .router_tokens = {"router_tokens",
                          .layers = calloc(target->layer_count, sizeof(struct array_view))},
    };
    enum status status = read_states(&file, size, states, err);
    free(file.tokens.layers);
    free(file.router_tokens.layers);
    free(bytes);
    return status == OK ? OK : fail(err, status, "%s: %s", path, err->message);
}
