#include "experts/checkpoint/locate.h"

#include <string.h>

#include "base/text.h"
#include "wire/shape.h"

enum { MXFP4_BLOCK = 32, NIBBLES_IN_WORD = 8 };

/* The search for one matrix. Its "companions" are the tensors whose names are the wanted name plus
 * a suffix, such as "_scale". */
struct matrix_search {
    struct catalog *catalog;
    const struct model_config *config;
    struct wanted wanted;
    struct error *err;
};

/* The shape of a tensor that has rows x cols entries for each matrix, stacked and transposed as the
 * wanted matrix is. */
static struct shape grid_shape(const struct wanted *w, size_t rows, size_t cols)
{
    struct shape shape = {0};

    if (w->stack)
        shape.lengths[shape.rank++] = w->stack;
    shape.lengths[shape.rank++] = w->transposed ? cols : rows;
    shape.lengths[shape.rank++] = w->transposed ? rows : cols;
    return shape;
}

/* Whether a tensor has this shape. If the ranks differ, axes of length 1 are ignored, because
 * writers differ on whether a vector is [n] or [1, n]. */
static bool has_shape(const struct tensor *t, struct shape shape)
{
    size_t i = 0, j = 0;

    if (t->rank > MAX_TENSOR_RANK)
        return false;
    if (t->rank == shape.rank)
        return memcmp(t->shape, shape.lengths, t->rank * sizeof(size_t)) == 0;
    for (;; i++, j++) {
        while (i < t->rank && t->shape[i] == 1)
            i++;
        while (j < shape.rank && shape.lengths[j] == 1)
            j++;
        if (i == t->rank || j == shape.rank)
            return i == t->rank && j == shape.rank;
        if (t->shape[i] != shape.lengths[j])
            return false;
    }
}

/* Fails, showing both shapes, unless the tensor has this shape. */
static enum status expect_shape(const struct tensor *t, struct shape shape, struct error *err)
{
    struct shape found = {min_size(t->rank, MAX_TENSOR_RANK), {0}};

    if (has_shape(t, shape))
        return OK;
    memcpy(found.lengths, t->shape, sizeof t->shape);
    return fail(err, ERR_INVALID,
                "%s: tensor %s has shape [%s%s], but the config calls for [%s]; is the config "
                "the one that came with these weights?",
                t->file->path, t->name, shape_text(&found).text,
                t->rank > found.rank ? ", ..." : "", shape_text(&shape).text);
}

static bool has_type(const struct tensor *t, const char *type_name)
{
    return strcmp(t->type_name, type_name) == 0;
}

static bool is_float(const struct tensor *t)
{
    return t->storage == STORAGE_F32 || t->storage == STORAGE_F16 || t->storage == STORAGE_BF16;
}

/* Always fails, saying that moed does not read the tensor's type, and what to use instead. */
static enum status refuse_type(const struct tensor *t, struct error *err)
{
    if (has_type(t, "U32"))
        return fail(err, ERR_INVALID,
                    "%s: tensor %s is packed in U32, as MLX quantizes, which moed does not read; "
                    "use the original release, a GGUF, or `mlx_lm.convert --dequantize`",
                    t->file->path, t->name);
    return fail(err, ERR_INVALID,
                "%s: tensor %s is stored as %s, which moed does not read; use a release in one of "
                "the storage types that docs/formats.md lists",
                t->file->path, t->name, t->type_name);
}

/* The view of the wanted matrix within a tensor whose shape has been checked. The matrix has this
 * many rows of this type. Its bytes are divided evenly among the rows, which skips padding. */
static struct view view_of(const struct tensor *t, const struct wanted *w, enum storage type,
                           size_t rows)
{
    size_t bytes = t->bytes / max_size(w->stack, 1), cell = storage_types[type].block_bytes;

    return (struct view){
        .path = t->file->path,
        .name = t->name,
        .fd = t->file->fd,
        .type = type,
        .offset = t->offset + w->at * bytes,
        .row_stride = w->transposed ? cell : bytes / rows,
        .cell_stride = w->transposed ? cell * rows : 0,
    };
}

static bool has_companion(const struct matrix_search *s, const char *suffix)
{
    return catalog_has(s->catalog, name_join(s->wanted.name, suffix).text);
}

/* Finds the tensor whose name is the wanted name plus suffix, and marks it as used. */
static enum status use_companion(const struct matrix_search *s, const char *suffix,
                                 const struct tensor **t)
{
    return catalog_use(s->catalog, name_join(s->wanted.name, suffix).text, t, s->err);
}

/* The shape of a tensor that has one value for each scale block of the wanted matrix. */
static struct shape scales_shape(const struct wanted *w, struct scale_block block)
{
    return grid_shape(w, divide_up(w->rows, block.rows), divide_up(w->cols, block.cols));
}

/* Gives m its scales, from the companion with this suffix, and the size of its scale blocks. The
 * size is the first that fits the companion's shape: the whole matrix, one row, or one of the
 * candidates. It cannot be computed from the shape, because blocks at the edges may be partial. */
static enum status add_scales(const struct matrix_search *s, const char *suffix,
                              const struct scale_block *candidates, size_t candidate_count,
                              struct stored *m)
{
    const struct wanted *w = &s->wanted;
    const struct tensor *t;
    struct scale_block block = {w->rows, w->cols};

    TRY(use_companion(s, suffix, &t));
    bool exponents = has_type(t, "U8") || has_type(t, "F8_E8M0");
    if (!exponents && (!is_float(t) || m->values.type == STORAGE_E2M1))
        return refuse_type(t, s->err);

    if (!has_shape(t, scales_shape(w, block)))
        block.rows = 1;
    for (size_t i = candidate_count; i > 0 && !has_shape(t, scales_shape(w, block)); i--)
        block = candidates[i - 1];
    TRY(expect_shape(t, scales_shape(w, block), s->err));

    m->scales =
        view_of(t, w, exponents ? STORAGE_E8M0 : t->storage, divide_up(w->rows, block.rows));
    m->block_rows = block.rows;
    m->block_cols = block.cols;
    return OK;
}

/* add_scales, with the scale blocks that the config names as the candidates. */
static enum status add_stated_scales(const struct matrix_search *s, const char *suffix,
                                     struct stored *m)
{
    return add_scales(s, suffix, s->config->scale_blocks, s->config->scale_block_count, m);
}

/* Locates a matrix stored under its own name: floats, GGUF blocks, or FP8 with its scales. */
static enum status locate_plain(const struct matrix_search *s, struct stored *m)
{
    const struct wanted *w = &s->wanted;
    const struct tensor *t;

    TRY(use_companion(s, "", &t));
    bool fp8 = has_type(t, "F8_E4M3") && t->storage == STORAGE_COUNT; /* GGUF's needs no scales */
    if (!fp8 && (t->storage == STORAGE_COUNT || !storage_types[t->storage].decode))
        return refuse_type(t, s->err);
    TRY(expect_shape(t, grid_shape(w, w->rows, w->cols), s->err));
    m->values = view_of(t, w, fp8 ? STORAGE_E4M3 : t->storage, w->rows);
    if (fp8)
        return add_stated_scales(s, has_companion(s, "_scale") ? "_scale" : "_scale_inv", m);
    if (!is_float(t) && (w->transposed || w->cols % storage_types[t->storage].block_values))
        return refuse_type(t, s->err);
    return OK;
}

/* Locates an MXFP4 matrix and its scales. t holds two 4-bit codes in each byte. With block_axis,
 * each block of 32 codes has an axis of its own, as in gpt-oss; compressed-tensors has no such
 * axis. */
static enum status locate_mxfp4(const struct matrix_search *s, const struct tensor *t,
                                bool block_axis, struct stored *m)
{
    const struct wanted *w = &s->wanted;
    size_t blocks = divide_up(w->cols, MXFP4_BLOCK);
    struct shape shape = grid_shape(w, w->rows, block_axis ? blocks : divide_up(w->cols, 2));

    if (block_axis)
        shape.lengths[shape.rank++] = MXFP4_BLOCK / 2;
    if (!has_type(t, "U8"))
        return refuse_type(t, s->err);
    TRY(expect_shape(t, shape, s->err));
    m->values = view_of(t, w, STORAGE_E2M1, w->rows);
    return add_scales(s, block_axis ? "_scales" : "_scale", &(struct scale_block){1, MXFP4_BLOCK},
                      1, m);
}

/* Locates a compressed-tensors int4 matrix, with its scales and any zero points. t packs 8 codes of
 * a row into each 32-bit word. A word of zero points covers 8 rows instead. */
static enum status locate_int4(const struct matrix_search *s, const struct tensor *t,
                               struct stored *m)
{
    const struct wanted *w = &s->wanted;

    if (!has_type(t, "I32"))
        return refuse_type(t, s->err);
    if (has_shape(t, grid_shape(w, w->rows, divide_up(w->cols, sizeof(int32_t)))) &&
        w->cols > NIBBLES_IN_WORD)
        return fail(s->err, ERR_INVALID,
                    "%s: tensor %s is packed int8, which moed does not read; use an int4, FP8 or "
                    "GGUF release",
                    t->file->path, t->name);
    TRY(expect_shape(t, grid_shape(w, w->rows, divide_up(w->cols, NIBBLES_IN_WORD)), s->err));
    m->values = view_of(t, w, STORAGE_INT4, w->rows);
    TRY(add_stated_scales(s, "_scale", m));
    if (!has_companion(s, "_zero_point"))
        return OK;

    struct scale_block word = {NIBBLES_IN_WORD, m->block_cols};
    TRY(use_companion(s, "_zero_point", &t));
    if (!has_type(t, "I32"))
        return refuse_type(t, s->err);
    TRY(expect_shape(t, scales_shape(w, word), s->err));
    m->zeros = view_of(t, w, STORAGE_INT4, divide_up(w->rows, word.rows));
    return OK;
}

enum status locate_matrix(struct catalog *c, const struct model_config *config,
                          const struct wanted *w, struct stored *matrix, struct error *err)
{
    struct matrix_search s = {c, config, *w, err};
    bool blocks = has_companion(&s, "_blocks");
    const struct tensor *t;

    *matrix = (struct stored){.rows = w->rows, .cols = w->cols};
    if (ends_with(w->name, "_proj.weight")) /* a Linear is never transposed, even if stacked */
        s.wanted.transposed = false;
    if (!blocks && !has_companion(&s, "_packed"))
        return locate_plain(&s, matrix);

    s.wanted.transposed = false; /* packing always runs along the inputs */
    TRY(use_companion(&s, blocks ? "_blocks" : "_packed", &t));
    return blocks || has_type(t, "U8") ? locate_mxfp4(&s, t, blocks, matrix)
                                       : locate_int4(&s, t, matrix);
}

enum status locate_vector(struct catalog *c, const struct wanted *w, struct stored *vector,
                          struct error *err)
{
    const struct tensor *t;

    TRY(catalog_use(c, w->name, &t, err));
    if (!is_float(t))
        return refuse_type(t, err);
    TRY(expect_shape(t, grid_shape(w, 1, w->cols), err));
    *vector = (struct stored){.rows = 1, .cols = w->cols, .values = view_of(t, w, t->storage, 1)};
    return OK;
}

enum status locate_table(struct catalog *c, const char *name, size_t cols, struct stored *table,
                         struct error *err)
{
    const struct wanted unstacked = {0};
    const struct tensor *t;

    TRY(catalog_use(c, name, &t, err));
    if (!has_type(t, "I32") && !has_type(t, "I64"))
        return refuse_type(t, err);
    size_t rows = min_size(max_size(t->shape[0], 1), MAX_VOCAB_SIZE);
    TRY(expect_shape(t, grid_shape(&unstacked, rows, cols), err));
    *table = (struct stored){
        .rows = rows,
        .cols = cols,
        .values = view_of(t, &unstacked, has_type(t, "I32") ? STORAGE_I32 : STORAGE_I64, rows)};
    return OK;
}

/* Narrows a view to every other row, starting at row first. */
static void take_alternate_rows(struct view *view, unsigned first)
{
    view->offset += first * view->row_stride;
    view->row_stride *= 2;
}

enum status take_half(struct stored *matrix, unsigned half, bool interleaved, struct error *err)
{
    matrix->rows /= 2;
    if (!interleaved) {
        matrix->first_row = half * matrix->rows;
        matrix->values.offset += matrix->first_row * matrix->values.row_stride;
        return OK;
    }
    take_alternate_rows(&matrix->values, half);
    if (matrix->zeros.name || (matrix->block_rows > 1 && matrix->block_rows % 2))
        return fail(err, ERR_INVALID, "%s: moed cannot separate the gate and up rows of tensor %s",
                    matrix->values.path, matrix->values.name);
    if (matrix->block_rows == 1)
        take_alternate_rows(&matrix->scales, half);
    else
        matrix->block_rows /= 2;
    return OK;
}
