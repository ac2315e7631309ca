/* The whole way from a model's config to offsets in its file, and on through loading to a batch.
 *
 * An input that starts with "GGUF" is the header of a GGUF file. Any other input is a config.json,
 * a line "%", and a line "NAME DTYPE DIMENSION..." for each tensor of a safetensors file. The
 * fuzzer lays those tensors out itself, so that a changed shape still makes a valid file.
 */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "experts/api/handles.h"
#include "tests/fuzz/harness.h"

enum { DATA_BYTES = 1 << 18, MOST_WEIGHT_BYTES = 1 << 22, MAX_TENSORS = 256 };

/* The weights. These bytes make a small finite number in every type. */
static uint8_t filler[DATA_BYTES];

static char folder[] = "/tmp/moed-fuzz-XXXXXX";

/* Where each tensor of the safetensors file lies, counted from the end of its header. */
static struct tensor_range {
    char name[128];
    size_t begin, end;
} extents[MAX_TENSORS];
static size_t extent_count, header_bytes;

static const char *in_folder(const char *file)
{
    static char path[64];

    snprintf(path, sizeof path, "%s/%s", folder, file);
    return path;
}

static void remove_files(void)
{
    unlink(in_folder("config.json"));
    unlink(in_folder("model.safetensors"));
    unlink(in_folder("model.gguf"));
}

static void remove_folder(void)
{
    remove_files();
    rmdir(folder);
}

static void append(const char *file, const void *bytes, size_t size)
{
    FILE *out = fopen(in_folder(file), "ab");

    require(out && fwrite(bytes, 1, size, out) == size && fclose(out) == 0);
}

/* Adds a line's tensor to the header, unless it is malformed or does not fit DATA_BYTES. Returns
 * where the next tensor begins. */
static size_t add_tensor(json_t *header, const char *line, size_t begin)
{
    struct tensor_range *extent = &extents[extent_count];
    json_auto_t *shape = json_array();
    char dtype[16], *end;
    int used;

    if (sscanf(line, "%127s %15s%n", extent->name, dtype, &used) != 2 ||
        json_object_get(header, extent->name))
        return begin;
    double bytes = ends_with(dtype, "64")   ? 8
                   : ends_with(dtype, "32") ? 4
                   : ends_with(dtype, "16") ? 2
                                            : 1;
    for (line += used; json_array_size(shape) < MAX_RANK; line = end) {
        uint32_t dimension = (uint32_t)strtoul(line, &end, 10);
        if (end == line)
            break;
        json_array_append_new(shape, json_integer(dimension));
        bytes *= dimension;
    }
    if (bytes > (double)(DATA_BYTES - begin))
        return begin;
    extent->begin = begin;
    extent->end = begin + (size_t)bytes;
    json_t *entry = json_pack("{ss sO s[II]}", "dtype", dtype, "shape", shape, "data_offsets",
                              (json_int_t)begin, (json_int_t)extent->end);
    if (json_object_set_new(header, extent->name, entry) != 0)
        return begin;
    return extents[extent_count++].end;
}

static void write_folder(const uint8_t *data, size_t size)
{
    char *text = strndup((const char *)data, size), *lines = strstr(text, "\n%\n");
    json_auto_t *header = json_object();
    size_t data_bytes = 0;

    append("config.json", text, lines ? (size_t)(lines - text) : strlen(text));
    for (char *line; extent_count < MAX_TENSORS && (line = strsep(&lines, "\n"));)
        data_bytes = add_tensor(header, line, data_bytes);

    char *json = json_dumps(header, JSON_COMPACT);
    const uint64_t length = strlen(json);
    header_bytes = sizeof length + length;
    append("model.safetensors", &length, sizeof length);
    append("model.safetensors", json, length);
    append("model.safetensors", filler, data_bytes);
    free(json);
    free(text);
}

/* An array of rows by cols values must lie inside the very tensor that its view names. */
static void check_view(const struct view *view, size_t rows, size_t cols)
{
    const struct storage_type *type = &storage_types[view->type];
    const struct tensor_range *extent = extents;

    if (!view->name || !rows)
        return;
    while (extent < extents + extent_count && strcmp(extent->name, view->name) != 0)
        extent++;
    require(extent < extents + extent_count);

    const size_t blocks = divide_up(cols, type->block_values);
    const size_t spacing = view->cell_stride ? view->cell_stride : type->block_bytes;
    const size_t last = view->offset + (rows - 1) * view->row_stride + (blocks - 1) * spacing;
    require(view->offset >= header_bytes + extent->begin);
    require(last + type->block_bytes <= header_bytes + extent->end);
}

static void check_offsets(const struct layout *layout)
{
    for (size_t i = 0; i < layout->count; i++) {
        const struct stored *s = layout->placements[i].from;
        check_view(&s->values, s->rows, s->cols);
        if (s->scales.name)
            check_view(&s->scales, divide_up(s->first_row + s->rows, s->block_rows),
                       divide_up(s->cols, s->block_cols));
    }
}

/* Loading may refuse the values, but it may not run off the end of the file. */
static void load_and_run(struct moed_model *model)
{
    static float weights[MOED_MAX_EXPERTS];
    static int32_t experts[MOED_MAX_EXPERTS];
    const struct moed_model_info *info = moed_describe(model);
    struct moed_workspace *workspace;
    char error[MOED_ERROR_BYTES];
    int status = moed_load(model, 1, NULL, NULL, error);

    require(status == MOED_OK || (status == MOED_ERR_INVALID && !strstr(error, "file ends")));
    if (status != MOED_OK)
        return;
    float *x = calloc(info->d_model, sizeof *x);
    require(moed_workspace_create(model, 1, 1, &workspace, error) == MOED_OK);
    for (size_t i = 0; i < info->layer_count; i++) {
        struct moed_span span = {
            .tokens = 1, .x = x, .y = x, .experts = experts, .weights = weights};
        status = moed_run(workspace, info->layers[i].handle, &span, 1, error);
        require(status == MOED_OK || status == MOED_ERR_OVERFLOW || info->layers[i].experts_only);
    }
    moed_workspace_destroy(workspace);
    free(x);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const bool is_gguf = size >= 4 && memcmp(data, "GGUF", 4) == 0;
    struct moed_model *model;
    char error[MOED_ERROR_BYTES];

    if (!*filler) {
        memset(filler, 0x3c, sizeof filler);
        require(mkdtemp(folder) && atexit(remove_folder) == 0);
    }
    remove_files();
    extent_count = 0;
    if (is_gguf) {
        append("model.gguf", data, size);
        append("model.gguf", filler, sizeof filler);
    } else {
        write_folder(data, size);
    }

    const struct moed_options options = {.model = is_gguf ? in_folder("model.gguf") : folder};
    int status = moed_open(&options, &model, error);
    require(status != MOED_ERR_SYSTEM && status != MOED_ERR_MEMORY);
    fprintf(stderr, "OPEN %d %s\n", status, status ? error : "");
    if (status != MOED_OK)
        return 0;
    if (!is_gguf)
        check_offsets(&model->model->layout);
    if (moed_describe(model)->weight_bytes <= MOST_WEIGHT_BYTES)
        load_and_run(model);
    moed_close(model);
    return 0;
}
