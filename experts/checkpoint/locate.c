#include "experts/checkpoint/locate.h"

#include <string.h>

#include "base/text.h"
#include "wire/shape.h"

enum { MXFP4_BLOCK = 32, NVFP4_BLOCK = 16, WORD_BITS = 32 };

/* The search for one matrix. Its "companions" are the tensors whose names are the wanted name plus
 * a suffix, such as "_scale". A suffix that begins with a dot takes the place of ".weight". */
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

/* Whether the tensor is F32, F16 or BF16. FP8 does not count. */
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

/* The wanted name plus suffix. A suffix that begins with a dot takes the place of ".weight". */
static struct name companion_name(const struct matrix_search *s, const char *suffix)
{
    return suffix[0] == '.' ? sibling_name(s->wanted.name, suffix + 1)
                            : name_join(s->wanted.name, suffix);
}

static bool has_companion(const struct matrix_search *s, const char *suffix)
{
    return catalog_has(s->catalog, companion_name(s, suffix).text);
}

/* Finds the tensor whose name is the wanted name plus suffix, and marks it as used. */
static enum status use_companion(const struct matrix_search *s, const char *suffix,
                                 const struct tensor **t)
{
    return catalog_use(s->catalog, companion_name(s, suffix).text, t, s->err);
}

/* Like use_companion, but fails unless the companion has this type and this shape. */
static enum status use_typed(const struct matrix_search *s, const char *suffix,
                             const char *type_name, struct shape shape, const struct tensor **t)
{
    TRY(use_companion(s, suffix, t));
    return has_type(*t, type_name) ? expect_shape(*t, shape, s->err) : refuse_type(*t, s->err);
}

/* The shape of a tensor that has one value for each scale block of the wanted matrix. */
static struct shape scales_shape(const struct wanted *w, struct scale_block block)
{
    return grid_shape(w, divide_up(w->rows, block.rows), divide_up(w->cols, block.cols));
}

/* Gives m its scales, from the companion with this suffix, and the size of its scale blocks. The
 * size is the first that fits the companion's shape: the whole matrix, one row, or one of the
 * candidates. It cannot be computed from the shape, because blocks at the edges may be partial. The
 * scales are floats, or E8M0 exponents, which MXFP4 requires. Fails for another type, or if no size
 * fits. */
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

/* The suffix of an FP8 or FP4 matrix's scales: "_scale" or ".scale" if there is such a companion,
 * and otherwise "_scale_inv". */
static const char *scales_suffix(const struct matrix_search *s)
{
    return has_companion(s, "_scale")   ? "_scale"
           : has_companion(s, ".scale") ? ".scale"
                                        : "_scale_inv";
}

/* Locates an MXFP4 matrix and its scales. t holds two 4-bit codes in each byte. With block_axis,
 * each block of 32 codes has an axis of its own, as in gpt-oss; other writers have no such axis. */
static enum status locate_mxfp4(const struct matrix_search *s, const struct tensor *t,
                                bool block_axis, struct stored *m)
{
    const struct wanted *w = &s->wanted;
    size_t blocks = divide_up(w->cols, MXFP4_BLOCK);
    struct shape shape = grid_shape(w, w->rows, block_axis ? blocks : divide_up(w->cols, 2));

    if (block_axis)
        shape.lengths[shape.rank++] = MXFP4_BLOCK / 2;
    TRY(expect_shape(t, shape, s->err));
    m->values = view_of(t, w, STORAGE_E2M1, w->rows);
    return add_scales(s, block_axis ? "_scales" : scales_suffix(s),
                      &(struct scale_block){1, MXFP4_BLOCK}, 1, m);
}

/* Locates an NVFP4 matrix: its 4-bit codes, two in each byte of t, an FP8 scale for every 16 codes,
 * and a scale for the whole matrix. ModelOpt's scale for the whole matrix is a factor, and that of
 * compressed-tensors is a divisor. Stacked matrices may share one. */
static enum status locate_nvfp4(const struct matrix_search *s, const struct tensor *t,
                                struct stored *m)
{
    struct wanted w = s->wanted;

    TRY(expect_shape(t, grid_shape(&w, w.rows, divide_up(w.cols, 2)), s->err));
    m->values = view_of(t, &w, STORAGE_NVFP4_CODES, w.rows);
    m->block_rows = 1;
    m->block_cols = NVFP4_BLOCK;
    TRY(use_typed(s, "_scale", "F8_E4M3", scales_shape(&w, (struct scale_block){1, NVFP4_BLOCK}),
                  &t));
    m->scales = view_of(t, &w, STORAGE_E4M3, w.rows);

    m->matrix_scale_divides = has_companion(s, "_global_scale");
    TRY(use_companion(s, m->matrix_scale_divides ? "_global_scale" : "_scale_2", &t));
    if (!is_float(t))
        return refuse_type(t, s->err);
    if (has_shape(t, (struct shape){0}))
        w.stack = w.at = 0;
    TRY(expect_shape(t, grid_shape(&w, 1, 1), s->err));
    m->matrix_scale = view_of(t, &w, t->storage, 1);
    return OK;
}

/* Gives an integer matrix the zero points in the companion with this suffix. They must be packed
 * into I32 words, each with the zero points of several rows. */
static enum status add_zeros(const struct matrix_search *s, const char *suffix, struct stored *m)
{
    const struct scale_block word = {WORD_BITS / stored_code_bits(m), m->block_cols};
    const struct tensor *t;

    TRY(use_typed(s, suffix, "I32", scales_shape(&s->wanted, word), &t));
    m->zeros = view_of(t, &s->wanted, STORAGE_I32, divide_up(m->rows, word.rows));
    return OK;
}

/* Gives an integer matrix the group of each input, if it has a companion with this suffix. The
 * matrix then counts as reordered, unless the config says that its inputs are in order. */
static enum status add_groups(const struct matrix_search *s, const char *suffix, struct stored *m)
{
    struct wanted w = s->wanted;
    const struct tensor *t;

    if (!has_companion(s, suffix))
        return OK;
    w.transposed = false;
    TRY(use_typed(s, suffix, "I32", grid_shape(&w, 1, w.cols), &t));
    m->groups = view_of(t, &w, STORAGE_I32, 1);
    m->reordered = !s->config->in_order;
    m->packing = PACKING_INPUTS;
    return OK;
}

/* Gives m its values from t, whose 32-bit words hold consecutive codes of a row. t's shape tells
 * whether they have 4 bits or 8. */
static enum status add_words_of_inputs(const struct matrix_search *s, const struct tensor *t,
                                       struct stored *m)
{
    const struct wanted *w = &s->wanted;
    const struct shape nibbles = grid_shape(w, w->rows, divide_up(w->cols, WORD_BITS / 4));
    const struct shape bytes = grid_shape(w, w->rows, divide_up(w->cols, WORD_BITS / 8));
    const bool has_bytes = has_shape(t, bytes) && !has_shape(t, nibbles);

    if (!has_type(t, "I32"))
        return refuse_type(t, s->err);
    TRY(expect_shape(t, has_bytes ? bytes : nibbles, s->err));
    m->values = view_of(t, w, STORAGE_I32, w->rows);
    m->values.type = has_bytes ? STORAGE_UINT8 : STORAGE_INT4;
    return OK;
}

/* Locates a matrix of 4-bit or 8-bit integers that compressed-tensors has packed into t, with its
 * scales, and with its zero points and g_idx if it has them. */
static enum status locate_packed_integers(const struct matrix_search *s, const struct tensor *t,
                                          struct stored *m)
{
    TRY(add_words_of_inputs(s, t, m));
    TRY(add_stated_scales(s, "_scale", m));
    if (has_companion(s, "_zero_point"))
        TRY(add_zeros(s, "_zero_point", m));
    return add_groups(s, "_g_idx", m);
}

/* Locates a GPTQ or AWQ matrix, with its scales, its zero points and any g_idx of GPTQ's. Fails if
 * the config does not say which of the two it is. All its tensors are [inputs][outputs], so s must
 * be transposed. */
static enum status locate_qweight(const struct matrix_search *s, struct stored *m)
{
    const enum qweight_layout layout = s->config->qweight_layout;
    const struct wanted *w = &s->wanted;
    const struct tensor *t;

    TRY(use_companion(s, ".qweight", &t));
    if (layout == QWEIGHT_UNSTATED)
        return fail(
            s->err, ERR_INVALID,
            "%s: tensor %s is GPTQ's or AWQ's, but config.json does not say which; give it a "
            "quantization_config with the settings of quantize_config.json and a quant_method",
            t->file->path, t->name);
    if (layout == QWEIGHT_AWQ) {
        size_t words = divide_up(w->rows, WORD_BITS / 4);
        TRY(use_typed(s, ".qweight", "I32", grid_shape(w, words, w->cols), &t));
        m->values = view_of(t, w, STORAGE_I32, words);
        m->values.type = STORAGE_INT4;
    } else {
        TRY(add_words_of_inputs(s, t, m));
    }
    m->packing = layout == QWEIGHT_AWQ ? PACKING_OUTPUTS : PACKING_INPUTS;
    m->zero_offset = layout == QWEIGHT_GPTQ;
    TRY(add_stated_scales(s, ".scales", m));
    TRY(add_zeros(s, ".qzeros", m));
    return layout == QWEIGHT_AWQ ? OK : add_groups(s, ".g_idx", m);
}

/* Whether t is U8 and has a companion with a scale for the whole matrix, as only NVFP4 has. */
static bool is_nvfp4(const struct matrix_search *s, const struct tensor *t)
{
    return has_type(t, "U8") && (has_companion(s, "_scale_2") || has_companion(s, "_global_scale"));
}

/* Locates a matrix that a safetensors file holds under its own name as I8 or U8: NVFP4, int8, or
 * MXFP4 as DeepSeek-V4 has it. Its scales are located too, and bytes without scales are refused. */
static enum status locate_bytes(struct matrix_search s, const struct tensor *t, struct stored *m)
{
    const struct wanted *w = &s.wanted;

    if (has_type(t, "I8") && has_shape(t, grid_shape(w, w->rows, w->cols))) {
        m->values = view_of(t, w, STORAGE_INT8, w->rows);
        return add_stated_scales(&s, "_scale", m);
    }
    s.wanted.transposed = false; /* packing always runs along the inputs */
    if (is_nvfp4(&s, t))
        return locate_nvfp4(&s, t, m);
    return has_companion(&s, scales_suffix(&s)) ? locate_mxfp4(&s, t, false, m)
                                                : refuse_type(t, s.err);
}

/* Locates a matrix stored under its own name: floats, a GGUF's blocks, or FP8 or bytes with their
 * scales. Fails for another shape, or a type that moed does not read. */
static enum status locate_plain(const struct matrix_search *s, struct stored *m)
{
    const struct wanted *w = &s->wanted;
    const struct tensor *t;

    TRY(use_companion(s, "", &t));
    if ((has_type(t, "I8") || has_type(t, "U8")) && t->bytes) /* a GGUF's I8 has no known length */
        return locate_bytes(*s, t, m);
    bool fp8 = has_type(t, "F8_E4M3") && t->storage == STORAGE_COUNT; /* GGUF's needs no scales */
    if (!fp8 && (t->storage == STORAGE_COUNT || !storage_types[t->storage].decode))
        return refuse_type(t, s->err);
    TRY(expect_shape(t, grid_shape(w, w->rows, w->cols), s->err));
    m->values = view_of(t, w, fp8 ? STORAGE_E4M3 : t->storage, w->rows);
    if (fp8)
        return add_stated_scales(s, scales_suffix(s), m);
    if (!is_float(t) && (w->transposed || w->cols % storage_types[t->storage].block_values))
        return refuse_type(t, s->err);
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
    if (has_companion(&s, ".qweight")) {
        s.wanted.transposed = true;
        return locate_qweight(&s, matrix);
    }
    if (!blocks && !has_companion(&s, "_packed"))
        return locate_plain(&s, matrix);

    s.wanted.transposed = false; /* packing always runs along the inputs */
    TRY(use_companion(&s, blocks ? "_blocks" : "_packed", &t));
    if (is_nvfp4(&s, t))
        return locate_nvfp4(&s, t, matrix);
    if (has_type(t, "U8"))
        return locate_mxfp4(&s, t, blocks, matrix);
    return blocks ? refuse_type(t, err) : locate_packed_integers(&s, t, matrix);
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
    const size_t rows_in_cell = matrix->packing == PACKING_OUTPUTS ? WORD_BITS / 4 : 1;
    const bool rows_are_tied =
        matrix->zeros.name || (matrix->block_rows > 1 && matrix->block_rows % 2);

    matrix->rows /= 2;
    if (interleaved ? rows_are_tied : matrix->rows % rows_in_cell != 0)
        return fail(err, ERR_INVALID, "%s: moed cannot separate the gate and up rows of tensor %s",
                    matrix->values.path, matrix->values.name);
    if (!interleaved) {
        matrix->first_row = half * matrix->rows;
        matrix->values.offset += matrix->first_row / rows_in_cell * matrix->values.row_stride;
        return OK;
    }
    take_alternate_rows(&matrix->values, half);
    if (matrix->block_rows == 1)
        take_alternate_rows(&matrix->scales, half);
    else
        matrix->block_rows /= 2;
    return OK;
}
