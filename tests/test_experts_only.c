/* GGUF files of which only the routed experts are served, through moed.h.
 *
 * tests/fixtures/generate/experts_only.py writes the files, and computes their results in numpy.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "experts/checkpoint/gguf.h"
#include "experts/moed.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"
#include "wire/safetensors.h"

#define GGUF "model.gguf"

enum { TOKENS = 5, TOP_K = 2, MAX_WIDTH = 32 };

static const struct moed_activation relu = {.function = MOED_RELU};

struct fixture {
    const char *name;
    const char *reason; /* is in experts_only */
    size_t layers;
    double tolerance; /* relative L2 error; integer kernels round their inputs to 8 bits */
};

static const struct fixture fixtures[] = {
    {"experts-only-varied", "does not know the architecture \"newcomer\"", 4, 1e-5},
    {"experts-only-quantized", "does not know the architecture \"newcomer\"", 2, 2e-2},
    {"experts-only-routing", "expert_group_scale is 0.5", 1, 1e-5},
    {"experts-only-dense-family", "\"qwen3\" with experts", 1, 1e-5},
};

/* The search for one tensor in a file that is in memory. */
struct tensor_lookup {
    char name[64];
    const char *file;
    struct moed_tensor found; /* its data is NULL if the file has no such tensor */
    size_t bytes;
};

static enum status match_gguf_tensor(void *context, const struct gguf_tensor *t,
                                     UNUSED struct error *err)
{
    struct tensor_lookup *lookup = context;

    if (strcmp(t->name, lookup->name) == 0) {
        lookup->bytes = t->bytes;
        lookup->found = (struct moed_tensor){.type = t->type_name,
                                             .count = t->shape[0],
                                             .rows = t->rank == 3 ? t->shape[1] : 1,
                                             .cols = t->rank > 1 ? t->shape[t->rank - 1] : 1,
                                             .data = lookup->file + t->offset};
    }
    return OK;
}

static enum status match_safetensor(void *context, const struct safetensor *t,
                                    UNUSED struct error *err)
{
    struct tensor_lookup *lookup = context;

    if (strcmp(t->name, lookup->name) == 0) {
        lookup->bytes = t->bytes;
        lookup->found.data = lookup->file + t->offset;
    }
    return OK;
}

/* Copies the tensor LAYER.what of experts.safetensors, which must have this many bytes. */
static void read_expected(unsigned layer, const char *what, void *to, size_t bytes)
{
    size_t size;
    char *file = scratch_read("experts.safetensors", &size);
    struct tensor_lookup lookup = {.file = file};
    struct error err;

    snprintf(lookup.name, sizeof lookup.name, "%u.%s", layer, what);
    assert_ok(safetensors_parse(file, size, match_safetensor, &lookup, &err));
    assert_int_equal(lookup.bytes, bytes);
    memcpy(to, lookup.found.data, bytes);
    free(file);
}

static struct moed_model *load(void)
{
    struct moed_model *model;
    struct error err;

    assert_ok(moed_open(&(struct moed_options){.model = scratch_path(GGUF)}, &model, err.message));
    assert_ok(moed_load(model, 2, NULL, NULL, err.message));
    return model;
}

static void assert_near(const float *actual, const float *expected, size_t count, double tolerance)
{
    double difference = 0, norm = 0;

    for (size_t i = 0; i < count; i++) {
        difference += pow(actual[i] - expected[i], 2);
        norm += pow(expected[i], 2);
    }
    if (!(sqrt(difference / norm) <= tolerance))
        fail_msg("the outputs are off by %g", sqrt(difference / norm));
}

static void assert_says(const char *message, const char *text)
{
    if (!message || !strstr(message, text))
        fail_msg("\"%s\" is not in: %s", text, message ? message : "(nothing)");
}

static void check_layer(const struct fixture *fixture, const struct moed_layer_info *layer,
                        struct moed_workspace *workspace)
{
    const size_t width = layer->d_model;
    float x[TOKENS * MAX_WIDTH], y[TOKENS * TOP_K * MAX_WIDTH], each[TOKENS * TOP_K * MAX_WIDTH];
    float weights[TOKENS * TOP_K], merged[TOKENS * MAX_WIDTH] = {0};
    int32_t experts[TOKENS * TOP_K];
    struct moed_span span = {MOED_EXPERTS, TOKENS, TOP_K, x, y, experts, .activation = &relu};
    struct error err;

    read_expected(layer->index, "tokens", x, width * TOKENS * sizeof *x);
    read_expected(layer->index, "experts", experts, sizeof experts);
    read_expected(layer->index, "outputs", each, width * TOKENS * TOP_K * sizeof *each);
    assert_ok(moed_run(workspace, layer->handle, &span, 1, err.message));
    assert_near(y, each, width * TOKENS * TOP_K, fixture->tolerance);

    for (size_t pair = 0; pair < COUNT_OF(weights); pair++) {
        weights[pair] = 0.1F * (float)(pair + 1);
        for (size_t i = 0; i < width; i++)
            merged[pair / TOP_K * width + i] += weights[pair] * each[pair * width + i];
    }
    span.weights = weights;
    assert_ok(moed_run(workspace, layer->handle, &span, 1, err.message));
    assert_near(y, merged, width * TOKENS, fixture->tolerance);

    /* Without an activation, no operation can run, and each says why. */
    span.activation = NULL;
    for (span.operation = MOED_FORWARD; span.operation <= MOED_EXPERTS; span.operation++) {
        assert_int_equal(moed_run(workspace, layer->handle, &span, 1, err.message), MOED_ERR_USAGE);
        assert_says(err.message, fixture->reason);
    }
}

static void experts_match_numpy(void **state)
{
    (void)state;
    for (const struct fixture *f = fixtures; f < fixtures + COUNT_OF(fixtures); f++) {
        struct moed_workspace *workspace;
        struct error err;

        scratch_copy_fixture(f->name);
        struct moed_model *model = load();
        const struct moed_model_info *info = moed_describe(model);
        assert_int_equal(info->layer_count, f->layers);
        assert_ok(moed_workspace_create(model, 2, 0, &workspace, err.message));
        for (size_t i = 0; i < info->layer_count; i++) {
            assert_says(info->layers[i].experts_only, f->reason);
            assert_null(strstr(info->layers[i].experts_only, GGUF)); /* clients see the reason */
            check_layer(f, &info->layers[i], workspace);
        }
        moed_workspace_destroy(workspace);
        moed_close(model);
    }
}

static struct tensor_lookup find_experts(const char *file, size_t size, unsigned layer,
                                         const char *projection, const char *suffix)
{
    json_auto_t *metadata = json_object();
    struct tensor_lookup lookup = {.file = file};
    struct error err;

    snprintf(lookup.name, sizeof lookup.name, "blk.%u.ffn_%s_exps.%s", layer, projection, suffix);
    assert_ok(gguf_parse(file, size, metadata, match_gguf_tensor, &lookup, &err));
    return lookup;
}

/* Follows the rule above struct moed_fingerprints, as a program with the file in memory would. */
static uint64_t fingerprint_of(unsigned layer, enum moed_projection projection, const char *suffix)
{
    static const char *const names[] = {"gate", "up", "down"};
    size_t size;
    char *file = scratch_read(GGUF, &size);
    struct tensor_lookup lookup = find_experts(file, size, layer, names[projection], suffix);
    struct moed_tensor *t = &lookup.found;

    if (!t->data && projection != MOED_DOWN) {
        lookup = find_experts(file, size, layer, "gate_up", suffix);
        if (t->data && strcmp(suffix, "scale") != 0) {
            *(strcmp(suffix, "bias") == 0 ? &t->cols : &t->rows) /= 2;
            t->stride = lookup.bytes / t->count;
            t->data = (const char *)t->data + (projection == MOED_UP ? t->stride / 2 : 0);
        }
    }
    uint64_t fingerprint = moed_fingerprint(t);
    assert_int_equal(fingerprint != 0, t->data != NULL);
    free(file);
    return fingerprint;
}

static void fingerprints_are_those_of_the_tensors(void **state)
{
    static const char *const names[] = {"experts-only-varied", "experts-only-quantized",
                                        "gguf-scaled-fused", "gguf-gpt-oss"};

    (void)state;
    for (size_t n = 0; n < COUNT_OF(names); n++) {
        scratch_copy_fixture(names[n]);
        struct moed_model *model = load();
        const struct moed_model_info *info = moed_describe(model);

        for (size_t i = 0; i < info->layer_count; i++) {
            const unsigned layer = info->layers[i].index;
            for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
                const struct moed_fingerprints *given = &info->layers[i].projections[p];
                assert_int_equal(given->matrix, fingerprint_of(layer, p, "weight"));
                assert_int_equal(given->bias, fingerprint_of(layer, p, "bias"));
                assert_int_equal(given->scale, fingerprint_of(layer, p, "scale"));
            }
        }
        moed_close(model);
    }
}

static void each_layer_has_its_own_shape(void **state)
{
    (void)state;
    scratch_copy_fixture("experts-only-varied");
    struct moed_model *model = load();
    const struct moed_layer_info *fused = moed_find_layer(model, 2);
    const struct moed_layer_info *latent = moed_find_layer(model, 3);

    assert_null(moed_find_layer(model, 0));
    assert_int_equal(moed_describe(model)->d_model, 32);
    assert_true(fused->experts == 4 && fused->d_hidden == 6 && fused->gated);
    assert_true(latent->experts == 3 && latent->d_model == 12 && !latent->gated);
    assert_true(latent->top_k == 2 && latent->shared_d_hidden == 0);
    moed_close(model);
}

/* Each edit keeps the length of the header. */
static void experts_that_are_not_understood_are_refused(void **state)
{
    static const struct {
        const char *fixture, *before, *after, *says;
    } edits[] = {
        {"varied", "1.ffn_up_exps.scale", "1.ffn_up_exps.shift", "does not know what it does"},
        {"varied", "1.ffn_gate_inp.weight", "1.ffn_sub_norm.weight", "blk.1.ffn_sub_norm.weight"},
        {"varied", "1.ffn_down_exps.w", "1.ffn_dawn_exps.w", "ffn_down_exps.weight is missing"},
        {"varied", "1.ffn_gate_exps.w", "1.ffn_gaze_exps.w", "ffn_gate_exps.weight is missing"},
        {"varied", "4.ffn_gate_exps.w", "3.ffn_gate_exps.w", "has shape [2, 2, 3]"},
        {"routing", "0.ffn_gate_exps.w", "0.ffn_gaze_exps.w", "ffn_gate_exps.weight is missing"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(edits); i++) {
        char name[64], error[MOED_ERROR_BYTES];
        struct moed_model *model;

        snprintf(name, sizeof name, "experts-only-%s", edits[i].fixture);
        scratch_copy_fixture(name);
        scratch_replace(GGUF, edits[i].before, edits[i].after);
        const struct moed_options options = {.model = scratch_path(GGUF)};
        assert_int_equal(moed_open(&options, &model, error), MOED_ERR_INVALID);
        assert_says(error, edits[i].says);
    }
}

static void a_refused_block_gives_its_cause(void **state)
{
    static const struct {
        const char *fixture, *before, *after, *says;
    } edits[] = {
        {"gguf-q8_0", "used_count", "user_count", "llama.expert_used_count is missing"},
        {"gguf-q8_0", "gate_inp", "gate_imp", "(the router) is missing"},
        {"gguf-deepseek2", "gating_func", "gating_funk", "add \"scoring_func\""},
        {"refused-gguf-clamps", "GGUF", "GGUF", "swiglu_clamp_exp is [0.0, 7.0]"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(edits); i++) {
        scratch_copy_fixture(edits[i].fixture);
        scratch_replace(GGUF, edits[i].before, edits[i].after);
        struct moed_model *model = load();
        assert_says(moed_describe(model)->layers->experts_only, edits[i].says);
        moed_close(model);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(experts_match_numpy),
        cmocka_unit_test(fingerprints_are_those_of_the_tensors),
        cmocka_unit_test(each_layer_has_its_own_shape),
        cmocka_unit_test(experts_that_are_not_understood_are_refused),
        cmocka_unit_test(a_refused_block_gives_its_cause),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
