/* Tests the functions of moed.h that open, load and run a model from files.
 * tests/deploy/test_install.py tests the installed library and its manual. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/version.h"
#include "tests/support/calls.h"
#include "tests/support/scratch.h"

enum { EXPERTS = 5, D_MODEL = 72, D_HIDDEN = 40, TOP_K = 2, TOKENS = 50, LAYER = 1 };

/* The model in the scratch folder is a Mixtral of two layers, which have these same weights. */
static struct reference mixtral;
static struct random_tensor router;

/* Adds a tensor's nth matrix to the header and the data of a safetensors file. */
static void add_matrix(FILE *header, FILE *data, const char *name, const struct random_tensor *t,
                       size_t nth)
{
    const size_t bytes = t->tensor.rows * t->tensor.cols * t->type->bytes, at = (size_t)ftell(data);

    fprintf(header, "%c\"%s\":{\"dtype\":\"%s\",\"shape\":[%zu,%zu],\"data_offsets\":[%zu,%zu]}",
            at ? ',' : '{', name, t->type->name, t->tensor.rows, t->tensor.cols, at, at + bytes);
    fwrite((const char *)t->tensor.data + nth * bytes, 1, bytes, data);
}

static void write_weights(FILE *file)
{
    const char *const names[MOED_PROJECTION_COUNT] = {"w1", "w3", "w2"};
    char *header_bytes, *data_bytes, name[128];
    size_t header_size, data_size;
    FILE *header = open_memstream(&header_bytes, &header_size);
    FILE *data = open_memstream(&data_bytes, &data_size);

    for (int layer = 0; layer < 2; layer++) {
        int stem = sprintf(name, "model.layers.%d.block_sparse_moe.", layer);
        sprintf(name + stem, "gate.weight");
        add_matrix(header, data, name, &router, 0);
        for (size_t e = 0; e < EXPERTS; e++) {
            for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
                sprintf(name + stem, "experts.%zu.%s.weight", e, names[p]);
                add_matrix(header, data, name, &mixtral.tensors[p], e);
            }
        }
    }
    fputc('}', header);
    fclose(header);
    fclose(data);
    fwrite(&(uint64_t){header_size}, sizeof(uint64_t), 1, file);
    fwrite(header_bytes, 1, header_size, file);
    fwrite(data_bytes, 1, data_size, file);
    free(header_bytes);
    free(data_bytes);
}

static int write_mixtral(void **state)
{
    const char config[] = "{\"model_type\": \"mixtral\", \"num_hidden_layers\": 2, "
                          "\"hidden_size\": 72, \"intermediate_size\": 40, "
                          "\"num_local_experts\": 5, \"num_experts_per_tok\": 2}";

    mixtral = reference_create(
        (struct reference_options){EXPERTS, D_MODEL, D_HIDDEN, .types = {"F32", "F32", "F32"}});
    router = random_tensor_create("F32", 1, EXPERTS, D_MODEL, 0);
    assert_int_equal(scratch_create(state), 0);
    scratch_write("config.json", config, strlen(config));

    FILE *file = fopen(scratch_path("model.safetensors"), "wb");
    assert_non_null(file);
    write_weights(file);
    return fclose(file);
}

static int remove_mixtral(void **state)
{
    reference_destroy(&mixtral);
    random_tensor_destroy(&router);
    return scratch_remove(state);
}

static struct moed_model *open_mixtral(const char *layers, enum moed_weights weights)
{
    struct moed_options options = {scratch_path(""), layers, .weights = weights};
    struct moed_model *model = NULL;

    assert_works(moed_open(&options, &model, error));
    return model;
}

static void a_model_describes_itself(UNUSED void **state)
{
    struct moed_model *model = open_mixtral("1", MOED_WEIGHTS_STORED);
    const struct moed_model_info *info = moed_describe(model);
    const struct moed_layer_info *layer = moed_find_layer(model, LAYER);

    assert_string_equal(moed_version(), MOED_VERSION);
    assert_string_equal(moed_activation_name(MOED_SWISH, true), "swiglu");
    assert_string_equal(moed_weights_names[MOED_WEIGHTS_Q4], "q4");
    assert_string_equal(info->model_type, "mixtral");
    assert_true(info->d_model == D_MODEL && !info->random_weights && info->open_files == 1);
    assert_true(info->layer_count == 1 && info->servable_count == 2 && info->servable[1] == 1);
    assert_true(strncmp(info->kernels[0], "f32/", 4) == 0 && !info->kernels[1]);
    assert_ptr_equal(layer, info->layers);
    assert_null(moed_find_layer(model, 0));
    assert_true(layer->index == LAYER && layer->experts == EXPERTS && layer->top_k == TOP_K);
    assert_true(layer->d_hidden == D_HIDDEN && layer->shared_d_hidden == 0 && layer->gated);
    assert_true(layer->max_top_k == EXPERTS && !layer->experts_only);
    assert_string_equal(layer->format, "f32");

    assert_works(moed_load(model, 0, NULL, NULL, error));
    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
        assert_int_equal(layer->projections[p].matrix,
                         moed_fingerprint(&mixtral.tensors[p].tensor));
        assert_true(layer->projections[p].bias == 0 && layer->projections[p].scale == 0);
    }

    struct moed_model *other = open_mixtral("1", MOED_WEIGHTS_Q8);
    assert_works(moed_load(other, 1, NULL, NULL, error));
    assert_string_equal(moed_describe(other)->layers->format, "q8_0");
    assert_true(strlen(layer->etag) >= 16 && strlen(layer->fingerprint) >= 16);
    assert_string_equal(moed_describe(other)->layers->etag, layer->etag);
    assert_string_equal(moed_describe(other)->layers->fingerprint, layer->fingerprint);
    moed_close(other);
    moed_close(model);
}

static void an_estimate_is_what_opening_that_way_gives(UNUSED void **state)
{
    struct moed_model *model = open_mixtral(NULL, MOED_WEIGHTS_STORED);
    struct moed_scenario scenario = {.first_layer = 1, .layer_count = 1};
    struct moed_memory memory;

    for (; scenario.weights < MOED_WEIGHTS_COUNT; scenario.weights++) {
        struct moed_model *opened = open_mixtral("1", scenario.weights);
        assert_works(moed_estimate(model, &scenario, &memory, error));
        assert_int_equal(memory.weight_bytes, moed_describe(opened)->weight_bytes);
        assert_true(memory.weight_bytes > EXPERTS * 3 * D_MODEL * D_HIDDEN / 2);
        assert_true(memory.scratch_bytes > 0);
        assert_true(memory.total_bytes >= memory.weight_bytes + memory.scratch_bytes);
        moed_close(opened);
    }
    assert_refused(moed_estimate(model, &scenario, &memory, error), MOED_ERR_USAGE, "weights");
    scenario = (struct moed_scenario){.first_layer = 1, .layer_count = 2};
    assert_refused(moed_estimate(model, &scenario, &memory, error), MOED_ERR_USAGE, "2 chosen");
    moed_close(model);
}

struct hearing {
    pthread_t thread;
    size_t calls, bytes;
    bool cancels, disorderly;
};

static bool listen_to_load(void *context, size_t bytes_done)
{
    struct hearing *l = context;

    l->disorderly |= bytes_done < l->bytes || !pthread_equal(l->thread, pthread_self());
    l->calls++;
    l->bytes = bytes_done;
    return !l->cancels;
}

static void a_load_reports_its_progress_and_can_be_cancelled(UNUSED void **state)
{
    for (int cancels = 0; cancels <= 1; cancels++) {
        struct moed_model *model = open_mixtral(NULL, MOED_WEIGHTS_STORED);
        struct hearing listener = {pthread_self(), .cancels = cancels};

        assert_int_equal(moed_load(model, 1, listen_to_load, &listener, error),
                         cancels ? MOED_ERR_CANCELLED : MOED_OK);
        assert_true(listener.calls > 0 && !listener.disorderly);
        assert_true(listener.bytes <= moed_describe(model)->weight_bytes);
        moed_close(model);
    }
}

/* Mixtral takes the top_k largest logits, and weighs their experts by a softmax over only those. */
static void check_routing(const struct moed_span *span)
{
    for (size_t t = 0; t < span->tokens; t++) {
        double x[D_MODEL], logits[EXPERTS], scores[EXPERTS], sum = 0;
        for (size_t i = 0; i < D_MODEL; i++)
            x[i] = span->x[t * D_MODEL + i];
        random_tensor_multiply(&router, 0, x, logits);
        for (size_t e = 0; e < EXPERTS; e++) {
            assert_true(!span->logits || fabs(span->logits[t * EXPERTS + e] - logits[e]) <
                                             1e-5 * (1 + fabs(logits[e])));
            logits[e] = span->excluded && span->excluded[e] ? -INFINITY : logits[e];
        }
        for (size_t k = 0; k < span->top_k; k++) {
            size_t best = 0;
            for (size_t e = 0; e < EXPERTS; e++)
                best = logits[e] > logits[best] ? e : best;
            assert_int_equal(span->experts[t * span->top_k + k], best);
            sum += scores[k] = exp(logits[best]);
            logits[best] = -INFINITY;
        }
        for (size_t k = 0; k < span->top_k; k++)
            assert_true(fabs(span->weights[t * span->top_k + k] - scores[k] / sum) < 1e-6);
    }
}

/* The span runs with the model's own activation, and the reference is told that this is SiLU. */
static void check_own_activation(struct moed_workspace *workspace, const struct moed_layer *layer,
                                 struct moed_span span)
{
    const unsigned top_k = span.top_k;

    span.top_k = top_k == TOP_K ? 0 : top_k;
    assert_works(moed_run(workspace, layer, &span, 1, error));
    span.top_k = top_k;
    span.activation = &silu;
    if (span.operation != MOED_ROUTE)
        check_span(&mixtral, &span);
}

static void a_loaded_layer_does_every_operation(UNUSED void **state)
{
    const struct moed_activation clamped = {MOED_GELU, 0, 0.5F, .up_offset = 1};
    struct moed_model *model = open_mixtral(NULL, MOED_WEIGHTS_STORED);
    struct moed_workspace *workspace = create_workspace(model, 2, 16);
    const struct moed_layer *layer = moed_find_layer(model, LAYER)->handle;

    assert_works(moed_load(model, 2, NULL, NULL, error));
    for (unsigned top_k = 1; top_k <= EXPERTS; top_k++) {
        for (enum moed_operation op = MOED_FORWARD; op <= MOED_ROUTE; op++) {
            struct moed_span span = create_span(&mixtral, MERGED, TOKENS, top_k, NULL);
            span.operation = op;
            check_own_activation(workspace, layer, span);
            check_routing(&span);
            assert_true(op == MOED_FORWARD || span.y[0] == 0);
            destroy_span(&mixtral, &span);
        }
        for (unsigned request = 0; request < REQUEST_COUNT; request++) {
            struct moed_span span = create_span(&mixtral, request, TOKENS, top_k, NULL);
            check_own_activation(workspace, layer, span);
            destroy_span(&mixtral, &span);
            check_request(workspace, layer, &mixtral, request, TOKENS, top_k, &clamped);
        }
    }

    struct moed_span routed = create_span(&mixtral, MERGED, TOKENS, TOP_K, NULL);
    const float given = routed.weights[0] = -3;
    routed.operation = MOED_FORWARD;
    routed.routed = true;
    check_own_activation(workspace, layer, routed);
    assert_true(routed.weights[0] == given);
    destroy_span(&mixtral, &routed);
    moed_workspace_destroy(workspace);
    moed_close(model);
}

static void a_span_may_ask_for_logits_and_exclude_experts(UNUSED void **state)
{
    struct moed_model *model = open_mixtral(NULL, MOED_WEIGHTS_STORED);
    struct moed_workspace *workspace = create_workspace(model, 2, 16);
    const struct moed_layer *layer = moed_find_layer(model, LAYER)->handle;
    struct moed_span span = create_span(&mixtral, MERGED, TOKENS, TOP_K, NULL);
    float logits[TOKENS * EXPERTS];

    assert_works(moed_load(model, 2, NULL, NULL, error));
    span.logits = logits;
    span.excluded = (bool[EXPERTS]){[1] = true, [4] = true};
    assert_int_equal(moed_max_top_k(layer, span.excluded), 3);
    assert_refused(moed_run(workspace, layer, &span, 1, error), MOED_ERR_USAGE, "no router");
    for (span.operation = MOED_FORWARD; span.operation <= MOED_ROUTE; span.operation++) {
        memset(logits, 0, sizeof logits);
        check_own_activation(workspace, layer, span);
        check_routing(&span);
    }
    span.operation = MOED_ROUTE;
    span.excluded = (bool[EXPERTS]){true, true, true, true};
    assert_refused(moed_run(workspace, layer, &span, 1, error), MOED_ERR_USAGE, "as few as 1");
    destroy_span(&mixtral, &span);
    moed_workspace_destroy(workspace);
    moed_close(model);
}

static void bad_options_are_refused(UNUSED void **state)
{
    const struct {
        struct moed_options options;
        int status;
        const char *text;
    } cases[] = {
        {{.model = "preset:nothing"}, MOED_ERR_USAGE, "nothing"},
        {{.model = "tests/no-such-folder"}, MOED_ERR_NOT_FOUND, "no-such-folder"},
        {{.model = "Makefile"}, MOED_ERR_INVALID, "Makefile"},
        {{.layers = "one"}, MOED_ERR_USAGE, "one"},
        {{.isa = "mmx"}, MOED_ERR_USAGE, "portable"},
        {{.weights = MOED_WEIGHTS_COUNT}, MOED_ERR_USAGE, "moed_weights"},
    };
    struct moed_workspace *workspace = NULL;
    struct moed_model *model = NULL;

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_refused(moed_open(&cases[i].options, &model, error), cases[i].status, cases[i].text);
        assert_null(model);
    }
    assert_refused(moed_workspace_create(NULL, MOED_MAX_THREADS + 1, 0, &workspace, error),
                   MOED_ERR_USAGE, "4097 threads");
    assert_refused(moed_workspace_create(NULL, 0, MOED_MAX_BATCH_TOKENS + 1, &workspace, error),
                   MOED_ERR_USAGE, "65537 tokens");
    moed_workspace_destroy(workspace);
    moed_matrices_destroy(NULL);
    moed_layer_destroy(NULL);
    moed_close(NULL);

    assert_works(moed_open(NULL, &model, error));
    workspace = create_workspace(model, 1, 1);
    assert_refused(moed_workspace_set_threads(workspace, -1U, error), MOED_ERR_USAGE, "threads");
    assert_refused(moed_run(workspace, NULL, NULL, 0, error), MOED_ERR_USAGE, "NULL");
    assert_refused(moed_run(workspace, moed_find_layer(model, 0)->handle, NULL, 0, error),
                   MOED_ERR_USAGE, "not been loaded");
    assert_refused(moed_load(model, -1U, NULL, NULL, error), MOED_ERR_USAGE, "threads");
    assert_works(moed_load(model, 1, NULL, NULL, error));
    assert_refused(moed_load(model, 1, NULL, NULL, error), MOED_ERR_USAGE, "before");
    assert_works(moed_run(workspace, moed_find_layer(model, 0)->handle, NULL, 0, error));
    moed_workspace_destroy(workspace);
    moed_close(model);
}

static void a_batch_mates_activation_spares_a_latent_layers_shared_expert(UNUSED void **state)
{
    enum { ROOM = 64 };
    const struct moed_activation gelu = {.function = MOED_GELU};
    float x[ROOM], alone[ROOM] = {0}, batched[ROOM] = {0}, other[ROOM], weights[ROOM];
    int32_t experts[ROOM];
    struct moed_model *model;

    assert_works(moed_open(&(struct moed_options){.model = "tests/fixtures/nemotron_h-latent"},
                           &model, error));
    assert_works(moed_load(model, 1, NULL, NULL, error));
    const struct moed_layer_info *layer = moed_find_layer(model, 1);
    assert_true(layer->shared_d_hidden && layer->expert_d_model < layer->d_model &&
                layer->d_model <= ROOM);
    for (size_t i = 0; i < ROOM; i++)
        x[i] = random_bell();

    struct moed_workspace *workspace = create_workspace(model, 1, 0);
    struct moed_span spans[] = {
        {MOED_EXPERTS, 1, 1, x, other, (int32_t[]){0}, (float[]){1}, .activation = &gelu},
        {MOED_FORWARD, 1, 0, x, alone, experts, weights, .activation = &gelu}};
    assert_works(moed_run(workspace, layer->handle, &spans[1], 1, error));
    spans[1].y = batched;
    assert_works(moed_run(workspace, layer->handle, spans, 2, error));
    assert_memory_equal(alone, batched, sizeof alone);
    moed_workspace_destroy(workspace);
    moed_close(model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_model_describes_itself),
        cmocka_unit_test(an_estimate_is_what_opening_that_way_gives),
        cmocka_unit_test(a_load_reports_its_progress_and_can_be_cancelled),
        cmocka_unit_test(a_loaded_layer_does_every_operation),
        cmocka_unit_test(a_span_may_ask_for_logits_and_exclude_experts),
        cmocka_unit_test(a_batch_mates_activation_spares_a_latent_layers_shared_expert),
        cmocka_unit_test(bad_options_are_refused),
    };
    return cmocka_run_group_tests(tests, write_mixtral, remove_mixtral);
}
