/* Planning and loading, from checkpoints put together in memory. */
#include "base/half.h"
#include "experts/load/model.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/support/test.h"

enum { EXPERTS = 3, D_MODEL = 288, D_HIDDEN = 203, AREA = D_MODEL * D_HIDDEN };

/* One layer, and the file that holds it. */
static struct stored_expert experts[EXPERTS];
static struct stored_layer layer;
static const struct checkpoint checkpoint = {
    .d_model = D_MODEL, .layers = &layer, .layer_count = 1};
static int fd;
static struct error err;

/* Exact in bf16, and different in each tensor. */
static float weight(const char *name, size_t r, size_t c)
{
    return (float)((int)((name[0] + 3 * name[1] + r * 131 + c * 17 + r * c) % 251) - 125) / 256;
}

static void put(uint64_t offset, const void *bytes, size_t size)
{
    assert_int_equal(pwrite(fd, bytes, size, (off_t)offset), size);
}

/* Appends a bf16 tensor to the file. */
static struct stored add(const char *name, size_t rows, size_t cols, bool transposed, float size)
{
    static uint16_t halves[AREA];
    struct view view = {"model.bin", name, fd,  STORAGE_BF16, lseek(fd, 0, SEEK_END),
                        2 * cols,    0,    NULL};

    for (size_t r = 0; r < rows; r++)
        for (size_t c = 0; c < cols; c++)
            halves[transposed ? c * rows + r : r * cols + c] =
                f32_to_bf16(weight(name, r, c) * size);
    put(view.offset, halves, rows * cols * 2);
    if (transposed) {
        view.row_stride = 2;
        view.cell_stride = 2 * rows;
    }
    return (struct stored){.rows = rows, .cols = cols, .values = view};
}

static int make_layer(void **state)
{
    static const char names[EXPERTS][4][3] = {
        {"g0", "u0", "d0", "b0"}, {"g1", "u1", "d1", "b1"}, {"g2", "u2", "d2", "b2"}};

    (void)state;
    fd = memfd_create("model", 0);
    layer = (struct stored_layer){.index = 5, .rule.experts = EXPERTS, .experts = experts};
    layer.router.matrix = add("router", EXPERTS, D_MODEL, false, 1);
    layer.selection_bias = add("selection", 1, EXPERTS, false, 1);
    for (size_t e = 0; e < EXPERTS; e++)
        experts[e] = (struct stored_expert){
            .gate.matrix = add(names[e][0], D_HIDDEN, D_MODEL, false, 1),
            .up.matrix = add(names[e][1], D_HIDDEN, D_MODEL, true, 1),
            .down.matrix = add(names[e][2], D_MODEL, D_HIDDEN, false, 1),
            .up.bias = add(names[e][3], 1, D_HIDDEN, false, 1),
        };
    return 0;
}

static int close_layer(void **state)
{
    (void)state;
    return close(fd);
}

static struct model *plan(enum moed_weights weights)
{
    struct model *model;

    assert_int_equal(model_plan(&checkpoint, weights, isa_available(0), &model, &err), OK);
    return model;
}

static struct model *load(enum moed_weights weights, unsigned threads)
{
    struct model *model = plan(weights);

    assert_int_equal(model_load(model, threads, NULL, NULL, &err), OK);
    return model;
}

static void assert_refused(enum moed_weights weights, const char *message)
{
    struct model *model = plan(weights);

    assert_int_equal(model_load(model, 4, NULL, NULL, &err), ERR_INVALID);
    err.message[strlen(message)] = '\0';
    assert_string_equal(err.message, message);
    model_destroy(model);
}

/* Reads each weight from where format.h says that it lies. */
static void assert_holds(const struct matrix *m, const char *name, enum format_id format)
{
    size_t size = formats[format].bits / 8, per_word = 4 / size;

    assert_int_equal(m->format, format);
    for (size_t r = 0; r < round_up(m->rows, PANEL_ROWS); r++) {
        for (size_t c = 0; c < round_up(m->cols, STEP); c++) {
            const uint8_t *words = matrix_panel(m, r / PANEL_ROWS) + c / per_word * WORD_PLANE;
            float value = 0; /* a bf16 is its upper half */

            memcpy((char *)(&value + 1) - size, words + r % PANEL_ROWS * 4 + c % per_word * size,
                   size);
            assert_true(value == (r < m->rows && c < m->cols ? weight(name, r, c) : 0));
        }
    }
}

static void every_tensor_reaches_its_place(void **state)
{
    (void)state;
    for (enum moed_weights weights = MOED_WEIGHTS_STORED; weights <= MOED_WEIGHTS_BF16; weights++) {
        enum format_id format = weights == MOED_WEIGHTS_F32 ? FORMAT_F32 : FORMAT_BF16;
        struct model *model = load(weights, 3);
        const struct layer *loaded = model_layer(model, 5);

        assert_null(model_layer(model, 0));
        assert_string_equal(loaded->format, formats[format].name);
        assert_holds(&loaded->router.matrix, "router", FORMAT_BF16);
        assert_true(loaded->selection_bias[2] == weight("selection", 0, 2));
        assert_int_equal(loaded->shared.up.matrix.rows, 0);
        for (size_t e = 0; e < EXPERTS; e++) {
            const struct expert *expert = &loaded->experts[e];

            assert_holds(&expert->gate.matrix, experts[e].gate.matrix.values.name, format);
            assert_holds(&expert->up.matrix, experts[e].up.matrix.values.name, format);
            assert_holds(&expert->down.matrix, experts[e].down.matrix.values.name, format);
            assert_null(expert->gate.bias);
            for (size_t r = 0; r < round_up(D_HIDDEN, PANEL_ROWS); r++)
                assert_true(expert->up.bias[r] ==
                            (r < D_HIDDEN ? weight(experts[e].up.bias.values.name, 0, r) : 0));
        }
        model_destroy(model);
    }
}

static void threads_change_no_byte(void **state)
{
    (void)state;
    for (size_t e = 0; e < EXPERTS; e++) {
        experts[e].down.matrix.deviation = 0.02F;
        experts[e].down.matrix.seed = e;
    }
    for (enum moed_weights weights = MOED_WEIGHTS_Q8; weights <= MOED_WEIGHTS_Q4; weights++) {
        struct model *one = load(weights, 1), *many = load(weights, 40);
        const struct expert *loaded = one->layers[0].experts;

        assert_memory_equal(one->block, many->block, one->layout.bytes);
        assert_memory_not_equal(loaded[0].down.matrix.panels, loaded[1].down.matrix.panels, 1024);
        model_destroy(one);
        model_destroy(many);
    }
}

static void formats_mix_and_asked_ones_stay(void **state)
{
    /* Quantizing these small codes anew would choose a finer scale. */
    uint8_t block[34] = {0x00, 0x3c, 1, 2, 3};
    struct stored q8 = {D_HIDDEN, D_MODEL, experts[0].gate.matrix.values, .seed = 0};

    (void)state;
    q8.values.type = storage_named("Q8_0");
    q8.values.row_stride = D_MODEL / 32 * sizeof block;
    for (size_t i = 0; i < AREA / 32; i++)
        put(q8.values.offset + i * sizeof block, block, sizeof block);
    for (size_t e = 0; e < EXPERTS; e++)
        experts[e].gate.matrix = q8;

    struct model *stored = load(MOED_WEIGHTS_STORED, 2), *asked = load(MOED_WEIGHTS_Q8, 2);
    const struct matrix *gate = &stored->layers[0].experts[0].gate.matrix;
    assert_string_equal(stored->layers[0].format, "q8_0+bf16");
    assert_string_equal(asked->layers[0].format, "q8_0");
    assert_memory_equal(gate->panels, asked->layers[0].experts[0].gate.matrix.panels,
                        matrix_bytes(gate));
    model_destroy(stored);
    model_destroy(asked);

    put(q8.values.offset + 100 * sizeof block, &(uint16_t){0x7c00}, 2);
    assert_refused(MOED_WEIGHTS_STORED,
                   "model.bin: tensor g0 holds a value that is NaN or infinite");
    assert_refused(MOED_WEIGHTS_F32, "model.bin: tensor g0 holds a value that is NaN or infinite");
}

static void hash_start(uint64_t *hash, const struct stored *matrix)
{
    uint8_t bytes[256];

    assert_int_equal(pread(fd, bytes, sizeof bytes, (off_t)matrix->values.offset), sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++)
        *hash = (*hash ^ bytes[i]) * 1099511628211U;
}

static void the_fingerprint_is_as_defined(void **state)
{
    uint64_t hash = 14695981039346656037U;

    (void)state;
    layer.shared.gate.matrix = add("fused", D_HIDDEN, D_MODEL, false, 1);
    layer.shared.up.matrix = add("fused", D_HIDDEN, D_MODEL, false, 1);
    layer.shared.down.matrix = add("shared", D_MODEL, D_HIDDEN, false, 1);
    hash_start(&hash, &layer.router.matrix);
    for (size_t e = 0; e < EXPERTS; e++) {
        hash_start(&hash, &experts[e].gate.matrix);
        hash_start(&hash, &experts[e].up.matrix);
        hash_start(&hash, &experts[e].down.matrix);
    }
    hash_start(&hash, &layer.shared.gate.matrix);
    hash_start(&hash, &layer.shared.down.matrix);
    for (enum moed_weights weights = 0; weights < MOED_WEIGHTS_COUNT; weights++) {
        struct model *model = load(weights, 2);

        assert_int_equal(strlen(model->layers[0].fingerprint), 16);
        assert_int_equal(strtoull(model->layers[0].fingerprint, NULL, 16), hash);
        model_destroy(model);
    }
}

static void the_first_damage_is_named(void **state)
{
    const uint16_t nan = 0x7fc0, infinity = 0xff80;

    (void)state;
    assert_int_equal(ftruncate(fd, (off_t)experts[2].down.matrix.values.offset + 999), 0);
    assert_refused(MOED_WEIGHTS_STORED, "model.bin: the file ends inside tensor ");

    put(experts[1].down.matrix.values.offset + 2 * (AREA - 1), &nan, 2);
    for (enum moed_weights weights = 0; weights < MOED_WEIGHTS_COUNT; weights++)
        assert_refused(weights, "model.bin: tensor d1 holds a value that is NaN or infinite");

    put(experts[0].up.bias.values.offset, &infinity, 2);
    assert_refused(MOED_WEIGHTS_STORED,
                   "model.bin: tensor b0 holds a value that is NaN or infinite");

    struct stored *gate = &experts[0].gate.matrix;
    gate->scales = add("scales", 1, 1, false, INFINITY).values;
    gate->values.type = STORAGE_INT4;
    gate->block_rows = D_HIDDEN;
    gate->block_cols = D_MODEL;
    assert_refused(MOED_WEIGHTS_STORED, "model.bin: tensor scales holds a value that is NaN");
}

static void weights_beyond_a_format_are_refused(void **state)
{
    (void)state;
    experts[1].down.matrix = add("huge", D_MODEL, D_HIDDEN, false, 0x1p21F);
    model_destroy(load(MOED_WEIGHTS_Q8, 2));
    assert_refused(MOED_WEIGHTS_Q4, "model.bin: tensor huge has weights too large for q4_0");

    experts[0].down.matrix = experts[1].down.matrix = add("tiny", D_MODEL, D_HIDDEN, false, 1e-9F);
    model_destroy(load(MOED_WEIGHTS_Q8, 2)); /* dead experts, beside a live one */
    experts[2].down.matrix = experts[0].down.matrix;
    assert_refused(MOED_WEIGHTS_Q8, "model.bin: tensor tiny has weights too small for q8_0");

    struct stored *gate = &experts[0].gate.matrix;
    put(gate->values.offset, &(float){0x1.fffp127F}, 4);
    gate->values.type = STORAGE_F32;
    gate->values.row_stride = 0;
    assert_refused(MOED_WEIGHTS_BF16, "model.bin: tensor g0 has weights too large for bf16");
}

struct progress_log {
    pthread_t thread;
    size_t done, patience;
    bool confused;
};

static bool listen_to_load(void *context, size_t bytes_done)
{
    struct progress_log *l = context;

    l->confused |= !pthread_equal(l->thread, pthread_self()) || bytes_done < l->done;
    l->done = bytes_done;
    return bytes_done <= l->patience;
}

static void progress_is_heard_and_can_cancel(void **state)
{
    struct progress_log patient = {pthread_self(), .patience = SIZE_MAX}, hasty = {.patience = 0};
    struct model *whole = plan(MOED_WEIGHTS_Q4), *cut = plan(MOED_WEIGHTS_Q4);

    (void)state;
    assert_int_equal(model_load(whole, 4, listen_to_load, &patient, &err), OK);
    assert_false(patient.confused);
    assert_int_equal(patient.done, whole->layout.bytes);

    assert_int_equal(model_load(cut, 1, listen_to_load, &hasty, &err), ERR_CANCELLED);
    assert_in_range(hasty.done, 1, cut->layout.bytes / 2);
    model_destroy(whole);
    model_destroy(cut);
}

#define LAYER_TEST(test) cmocka_unit_test_setup_teardown(test, make_layer, close_layer)

int main(void)
{
    const struct CMUnitTest tests[] = {
        LAYER_TEST(every_tensor_reaches_its_place),
        LAYER_TEST(threads_change_no_byte),
        LAYER_TEST(formats_mix_and_asked_ones_stay),
        LAYER_TEST(the_fingerprint_is_as_defined),
        LAYER_TEST(the_first_damage_is_named),
        LAYER_TEST(weights_beyond_a_format_are_refused),
        LAYER_TEST(progress_is_heard_and_can_cancel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
