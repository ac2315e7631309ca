/* tensors.c - the part of moed.h that takes weights from memory. */
#include <ctype.h>
#include <stdlib.h>

#include "base/pages.h"
#include "experts/api/handles.h"
#include "experts/load/fingerprint.h"

/* Packing ------------------------------------------------------------------------------------ */

/* The GGUF storage type with this name, in upper or lower case; STORAGE_COUNT if the name is NULL,
 * or is no type that moed reads. */
static enum storage storage_of(const char *type)
{
    char name[16] = "";

    for (size_t i = 0; type && type[i] && i + 1 < sizeof name; i++)
        name[i] = (char)toupper((unsigned char)type[i]);
    return storage_named(name);
}

/* Checks a tensor's type and shape, and describes its first matrix for the loader. */
static enum status describe_tensor(const struct moed_tensor *tensor, struct stored *first,
                                   struct error *err)
{
    const char *name = tensor->name ? tensor->name : "(unnamed)";
    const enum storage type = storage_of(tensor->type);

    if (type == STORAGE_COUNT)
        return fail(err, ERR_INVALID, "tensor %s is stored as %s, which moed does not read", name,
                    tensor->type ? tensor->type : "no type");
    if (tensor->count < 1 || tensor->count > MOED_MAX_EXPERTS || tensor->rows < 1 ||
        tensor->rows > MOED_MAX_WIDTH || tensor->cols < 1 || tensor->cols > MOED_MAX_WIDTH)
        return fail(err, ERR_TOO_LARGE,
                    "tensor %s has shape [%zu, %zu, %zu]; moed takes 1 to %d matrices, of 1 to %d "
                    "rows and columns",
                    name, tensor->count, tensor->rows, tensor->cols, MOED_MAX_EXPERTS,
                    MOED_MAX_WIDTH);
    if (tensor->cols % storage_types[type].block_values)
        return fail(err, ERR_INVALID, "tensor %s has rows of %zu values, but %s has blocks of %u",
                    name, tensor->cols, tensor->type, storage_types[type].block_values);

    *first = (struct stored){.rows = tensor->rows, .cols = tensor->cols};
    first->values = (struct view){.path = "in memory",
                                  .name = name,
                                  .type = type,
                                  .row_stride = storage_bytes(type, tensor->cols),
                                  .memory = tensor->data};
    return OK;
}

/* Describes a tensor's matrix n, given the description of its first. */
static struct stored nth_matrix(const struct moed_tensor *tensor, struct stored first, size_t n)
{
    first.values.offset =
        n * (tensor->stride ? tensor->stride : first.rows * first.values.row_stride);
    return first;
}

uint64_t moed_fingerprint(const struct moed_tensor *tensor)
{
    uint64_t hash = FINGERPRINT_START;
    struct stored first;
    struct error ignored;

    if (!tensor->data || describe_tensor(tensor, &first, &ignored) != OK)
        return 0;
    for (size_t n = 0; n < tensor->count; n++) {
        struct stored matrix = nth_matrix(tensor, first, n);
        if (fingerprint_add(&hash, &matrix, &ignored) != OK)
            return 0;
    }
    return hash;
}

size_t moed_packed_bytes(const struct moed_tensor *tensor, const char *isa_cap)
{
    const struct isa *isa;
    struct stored first;
    struct error ignored;
    struct placement placement;
    struct layout layout = {.placements = &placement};

    if (isa_choose(isa_cap, &isa, &ignored) != OK ||
        describe_tensor(tensor, &first, &ignored) != OK)
        return 0;
    struct matrix shape = model_matrix_shape(&first, MOED_WEIGHTS_STORED, isa);
    layout_add_matrix(&layout, &first, &shape);
    layout.bytes *= tensor->count;
    layout.bf12_bytes *= tensor->count;
    return layout_block_bytes(&layout);
}

/* Lays out the tensor's matrices in one block of memory, packs them there, and makes m a ready
 * layer of them. The block is packing.memory, which must be aligned, or else a new one that m owns.
 * sources and placements each have room for all the matrices, and sources[0] describes the
 * first. */
static enum status pack(const struct moed_tensor *tensor, struct moed_packing packing,
                        struct stored *sources, struct placement *placements,
                        struct moed_matrices *m, struct error *err)
{
    struct layout layout = {.placements = placements};
    const struct isa *isa;

    TRY(isa_choose(packing.isa, &isa, err));
    TRY(choose_threads(&packing.threads, err));
    if (!tensor->data || (uintptr_t)packing.memory % CACHE_LINE)
        return fail(err, ERR_USAGE,
                    "packing needs a tensor's data, and memory aligned to 64 bytes");
    for (size_t n = 0; n < tensor->count; n++) {
        sources[n] = nth_matrix(tensor, sources[0], n);
        m->experts[n].up.matrix = model_matrix_shape(sources, MOED_WEIGHTS_STORED, isa);
        layout_add_matrix(&layout, &sources[n], &m->experts[n].up.matrix);
        placements[n].has_halves = packing.gate_and_up && tensor->rows % (2 * PANEL_ROWS) == 0;
    }

    m->block_bytes = layout_block_bytes(&layout);
    if (!packing.memory && !(packing.memory = m->own_block = pages_alloc(m->block_bytes)))
        return fail(err, ERR_MEMORY, "cannot allocate %zu bytes for tensor %s", m->block_bytes,
                    sources->values.name);
    m->layer = (struct layer){.d_model = tensor->cols,
                              .rule = {.experts = (unsigned)tensor->count, .top_k = 1},
                              .experts = m->experts};
    m->handle = (struct moed_layer){&m->layer, layer_demands(&m->layer, 1, isa), .ready = true,
                                    .from_memory = true};
    TRY(share_block(&layout, packing.memory, packing.no_numa ? 1 : packing.threads, &m->sharing,
                    err));
    return loader_fill(&layout, packing.memory, packing.threads, NULL, NULL, err);
}

int moed_pack(const struct moed_tensor *tensor, const struct moed_packing *packing,
              struct moed_matrices **matrices, char *error)
{
    struct error *err = as_error(error);
    struct stored first;

    *matrices = NULL;
    TRY(describe_tensor(tensor, &first, err));
    struct stored *sources = calloc(tensor->count, sizeof *sources);
    struct placement *placements = calloc(tensor->count, sizeof *placements);
    struct moed_matrices *m = calloc(1, sizeof *m + tensor->count * sizeof *m->experts);
    enum status status;

    if (sources && placements && m) {
        sources[0] = first;
        status = pack(tensor, packing ? *packing : (struct moed_packing){0}, sources, placements, m,
                      err);
    } else {
        status = fail(err, ERR_MEMORY, "out of memory");
    }
    free(sources);
    free(placements);
    if (status == OK)
        *matrices = m;
    else
        moed_matrices_destroy(m);
    return status;
}

struct moed_numa moed_matrices_numa(const struct moed_matrices *matrices)
{
    return matrices->sharing.numa;
}

void moed_matrices_destroy(struct moed_matrices *matrices)
{
    if (!matrices)
        return;
    pages_free(matrices->own_block, matrices->block_bytes);
    free(matrices->sharing.shares);
    free(matrices);
}

/* Layers ------------------------------------------------------------------------------------- */

/* One allocation: this, then the experts, and then their copies. */
struct made_layer {
    struct moed_layer handle; /* first, so that each pointer is the other */
    struct layer layer;
    struct expert experts[];
};

/* Where the next projection's copies go. */
struct copies {
    struct share *shares;
    float *floats; /* biases and scales */
};

/* The rows of some matrices that one projection takes. */
struct rows {
    size_t first, count;
};

/* Expert 0's matrix, whose shape all the projection's matrices have. */
static const struct matrix *first_matrix(const struct moed_linear *linear)
{
    return &linear->matrices->experts->up.matrix;
}

/* Which rows of its matrices a projection takes: all, or none if it has no matrices. If gate and up
 * share theirs, gate takes the first half and up the second. */
static struct rows rows_of(const struct moed_linear *linears, enum moed_projection p)
{
    size_t rows = linears[p].matrices ? first_matrix(&linears[p])->rows : 0;

    if (p == MOED_DOWN || linears[MOED_GATE].matrices != linears[MOED_UP].matrices)
        return (struct rows){0, rows};
    return (struct rows){p == MOED_UP ? rows / 2 : 0, rows / 2};
}

/* Checks that the matrices can form a layer: up and down are there, gate and up match down in
 * number and have its shape transposed, and all are packed for one instruction set. Matrices that
 * gate and up share must split into whole panels. */
static enum status check_shapes(const struct moed_linear *linears, struct error *err)
{
    const struct moed_matrices *up = linears[MOED_UP].matrices, *down = linears[MOED_DOWN].matrices;

    if (!up || !down)
        return fail(err, ERR_USAGE, "a layer needs up and down matrices");
    const struct matrix *shape = first_matrix(&linears[MOED_DOWN]);
    if (linears[MOED_GATE].matrices == up &&
        first_matrix(&linears[MOED_UP])->rows % (2 * PANEL_ROWS))
        return fail(err, ERR_USAGE,
                    "matrices that hold both gate and up need a multiple of %d rows",
                    2 * PANEL_ROWS);
    for (enum moed_projection p = MOED_GATE; p <= MOED_UP; p++) {
        const struct moed_matrices *m = linears[p].matrices;
        if (m && (m->layer.rule.experts != down->layer.rule.experts ||
                  rows_of(linears, p).count != shape->cols || m->layer.d_model != shape->rows))
            return fail(err, ERR_USAGE, "down is [%u, %zu, %zu], so %s must be [%u, %zu, %zu]",
                        down->layer.rule.experts, shape->rows, shape->cols,
                        p == MOED_GATE ? "gate" : "up", down->layer.rule.experts, shape->cols,
                        shape->rows);
        if (m && m->handle.demands.isa != down->handle.demands.isa)
            return fail(err, ERR_USAGE,
                        "a layer's matrices must be packed for one instruction set");
    }
    return OK;
}

/* The floats that one expert's copies of a projection's bias and scale take. A bias is padded to
 * whole panels. */
static size_t floats_copied(const struct moed_linear *linear, struct rows rows)
{
    return (linear->biases ? round_up(rows.count, PANEL_ROWS) : 0) + (linear->scales != NULL);
}

/* The entries that one expert's own list of a projection's shares may take. */
static size_t shares_copied(const struct moed_linear *linear)
{
    return linear->matrices ? first_matrix(linear)->share_count : 0;
}

/* One expert's projection. It borrows the matrix's rows, and puts its list of shares, its scale and
 * its bias in copies. */
static struct projection projection_of(const struct moed_linear *linear, struct rows rows,
                                       size_t expert, struct copies copies)
{
    const struct matrix *whole = &linear->matrices->experts[expert].up.matrix;
    struct projection projection = {
        .matrix = matrix_slice(whole, rows.first / PANEL_ROWS, rows.count, copies.shares)};

    if (linear->scales) {
        *copies.floats = linear->scales[expert];
        projection.scale = copies.floats++;
    }
    if (linear->biases)
        projection.bias = memcpy(copies.floats, linear->biases + expert * whole->rows + rows.first,
                                 rows.count * sizeof(float));
    return projection;
}

int moed_layer_create(const struct moed_linear projections[MOED_PROJECTION_COUNT],
                      struct moed_layer **layer, char *error)
{
    *layer = NULL;
    TRY(check_shapes(projections, as_error(error)));
    const struct moed_matrices *down = projections[MOED_DOWN].matrices;
    const unsigned count = down->layer.rule.experts;
    size_t shares = 0, floats = 0;

    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
        shares += shares_copied(&projections[p]);
        floats += floats_copied(&projections[p], rows_of(projections, p));
    }
    struct made_layer *made =
        calloc(1, sizeof *made + count * (sizeof *made->experts + shares * sizeof(struct share) +
                                          floats * sizeof(float)));
    if (!made)
        return fail(as_error(error), ERR_MEMORY, "out of memory");

    struct copies copies = {.shares = (void *)(made->experts + count)};
    copies.floats = (void *)(copies.shares + count * shares);
    for (size_t e = 0; e < count; e++) {
        struct projection *to[] = {&made->experts[e].gate, &made->experts[e].up,
                                   &made->experts[e].down};
        for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
            if (projections[p].matrices)
                *to[p] = projection_of(&projections[p], rows_of(projections, p), e, copies);
            copies.shares += shares_copied(&projections[p]);
            copies.floats += floats_copied(&projections[p], rows_of(projections, p));
        }
    }
    made->layer = (struct layer){.d_model = down->experts->up.matrix.rows,
                                 .rule = {.experts = count, .top_k = 1},
                                 .experts = made->experts};
    made->handle = (struct moed_layer){
        .layer = &made->layer,
        .demands = layer_demands(&made->layer, 1, down->handle.demands.isa),
        .experts_only = "a layer that is made from matrices has no router and no activation",
        .ready = true,
        .from_memory = true,
    };
    *layer = &made->handle;
    return OK;
}

void moed_layer_destroy(struct moed_layer *layer)
{
    free(layer);
}
