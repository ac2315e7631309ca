/* Quantized safetensors: what is refused while they load, and what their fixtures do not reach. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "experts/moed.h"
#include "experts/storage/scan.h"
#include "tests/support/bodies.h"
#include "tests/support/memory.h"
#include "tests/support/scratch.h"
#include "tests/support/synthetic.h"
#include "tests/support/test.h"

#define QWEN    "model.layers.0.mlp.experts.1.up_proj."
#define MIXTRAL "model.layers.0.block_sparse_moe.experts.1.w2."
#define PHI     "model.layers.0.mlp.down_proj."

/* Opens and loads the scratch folder. Returns NULL, with the reason in error, if that fails. */
static struct moed_model *load(enum moed_weights weights, char *error)
{
    const struct moed_options options = {.model = scratch_path(""), .weights = weights};
    struct moed_model *model;

    assert_int_equal(moed_open(&options, &model, error), MOED_OK);
    if (moed_load(model, 2, NULL, NULL, error) == MOED_OK)
        return model;
    moed_close(model);
    return NULL;
}

static void assert_load_fails(const char *text)
{
    char error[MOED_ERROR_BYTES];

    for (enum moed_weights weights = MOED_WEIGHTS_STORED; weights <= MOED_WEIGHTS_F32; weights++) {
        assert_null(load(weights, error));
        assert_holds(error, text);
    }
}

static void damage_is_refused_by_the_tensors_name(UNUSED void **state)
{
    static const struct {
        const char *fixture, *tensor;
        size_t size; /* of the value, which replaces the tensor's last */
        uint32_t bits;
        const char *says;
    } cases[] = {
        {"nvfp4-modelopt", QWEN "weight_scale", 1, 0x7f, "weight_scale holds a scale that is NaN"},
        {"nvfp4-modelopt", QWEN "weight_scale", 1, 0x90,
         "weight_scale holds a scale that is NaN or negative"},
        {"nvfp4-modelopt", QWEN "weight_scale_2", 4, 0x7fc00000, "weight_scale_2 is nan"},
        {"nvfp4-packed", PHI "weight_global_scale", 4, 0, "weight_global_scale is 0"},
        {"nvfp4-packed", PHI "weight_global_scale", 4, 0x7f800000, "weight_global_scale is inf"},
        {"awq", QWEN "scales", 2, 0x7c00, "up_proj.scales holds a value that is NaN or infinite"},
        {"gptq8", MIXTRAL "scales", 2, 0x7e00, "w2.scales holds a value that is NaN"},
        {"int8-rows", MIXTRAL "weight_scale", 2, 0x7f80, "weight_scale holds a value that is NaN"},
        {"gptq4-reordered", QWEN "g_idx", 4, 2,
         "g_idx holds 2, but the groups are numbered 0 to 1"},
        {"gptq4-reordered", QWEN "g_idx", 4, UINT32_MAX, "g_idx holds -1"},
        {"gptq4", QWEN "g_idx", 4, 0, "g_idx puts too many inputs in group 0"},
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        size_t size;

        scratch_copy_fixture(cases[i].fixture);
        char *file = scratch_read("model.safetensors", &size);
        struct piece tensor = piece_of(file, size, cases[i].tensor);
        memcpy((char *)tensor.data + tensor.size - cases[i].size, &cases[i].bits, cases[i].size);
        scratch_write("model.safetensors", file, size);
        free(file);
        assert_load_fails(cases[i].says);
    }
}

static void an_order_that_the_config_denies_is_refused(UNUSED void **state)
{
    scratch_copy_fixture("gptq4-reordered");
    scratch_replace("config.json", "\"desc_act\": true", "\"desc_act\": false");
    assert_load_fails("g_idx reorders the inputs, but the config's desc_act is false");
}

/* An expert's output is right by its fixture, so its three projections must add up to the same. */
static void check_projections(enum moed_weights weights, int32_t expert, float tolerance)
{
    enum { WIDTH = 64 };
    char error[MOED_ERROR_BYTES];
    float *x = random_floats(1, WIDTH), gate[WIDTH], up[WIDTH], down[WIDTH], whole[WIDTH];
    struct moed_workspace *workspace;

    scratch_copy_fixture("gptq8-mixed");
    struct moed_model *model = load(weights, error);
    const struct moed_layer *layer = moed_find_layer(model, 0)->handle;
    struct moed_span spans[] = {
        {MOED_EXPERTS, 1, 1, x, whole, .experts = &expert},
        {MOED_PROJECT, 1, 1, x, gate, &expert, .projection = MOED_GATE},
        {MOED_PROJECT, 1, 1, x, up, &expert, .projection = MOED_UP},
        {MOED_PROJECT, 1, 1, up, down, &expert, .projection = MOED_DOWN},
    };

    assert_int_equal(moed_workspace_create(model, 2, 0, &workspace, error), MOED_OK);
    assert_int_equal(moed_run(workspace, layer, spans, 3, error), MOED_OK);
    for (size_t i = 0; i < WIDTH; i++)
        up[i] *= gate[i] / (1 + expf(-gate[i]));
    assert_int_equal(moed_run(workspace, layer, spans + 3, 1, error), MOED_OK);
    for (size_t i = 0; i < WIDTH; i++)
        assert_true(fabsf(down[i] - whole[i]) < tolerance * (1 + fabsf(whole[i])));
    moed_workspace_destroy(workspace);
    moed_close(model);
    free(x);
}

/* The fixture's matrices are reordered int8, but for a few in bf16. */
static void a_projection_follows_each_experts_own_order_and_format(UNUSED void **state)
{
    for (int32_t expert = 0; expert < 3; expert++) {
        check_projections(MOED_WEIGHTS_F32, expert, 1e-5F);
        check_projections(MOED_WEIGHTS_STORED, expert, 1e-2F);
    }
}

/* The fixtures' rows are shorter than one of a scan's runs. These take three, the last in part. */
enum { LONG_ROWS = 40, LONG_COLS = 584, LONG_GROUP = 64 };

struct long_matrix {
    uint8_t codes[LONG_ROWS][LONG_COLS]; /* in the order in which they are to be loaded */
    uint32_t words[LONG_ROWS * LONG_COLS / 4];
    int32_t groups[LONG_COLS];
    float scales[LONG_ROWS][LONG_COLS / LONG_GROUP + 1];
    unsigned bits;
    size_t compared;
};

/* Sets the code in the file's row r and column c, as GPTQ or AWQ lays it out. */
static void put_code(struct long_matrix *m, enum packing packing, size_t r, size_t c, uint32_t code)
{
    static const unsigned awq_places[] = {0, 4, 1, 5, 2, 6, 3, 7};
    const size_t per_word = 32 / m->bits;

    if (packing == PACKING_OUTPUTS)
        m->words[c * LONG_ROWS / 8 + r / 8] |= code << 4 * awq_places[r % 8];
    else
        m->words[c / per_word * LONG_ROWS + r] |= code << c % per_word * m->bits;
}

/* Draws codes with scales of 1. If reordered is set, the file has their groups shuffled. */
static void draw_long_matrix(struct long_matrix *m, enum packing packing, bool reordered)
{
    size_t filled[COUNT_OF(*m->scales)] = {0};

    for (unsigned c = 0; c < LONG_COLS; c++) {
        const unsigned other = reordered ? random_below(c + 1) : c;
        m->groups[c] = m->groups[other];
        m->groups[other] = (int32_t)(c / LONG_GROUP);
    }
    for (size_t c = 0; c < LONG_COLS; c++) {
        const size_t group = (size_t)m->groups[c], loaded = group * LONG_GROUP + filled[group]++;
        for (size_t r = 0; r < LONG_ROWS; r++) {
            m->codes[r][loaded] = (uint8_t)random_below(1U << m->bits);
            m->scales[r][group] = 1;
            put_code(m, packing, r, c, m->codes[r][loaded]);
        }
    }
}

static enum status compare_step(void *context, size_t top, size_t left, const struct step *step,
                                UNUSED struct error *err)
{
    struct long_matrix *m = context;

    for (size_t r = top; r < min_size(top + PANEL_ROWS, LONG_ROWS); r++)
        for (size_t c = left; c < min_size(left + STEP, LONG_COLS); c++, m->compared++)
            assert_int_equal((int)step->floats[c - left][r - top],
                             m->codes[r][c] - (1 << (m->bits - 1)));
    return OK;
}

static void check_long_matrix(enum packing packing, unsigned bits, bool reordered)
{
    struct long_matrix m = {.bits = bits};
    const size_t line_bytes = packing == PACKING_OUTPUTS ? LONG_ROWS / 2 : 4 * LONG_ROWS;
    const struct stored stored = {
        .rows = LONG_ROWS,
        .cols = LONG_COLS,
        .values = {.name = "qweight",
                   .type = bits == 4 ? STORAGE_INT4 : STORAGE_UINT8,
                   .row_stride = 4,
                   .cell_stride = line_bytes,
                   .memory = (uint8_t *)m.words},
        .packing = packing,
        .scales = {.name = "scales", .row_stride = sizeof *m.scales, .memory = (uint8_t *)m.scales},
        .block_rows = 1,
        .block_cols = LONG_GROUP,
        .groups = {.name = "g_idx", .type = STORAGE_I32, .memory = (uint8_t *)m.groups},
        .reordered = reordered,
    };
    const struct stored_scan scan = {
        &stored, 0, 2, true, compare_step, &m, &(struct scan_notes){0}};
    const size_t floats = scan_room(&stored) / sizeof(float);
    float *room = guarded_alloc(floats);
    struct error err;

    draw_long_matrix(&m, packing, reordered);
    assert_ok(scan_steps(&scan, room, &err));
    assert_int_equal(m.compared, LONG_ROWS * LONG_COLS);
    guarded_free(room, floats);
}

static void long_rows_of_words_keep_every_code_in_its_place(UNUSED void **state)
{
    check_long_matrix(PACKING_OUTPUTS, 4, false);
    for (unsigned bits = 4; bits <= 8; bits += 4) {
        check_long_matrix(PACKING_INPUTS, bits, false);
        check_long_matrix(PACKING_INPUTS, bits, true);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(damage_is_refused_by_the_tensors_name),
        cmocka_unit_test(an_order_that_the_config_denies_is_refused),
        cmocka_unit_test(a_projection_follows_each_experts_own_order_and_format),
        cmocka_unit_test(long_rows_of_words_keep_every_code_in_its_place),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
