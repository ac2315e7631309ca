/* Every folder of tests/fixtures/ against the results that transformers gave for it.
 *
 * expected.safetensors has `tokens`, and for each layer N to be served `N.outputs` and, unless it
 * is dense, `N.experts` and `N.weights`. A layer whose router needs more than the tokens has
 * `N.token_ids` or `N.router_tokens`.
 */
#include <glob.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/text.h"
#include "experts/load/model.h"
#include "experts/run/block.h"
#include "tests/support/test.h"
#include "tests/support/tolerance.h"
#include "wire/safetensors.h"

enum { MAX_VALUES = 4096, MAX_TENSORS = 32, THREADS = 2 };

struct array {
    char name[32];
    size_t rows, cols;
    union {
        float floats[MAX_VALUES];
        int32_t integers[MAX_VALUES];
    };
};

struct expected {
    char *file;
    struct array arrays[MAX_TENSORS];
    size_t count, layers;
};

static enum status keep(void *context, const struct safetensor *t, struct error *err)
{
    struct expected *e = context;
    struct array *a = &e->arrays[e->count++];

    (void)err;
    assert_true(e->count <= MAX_TENSORS && t->bytes <= sizeof a->floats);
    snprintf(a->name, sizeof a->name, "%s", t->name);
    a->rows = t->shape[0];
    a->cols = t->shape[1];
    memcpy(a->floats, e->file + t->offset, t->bytes);
    e->layers += ends_with(t->name, ".outputs");
    return OK;
}

static const struct array *named(const struct expected *e, const char *name)
{
    for (size_t i = 0; i < e->count; i++)
        if (strcmp(e->arrays[i].name, name) == 0)
            return &e->arrays[i];
    fail_msg("the fixture has no %s", name);
    abort();
}

static const struct array *of_layer(const struct expected *e, unsigned layer, const char *what)
{
    char name[32];

    snprintf(name, sizeof name, "%u.%s", layer, what);
    return named(e, name);
}

/* Three times the error that is typical of the layer's least exact expert, since a fixture has few
 * values; but never more than 2%. */
static double tolerance(const struct layer *layer)
{
    double typical = 0;

    for (size_t e = 0; e < layer->rule.experts + has_matrix(&layer->shared.up); e++) {
        const struct expert *expert = layer_expert(layer, e);
        const struct projection *gate = has_matrix(&expert->gate) ? &expert->gate : &expert->up;
        typical = fmax(typical, expert_error(gate->matrix.format, expert->up.matrix.format,
                                             expert->down.matrix.format));
    }
    return fmin(3 * typical, 0.02);
}

/* What --weights adds to that: twice the typical error of rounding three matrices to a grid. Its
 * spacing is 2^-7 / 1.35 of a bf16, or the largest of 32 weights, about 3 standard deviations, over
 * 127 or 8 levels. */
static double conversion_tolerance(enum moed_weights weights)
{
    static const double spacings[MOED_WEIGHTS_COUNT] = {[MOED_WEIGHTS_BF16] = 0x1p-7 / 1.35,
                                                        [MOED_WEIGHTS_Q8] = 3.0 / 127,
                                                        [MOED_WEIGHTS_Q4] = 3.0 / 8};

    return 2 * sqrt(3.0 / 12) * spacings[weights];
}

static void check_outputs(const struct layer *layer, enum moed_weights weights, const float *y,
                          const struct array *expected)
{
    double difference = 0, norm = 0;

    for (size_t i = 0; i < expected->rows * expected->cols; i++) {
        difference += pow(y[i] - expected->floats[i], 2);
        norm += pow(expected->floats[i], 2);
    }
    double error = sqrt(difference / norm);
    if (!(error <= hypot(tolerance(layer), conversion_tolerance(weights))))
        fail_msg("layer %u in %s is off by %g", layer->index, layer->format, error);
}

/* NaN if that token does not use that expert. */
static float weight_of(const struct moed_span *span, size_t token, int32_t expert)
{
    for (size_t i = token * span->top_k; i < (token + 1) * span->top_k; i++)
        if (span->experts[i] == expert)
            return span->weights[i];
    return NAN;
}

/* As sets, since the order of equal weights is not transformers' to say. */
static void check_routing(const struct moed_span *span, const struct array *experts,
                          const struct array *weights)
{
    assert_int_equal(span->top_k, experts->cols);
    for (size_t token = 0; token < span->tokens; token++) {
        for (size_t i = token * span->top_k; i < (token + 1) * span->top_k; i++) {
            float weight = weight_of(span, token, experts->integers[i]);
            if (!(fabsf(weight - weights->floats[i]) < 1e-5F))
                fail_msg("token %zu weighs expert %d by %g, not %g", token, experts->integers[i],
                         weight, weights->floats[i]);
        }
    }
}

static void check_layer(const struct layer *layer, enum moed_weights kept_as,
                        struct workspace *workspace, const struct expected *e)
{
    static float y[MAX_VALUES], weights[MAX_VALUES];
    static int32_t experts[MAX_VALUES];
    const struct array *tokens = named(e, "tokens");
    struct moed_span span = {.tokens = tokens->rows,
                             .top_k = layer->rule.top_k,
                             .x = tokens->floats,
                             .y = y,
                             .experts = experts,
                             .weights = weights};

    assert_int_equal(layer->d_model, tokens->cols);
    if (layer->token_experts)
        span.token_ids = of_layer(e, layer->index, "token_ids")->integers;
    if (layer->router_norm)
        span.router_x = of_layer(e, layer->index, "router_tokens")->floats;
    block_run(layer, workspace, &span, 1);
    if (layer->router.matrix.rows)
        check_routing(&span, of_layer(e, layer->index, "experts"),
                      of_layer(e, layer->index, "weights"));
    check_outputs(layer, kept_as, y, of_layer(e, layer->index, "outputs"));
}

static void check_model(const struct checkpoint *checkpoint, enum moed_weights weights,
                        const struct expected *e)
{
    struct workspace_options options = {
        .threads = THREADS, .max_tokens = named(e, "tokens")->rows, .team = team_create(THREADS)};
    struct workspace *workspace = NULL;
    struct model *model = NULL;
    struct error err;

    assert_ok(isa_choose("auto", &options.demands.isa, &err));
    assert_ok(model_plan(checkpoint, weights, options.demands.isa, &model, &err));
    assert_ok(model_load(model, THREADS, NULL, NULL, &err));
    options.demands = layer_demands(model->layers, model->layer_count, model->isa);
    assert_ok(workspace_create(&options, &workspace, &err));
    for (size_t i = 0; i < model->layer_count; i++)
        check_layer(&model->layers[i], weights, workspace, e);
    workspace_destroy(workspace);
    team_destroy(options.team);
    model_destroy(model);
}

static void matches_transformers(void **state)
{
    const char *folder = *state;
    struct expected *e = calloc(1, sizeof *e);
    struct checkpoint *checkpoint = NULL;
    char path[PATH_MAX];
    struct error err;
    glob_t ggufs;
    size_t size;

    snprintf(path, sizeof path, "%s/expected.safetensors", folder);
    assert_ok(file_read(path, 1 << 20, &e->file, &size, &err));
    assert_ok(safetensors_parse(e->file, size, keep, e, &err));

    snprintf(path, sizeof path, "%s/*.gguf", folder);
    struct checkpoint_options options = {
        .model = glob(path, 0, NULL, &ggufs) == 0 ? ggufs.gl_pathv[0] : folder};
    assert_ok(checkpoint_open(&options, &checkpoint, &err));
    assert_int_equal(checkpoint->layer_count, e->layers);
    check_model(checkpoint, MOED_WEIGHTS_F32, e);
    check_model(checkpoint, MOED_WEIGHTS_STORED, e);

    enum storage type = checkpoint->layers->experts->up.matrix.values.type;
    if (storage_types[type].block_values >= STEP) /* one of GGUF's quantized types */
        for (enum moed_weights weights = MOED_WEIGHTS_BF16; weights <= MOED_WEIGHTS_Q4; weights++)
            check_model(checkpoint, weights, e);

    checkpoint_close(checkpoint);
    globfree(&ggufs);
    free(e->file);
    free(e);
}

int main(void)
{
    glob_t found;

    if (glob("tests/fixtures/*/expected.safetensors", 0, NULL, &found) != 0) {
        fputs("found no fixtures; run this from the repository's root\n", stderr);
        return EXIT_FAILURE;
    }
    struct CMUnitTest *tests = calloc(found.gl_pathc, sizeof *tests);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char *folder = found.gl_pathv[i];
        *strrchr(folder, '/') = '\0';
        tests[i] = (struct CMUnitTest){strrchr(folder, '/') + 1, matches_transformers,
                                       .initial_state = folder};
    }
    int failures = _cmocka_run_group_tests("fixtures", tests, found.gl_pathc, NULL, NULL);
    free(tests);
    globfree(&found);
    return failures != 0;
}
