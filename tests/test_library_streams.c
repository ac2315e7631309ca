/* Tests the functions of moed.h that serve streams: a held team, interludes, and warming. */
#include <stdlib.h>

#include "tests/support/calls.h"
#include "tests/support/scratch.h"

enum { THREADS = 3, LONG_TOKENS = 150, SHORT_TOKENS = 70 /* two of an interlude's batches */ };

static struct moed_model *model;
static const struct moed_layer_info *layers;

static int load_model(void **state)
{
    const char config[] = "{\"model_type\": \"mixtral\", \"num_hidden_layers\": 2, "
                          "\"hidden_size\": 200, \"intermediate_size\": 72, "
                          "\"num_local_experts\": 5, \"num_experts_per_tok\": 2}";

    assert_int_equal(scratch_create(state), 0);
    scratch_write("config.json", config, strlen(config));

    const struct moed_options options = {scratch_path("config.json"), "0-1",
                                         .random_weights = true};
    assert_works(moed_open(&options, &model, error));
    assert_works(moed_load(model, 1, NULL, NULL, error));
    layers = moed_describe(model)->layers;
    return 0;
}

static int close_model(void **state)
{
    moed_close(model);
    return scratch_remove(state);
}

/* A forward call, with the outputs that it gave by itself on one thread. */
struct known_call {
    struct moed_workspace *workspace;
    const struct moed_layer_info *layer;
    struct moed_span span;
    float *x, *expected;
    size_t runs, wrong;
};

/* It counts failures instead of asserting, because cmocka cannot jump out of an OpenMP region. */
static void repeat_call(void *context)
{
    struct known_call *call = context;
    const size_t bytes = call->span.tokens * call->layer->d_model * sizeof(float);

    memset(call->span.y, 0xff, bytes);
    call->runs++;
    call->wrong +=
        moed_run(call->workspace, call->layer->handle, &call->span, 1, error) != MOED_OK ||
        memcmp(call->span.y, call->expected, bytes) != 0;
}

static struct known_call create_call(struct moed_workspace *workspace,
                                     const struct moed_layer_info *layer, size_t tokens)
{
    const size_t values = tokens * layer->d_model, pairs = tokens * layer->top_k;
    struct moed_workspace *alone = create_workspace(model, 1, 0);
    struct known_call call = {workspace, layer, .x = zeroed(values, sizeof(float)),
                              .expected = zeroed(values, sizeof(float))};

    for (size_t i = 0; i < values; i++)
        call.x[i] = random_bell();
    call.span = (struct moed_span){.tokens = tokens,
                                   .x = call.x,
                                   .y = call.expected,
                                   .experts = zeroed(pairs, sizeof(int32_t)),
                                   .weights = zeroed(pairs, sizeof(float))};
    assert_works(moed_run(alone, layer->handle, &call.span, 1, error));
    moed_workspace_destroy(alone);
    call.span.y = zeroed(values, sizeof(float));
    return call;
}

static void destroy_call(const struct known_call *call)
{
    free(call->x);
    free(call->expected);
    free(call->span.y);
    free(call->span.experts);
    free(call->span.weights);
}

static void an_interlude_runs_only_in_long_batches_and_changes_no_bit(UNUSED void **state)
{
    struct moed_workspace *workspace = create_workspace(model, THREADS, 0);
    struct known_call inner = create_call(workspace, &layers[1], SHORT_TOKENS),
                      longer = create_call(workspace, &layers[0], LONG_TOKENS),
                      shorter = create_call(workspace, &layers[0], 8);

    assert_works(moed_workspace_set_interlude(workspace, repeat_call, &inner, error));
    repeat_call(&shorter);
    assert_int_equal(inner.runs, 0);
    for (int round = 0; round < 1000 && inner.runs < 100; round++) {
        repeat_call(&longer);
        moed_hold_team(workspace, repeat_call, &longer);
    }
    assert_true(inner.runs >= 100);

    inner.runs = 0;
    assert_works(moed_workspace_set_interlude(workspace, NULL, NULL, error));
    repeat_call(&longer);
    assert_int_equal(inner.runs + inner.wrong + longer.wrong + shorter.wrong, 0);
    destroy_call(&inner);
    destroy_call(&longer);
    destroy_call(&shorter);
    moed_workspace_destroy(workspace);
}

/* What the calls that would pull the team from under a batch returned. */
struct attempts {
    struct moed_workspace *workspace;
    int resize, set_interlude, warm;
};

static void attempt(void *context)
{
    struct attempts *a = context;

    a->set_interlude = moed_workspace_set_interlude(a->workspace, attempt, a, error);
    a->warm = moed_warm(a->workspace, layers->handle, (int32_t[]){0}, 1, NULL, NULL, error);
    a->resize = moed_workspace_set_threads(a->workspace, 2, error);
}

static void a_team_in_use_refuses_to_change(UNUSED void **state)
{
    struct attempts a = {.workspace = create_workspace(model, 1, 0)};
    struct known_call longer = create_call(a.workspace, layers, LONG_TOKENS);

    moed_hold_team(a.workspace, attempt, &a);
    assert_refused(a.resize, MOED_ERR_USAGE, "cannot change inside moed_hold_team");
    assert_int_equal(a.set_interlude, MOED_OK);
    assert_int_equal(a.warm, MOED_OK);

    a.resize = MOED_OK;
    repeat_call(&longer);
    assert_int_equal(longer.wrong, 0);
    assert_int_equal(a.resize, MOED_ERR_USAGE);
    assert_int_equal(a.set_interlude, MOED_ERR_USAGE);
    assert_int_equal(a.warm, MOED_ERR_USAGE);
    assert_works(moed_workspace_set_threads(a.workspace, 2, error));
    destroy_call(&longer);
    moed_workspace_destroy(a.workspace);
}

static bool count_down(void *left)
{
    return --*(int *)left == 0;
}

static void warming_asks_before_each_panel_and_stops_when_told(UNUSED void **state)
{
    struct moed_workspace *workspace = create_workspace(model, 1, 0);
    const int32_t experts[] = {2, 0, (int32_t)layers->experts}; /* no expert is shared */
    const size_t panels = 2 * divide_up(layers->d_hidden, 32) + divide_up(layers->d_model, 32);
    int left = 1000;

    assert_works(moed_warm(workspace, layers->handle, experts, 3, count_down, &left, error));
    assert_int_equal(left, 1000 - 2 * panels);
    left = 2;
    assert_works(moed_warm(workspace, layers->handle, experts, 3, count_down, &left, error));
    assert_int_equal(left, 0);
    assert_refused(moed_warm(workspace, layers->handle, (int32_t[]){-1}, 1, NULL, NULL, error),
                   MOED_ERR_USAGE, "expert -1");
    moed_workspace_destroy(workspace);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_interlude_runs_only_in_long_batches_and_changes_no_bit),
        cmocka_unit_test(a_team_in_use_refuses_to_change),
        cmocka_unit_test(warming_asks_before_each_panel_and_stops_when_told),
    };
    return cmocka_run_group_tests(tests, load_model, close_model);
}
