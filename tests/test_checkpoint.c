/* Opening checkpoints as people have them. test_fixtures.c checks what they compute. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "experts/checkpoint/checkpoint.h"
#include "experts/checkpoint/presets.h"
#include "experts/checkpoint/selection.h"
#include "tests/support/scratch.h"
#include "tests/support/synthetic.h"
#include "tests/support/test.h"

static struct checkpoint *open_model(const char *model, const char *layers, bool random_weights)
{
    struct checkpoint_options options = {model, layers, random_weights};
    struct checkpoint *checkpoint = NULL;
    struct error err;

    assert_ok(checkpoint_open(&options, &checkpoint, &err));
    return checkpoint;
}

static void expect_layers(const char *model, const char *asked, const char *expected)
{
    struct checkpoint *c = open_model(model, asked, false);
    unsigned indexes[MOED_MAX_LAYERS];

    for (size_t i = 0; i < c->layer_count; i++)
        indexes[i] = c->layers[i].index;
    struct ranges ranges = layer_ranges(indexes, c->layer_count);
    assert_string_equal(ranges.text, expected);
    checkpoint_close(c);
}

static void expect_name(const char *model, const char *expected)
{
    struct checkpoint *c = open_model(model, NULL, false);

    assert_string_equal(c->name, expected);
    checkpoint_close(c);
}

static void the_demo_is_small_and_f32(void **state)
{
    struct checkpoint *c = open_model(NULL, NULL, false);

    (void)state;
    assert_true(c->random_weights && c->d_model == 8 && c->layer_count == 1);
    assert_true(c->layers->rule.experts == 8 && c->layers->rule.top_k == 2);
    assert_int_equal(c->layers->experts->up.matrix.values.type, STORAGE_F32);
    checkpoint_close(c);
}

static void every_preset_file_is_built_in(void **state)
{
    size_t count = 0;
    char model[64];
    glob_t files;

    (void)state;
    for (; presets[count].name; count++) {
        snprintf(model, sizeof model, "preset:%s", presets[count].name);
        expect_name(model, presets[count].name);
    }
    assert_int_equal(glob("experts/checkpoint/presets/*.json", 0, NULL, &files), 0);
    assert_int_equal(count, files.gl_pathc);
    globfree(&files);
}

static void random_weights_depend_on_the_layer_alone(void **state)
{
    struct checkpoint *both = open_model("preset:mixtral-8x7b", "0,5", false);
    struct checkpoint *one = open_model("preset:mixtral-8x7b", "5", false);
    const struct stored_expert *e = one->layers->experts;

    (void)state;
    assert_int_equal(e->up.matrix.seed, both->layers[1].experts->up.matrix.seed);
    assert_int_not_equal(e->up.matrix.seed, both->layers[0].experts->up.matrix.seed);
    assert_int_not_equal(e->up.matrix.seed, e->gate.matrix.seed);
    assert_int_not_equal(e->up.matrix.seed, e[1].up.matrix.seed);
    assert_int_equal(e->up.matrix.values.type, STORAGE_BF16);
    assert_true(e->up.matrix.deviation == 1.0F / 64);
    checkpoint_close(both);
    checkpoint_close(one);
}

static void layers_are_chosen_among_those_with_experts(void **state)
{
    (void)state;
    expect_layers("preset:deepseek-v3", NULL, "3");
    expect_layers("preset:deepseek-v3", "0-5", "3-5");
    expect_layers("preset:mixtral-8x7b", "31, 2 - 4,3", "2-4,31");
    expect_layers("preset:mixtral-8x7b", "all", "0-31");
    expect_layers("preset:llama-4-maverick", "0-6", "1,3,5");
}

static void any_config_takes_random_weights(void **state)
{
    (void)state;
    scratch_copy_fixture("int4");
    scratch_replace("config.json", "compressed-tensors", "hqq");
    assert_int_equal(remove(scratch_path("model.safetensors")), 0);

    struct checkpoint *c = open_model(scratch_path("config.json"), NULL, true);
    assert_true(c->random_weights && c->layers->shared.up.matrix.deviation > 0);
    checkpoint_close(c);
}

static void a_config_may_be_as_editors_and_python_save_it(void **state)
{
    (void)state;
    scratch_copy_fixture("mixtral");
    scratch_replace(
        "config.json", "{\n",
        "\xef\xbb\xbf{\r\n\"limits\": [-Infinity, NaN, Infinity],\r\n"
        "\"quoted\": \"\\\" NaN \\\\\", \"long\": 1000000000000000019884624838656,\r\n");
    scratch_replace("config.json", "size\": 20", "size\": 20.0");
    expect_layers(scratch_path(""), NULL, "0-1");
}

static void an_index_may_repeat_itself_and_have_long_metadata(void **state)
{
    char *notes;

    (void)state;
    scratch_copy_fixture("mixtral-sharded");
    assert_true(asprintf(&notes, "\"notes\": \"%*s\", \"total_size\"", 2 << 20, "") > 0);
    scratch_replace("model.safetensors.index.json", "\"total_size\"", notes);
    free(notes);
    scratch_replace("model.safetensors.index.json", "\"weight_map\": {",
                    "\"weight_map\": {\"model.layers.0.block_sparse_moe.experts.0.w1.weight\": "
                    "\"model-00001-of-00003.safetensors\",");
    expect_layers(scratch_path(""), NULL, "0-1");
}

static void a_layer_needs_only_its_own_files(void **state)
{
    (void)state;
    scratch_copy_fixture("mixtral-sharded");
    scratch_write("model-00003-of-00003.safetensors", "version https://git-lfs", 23);
    expect_layers(scratch_path(""), "0", "0");
    assert_int_equal(remove(scratch_path("model-00003-of-00003.safetensors")), 0);
    expect_layers(scratch_path(""), "0", "0");
    assert_int_equal(remove(scratch_path("model.safetensors.index.json")), 0);
    expect_layers(scratch_path(""), "0", "0");

    scratch_copy_fixture("gguf-split");
    assert_int_equal(remove(scratch_path("model-00003-of-00003.gguf")), 0);
    expect_layers(scratch_path("model-00002-of-00003.gguf"), "0", "0");
    scratch_write("model-00003-of-00003.gguf", "version https://git-lfs", 23);
    expect_layers(scratch_path("model-00001-of-00003.gguf"), "0", "0");
}

static void a_t5_encoder_has_no_decoder_layers(void **state)
{
    (void)state;
    scratch_copy_fixture("t5");
    expect_layers(scratch_path(""), NULL, "0-2");
    scratch_replace("config.json", "T5ForConditionalGeneration", "T5EncoderModel");
    expect_layers(scratch_path(""), NULL, "0-1");
}

static struct routing_rule deepseek_rule(int experts)
{
    json_t *metadata = json_pack(
        "{s:s, s:i, s:i, s:i, s:i, s:i}", "general.architecture", "deepseek2",
        "deepseek2.block_count", 61, "deepseek2.embedding_length", 7168, "deepseek2.expert_count",
        experts, "deepseek2.expert_used_count", 8, "deepseek2.expert_gating_func", 2);
    struct model_config config;
    struct error err;

    assert_ok(model_config_from_gguf("model.gguf", metadata, &config, &err));
    json_decref(metadata);
    return config.rule;
}

static void early_deepseek_ggufs_get_their_groups_back(void **state)
{
    struct routing_rule v3 = deepseek_rule(256), kimi = deepseek_rule(384);

    (void)state;
    assert_true(v3.groups == 8 && v3.top_groups == 4 && v3.group_best == 2);
    assert_int_equal(kimi.groups, 1);
}

static void link_into(const char *folder, const char *file, const char *target)
{
    char path[256];

    snprintf(path, sizeof path, "%s/%s", folder, file);
    assert_int_equal(symlink(target, scratch_path(path)), 0);
}

static void models_are_named_as_people_know_them(void **state)
{
    const char *snapshot = "models--some-owner--Tiny-MoE/snapshots/0da7a48b";

    (void)state;
    scratch_copy_fixture("mixtral");
    assert_int_equal(mkdir(scratch_path("models--some-owner--Tiny-MoE"), 0700), 0);
    assert_int_equal(mkdir(scratch_path("models--some-owner--Tiny-MoE/snapshots"), 0700), 0);
    assert_int_equal(mkdir(scratch_path(snapshot), 0700), 0);
    link_into(snapshot, "config.json", "../../../config.json");
    link_into(snapshot, "model.safetensors", "../../../model.safetensors");
    expect_name(scratch_path(snapshot), "some-owner/Tiny-MoE");

    link_into(".", "caf\xe9\n mod\xc3\xa8le.json", "config.json");
    expect_name(scratch_path("caf\xe9\n mod\xc3\xa8le.json"), "caf?? mod\xc3\xa8le");
    expect_name("tests/fixtures/mixtral/", "mixtral");
    expect_name("tests/fixtures/gguf-split/model-00001-of-00003.gguf", "model");

    scratch_copy_fixture("gguf-q8_0");
    link_into(".", "sha256-4d7a", "model.gguf");
    expect_name(scratch_path("sha256-4d7a"), "sha256-4d7a");
}

static void expect_inside(const struct view *v, size_t rows, size_t cols, size_t file_size)
{
    size_t row = v->cell_stride ? (cols - 1) * v->cell_stride + storage_bytes(v->type, 1)
                                : storage_bytes(v->type, cols);
    assert_true(v->offset + (rows - 1) * v->row_stride + row <= file_size);
}

static void expect_matrix_inside(const struct stored *m, size_t file_size)
{
    expect_inside(&m->values, m->rows, m->cols, file_size);
    if (m->scales.name)
        expect_inside(&m->scales, divide_up(m->first_row + m->rows, m->block_rows),
                      divide_up(m->cols, m->block_cols), file_size);
}

/* Changes a byte of the header at a time. Whatever still opens must point inside the file. */
static void corrupt(const char *fixture, const char *file, const char *model, size_t header_bytes)
{
    enum { ROUNDS = 600 };
    size_t size, refused = 0;

    scratch_copy_fixture(fixture);
    char *bytes = scratch_read(file, &size);
    for (int round = 0; round < ROUNDS; round++) {
        size_t at = random_below((unsigned)header_bytes);
        char original = bytes[at];
        bytes[at] = (char)(round % 2 ? random_below(256) : '0' + random_below(10));
        scratch_write(file, bytes, size);
        bytes[at] = original;

        struct checkpoint_options options = {.model = scratch_path(model)};
        struct checkpoint *c = NULL;
        struct error err;
        refused += checkpoint_open(&options, &c, &err) != OK;
        for (unsigned e = 0; c && e < c->layers->rule.experts; e++) {
            expect_matrix_inside(&c->layers->experts[e].up.matrix, size);
            expect_matrix_inside(&c->layers->experts[e].down.matrix, size);
        }
        checkpoint_close(c);
    }
    assert_in_range(refused, 1, ROUNDS - 1);
    free(bytes);
}

static void corrupt_headers_never_point_outside_the_file(void **state)
{
    (void)state;
    corrupt("mxfp4", "model.safetensors", "", 900);
    corrupt("fp8-transposed", "model.safetensors", "", 700);
    corrupt("gguf-q4_0+q4_1", "model.gguf", "model.gguf", 600);
}

/* One ungated block, whose header is spelt in every way that JSON allows. */
enum { SIDE = 256, MATRIX_BYTES = 4 * SIDE * SIDE, DATA = 512 };

static struct {
    uint64_t length;
    char header[DATA - 8];
    float up[SIDE][SIDE], down[SIDE][SIDE];
} block;

static void describe_block(void)
{
    static const char config[] = "{\"d_model\": 256, \"d_hidden\": 256, \"activation\": \"relu\"}";

    scratch_write("config.json", config, strlen(config));
    block.length = sizeof block.header;
    memset(block.header, ' ', sizeof block.header);
    block.header[sprintf(
        block.header,
        "{\"layers.0.mlp.\\u0075p_proj.weight\" : {\"shape\": [ 256 ,\n256 ], \"note\": [{}],"
        " \"dtype\": \"F\\u00332\", \"data_offsets\": [0, %d]}, \"__metadata__\": {\"caf\xc3\xa9\":"
        " \"\\\"}\"}, \"layers.0.mlp.down_proj.weight\":{\"data_offsets\":[%d,%d],"
        "\"dtype\":\"F32\",\"shape\":[256,256]}}",
        MATRIX_BYTES, MATRIX_BYTES, 2 * MATRIX_BYTES)] = ' ';
}

static void a_header_may_be_spelt_in_any_way(void **state)
{
    (void)state;
    describe_block();
    scratch_write("model.safetensors", &block, sizeof block);

    struct checkpoint *c = open_model(scratch_path(""), NULL, false);
    assert_int_equal(c->layers->experts->up.matrix.values.offset, DATA);
    assert_int_equal(c->layers->experts->down.matrix.values.offset, DATA + MATRIX_BYTES);
    checkpoint_close(c);
}

#define IN_SCRATCH(test) cmocka_unit_test_setup_teardown(test, scratch_create, scratch_remove)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_demo_is_small_and_f32),
        cmocka_unit_test(every_preset_file_is_built_in),
        cmocka_unit_test(random_weights_depend_on_the_layer_alone),
        cmocka_unit_test(layers_are_chosen_among_those_with_experts),
        cmocka_unit_test(early_deepseek_ggufs_get_their_groups_back),
        IN_SCRATCH(a_t5_encoder_has_no_decoder_layers),
        IN_SCRATCH(any_config_takes_random_weights),
        IN_SCRATCH(a_config_may_be_as_editors_and_python_save_it),
        IN_SCRATCH(an_index_may_repeat_itself_and_have_long_metadata),
        IN_SCRATCH(a_layer_needs_only_its_own_files),
        IN_SCRATCH(models_are_named_as_people_know_them),
        IN_SCRATCH(a_header_may_be_spelt_in_any_way),
        IN_SCRATCH(corrupt_headers_never_point_outside_the_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
