/* Quantized safetensors: what is refused while they load, and what their fixtures do not reach. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "experts/moed.h"
#include "tests/support/bodies.h"
#include "tests/support/scratch.h"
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(damage_is_refused_by_the_tensors_name),
        cmocka_unit_test(an_order_that_the_config_denies_is_refused),
        cmocka_unit_test(a_projection_follows_each_experts_own_order_and_format),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
