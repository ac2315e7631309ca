/* Looking ahead: with the real engine on a virtual clock, and then in the daemon. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/random.h"
#include "server/work/look_ahead.h"
#include "tests/support/test.h"
#include "tests/support/wire.h"

#define MODEL "tests/models/four_layers.json"

enum { LAYERS = 4, WIDTH = 64, HIDDEN = 32, TOP_K = 4, CACHE = 1 << 20 };

enum calls { FORWARD_CALLS, EXPERTS_CALLS, PROJECTION_CALLS };

/* One stream, and the world that it meets. */
struct walk {
    enum calls calls;
    bool unrelated;   /* each layer gets a new token; otherwise all get the same */
    bool interrupted; /* the next request is always there already */
    double pause;     /* 0 means 0.5 ms */
    double warm_cost; /* the seconds that warming adds to a step; below 0 if it helps */
};

static struct {
    struct moed_model *model;
    const struct moed_model_info *info;
    struct moed_workspace *workspace;
    struct stats *stats;
    struct look_ahead *ahead;
    struct random random;
    double now;
} rig;

static int load_model(void **state)
{
    const struct moed_options options = {MODEL, "all", .random_weights = true};
    struct error err;

    (void)state;
    assert_ok(moed_open(&options, &rig.model, err.message));
    assert_ok(moed_load(rig.model, 1, NULL, NULL, err.message));
    assert_ok(moed_workspace_create(rig.model, 1, 0, &rig.workspace, err.message));
    rig.info = moed_describe(rig.model);
    return 0;
}

static void forget(void)
{
    look_ahead_destroy(rig.ahead);
    stats_destroy(rig.stats);
}

static int close_model(void **state)
{
    (void)state;
    forget();
    moed_workspace_destroy(rig.workspace);
    moed_close(rig.model);
    return 0;
}

static void start_afresh(size_t cache_bytes)
{
    forget();
    rig.stats = stats_create(rig.info);
    rig.ahead = look_ahead_create(rig.info, cache_bytes, rig.workspace, rig.stats);
    rig.random = (struct random){.seed = 1};
    rig.now = 1;
}

static void run_span(size_t layer, struct moed_span span)
{
    const struct moed_layer_info *layers = rig.info->layers;
    const struct layer_batch batch = {&layers[layer], &span, 1,
                                      .next_layer = &layers[(layer + 1) % LAYERS]};
    struct error err;

    look_ahead_before(rig.ahead, &batch, rig.now);
    assert_ok(moed_run(rig.workspace, layers[layer].handle, &span, 1, err.message));
    rig.now += 0.3e-3 * (1 + random_uniform(&rig.random) / 2);
    look_ahead_after(rig.ahead, &batch, rig.now);
}

/* Makes a stream's calls to one layer. As in the daemon, the outputs overwrite the token. */
static void call_layer(enum calls calls, size_t layer, const float *token)
{
    float x[WIDTH], weights[TOP_K], hidden[TOP_K * HIDDEN], outputs[TOP_K * WIDTH];
    int32_t experts[TOP_K];
    struct moed_span span = {MOED_ROUTE, 1, TOP_K, x, x, experts, weights, .routed = false};

    memcpy(x, token, sizeof x);
    if (calls != FORWARD_CALLS)
        run_span(layer, span);
    if (calls == PROJECTION_CALLS) {
        run_span(layer, (struct moed_span){MOED_PROJECT, 1, TOP_K, x, hidden, experts,
                                           .projection = MOED_UP});
        run_span(layer, (struct moed_span){MOED_PROJECT, TOP_K, 1, hidden, outputs, experts,
                                           .projection = MOED_DOWN});
    } else {
        span.operation = calls == FORWARD_CALLS ? MOED_FORWARD : MOED_EXPERTS;
        run_span(layer, span);
    }
}

static bool is_interrupted(void *walk)
{
    return ((const struct walk *)walk)->interrupted;
}

/* Takes so many steps, and returns the share of them in which a layer was warmed. */
static double take_steps(struct walk walk, size_t steps)
{
    const uint64_t first_count = rig.stats->look_ahead.warmed_layers;

    for (size_t step = 0; step < steps; step++) {
        float *token = random_floats(walk.unrelated ? step : 0, WIDTH);
        uint64_t count = rig.stats->look_ahead.warmed_layers;

        call_layer(walk.calls, step % LAYERS, token);
        look_ahead_use_pause(rig.ahead, is_interrupted, &walk);
        rig.now += walk.pause ? walk.pause : 0.5e-3;
        rig.now += rig.stats->look_ahead.warmed_layers > count ? walk.warm_cost : 0;
        free(token);
    }
    return (double)(rig.stats->look_ahead.warmed_layers - first_count) / (double)steps;
}

static void a_token_that_does_not_change_is_guessed_right_for_every_call(void **state)
{
    (void)state;
    for (enum calls calls = FORWARD_CALLS; calls <= PROJECTION_CALLS; calls++) {
        start_afresh(CACHE);
        assert_true(take_steps((struct walk){calls, .warm_cost = -0.2e-3}, 400) > 0.8);
        assert_in_range(rig.stats->look_ahead.guesses, 320 * TOP_K, 400 * TOP_K);
        assert_int_equal(rig.stats->look_ahead.hits, rig.stats->look_ahead.guesses);
    }
}

static void wrong_guesses_turn_it_off_until_they_are_right_again(void **state)
{
    (void)state;
    start_afresh(CACHE);
    assert_true(take_steps((struct walk){.unrelated = true, .warm_cost = -0.2e-3}, 400) < 0.05);
    assert_in_range(rig.stats->look_ahead.guesses, 1, 400 * TOP_K / 5);
    assert_true(rig.stats->look_ahead.hits < rig.stats->look_ahead.guesses / 5);
    assert_true(take_steps((struct walk){.warm_cost = -0.2e-3}, 400) > 0.7);
}

static void it_is_on_only_while_it_makes_steps_faster(void **state)
{
    const struct walk helps = {.warm_cost = -0.1e-3}, hurts = {.warm_cost = 0.1e-3};

    (void)state;
    start_afresh(CACHE);
    assert_true(take_steps(hurts, 4000) < 0.02);
    take_steps(helps, 2200); /* the last verdict runs out */
    assert_true(take_steps(helps, 4000) > 0.98);

    /* Where the pauses change, it does not wait for that. */
    assert_true(take_steps((struct walk){.pause = 0.05e-3, .warm_cost = 0.05e-3}, 400) < 0.3);
    assert_true(take_steps(helps, 400) > 0.7);
}

static void nothing_is_read_without_a_pause_or_without_room(void **state)
{
    (void)state;
    start_afresh(CACHE);
    take_steps((struct walk){.interrupted = true}, 100);
    assert_int_equal(rig.stats->look_ahead.guesses + rig.stats->look_ahead.warmed_layers, 0);

    start_afresh(3 * WIDTH * HIDDEN); /* a byte for each weight of an expert, which takes more */
    take_steps((struct walk){0}, 100);
    assert_int_equal(rig.stats->look_ahead.guesses + rig.stats->look_ahead.warmed_layers, 0);
}

static void the_daemon_looks_ahead_unless_told_not_to_and_replies_alike(void **state)
{
    struct daemon *with = daemon_start(LIST(MODEL, "--random-weights", "--layers=all"));
    struct daemon *without =
        daemon_start(LIST(MODEL, "--random-weights", "--layers=all", "--no-look-ahead"));
    float *x = random_floats(1, WIDTH);
    char text[64];

    (void)state;
    for (size_t step = 0; step < 40 || daemon_figure(with, "look_ahead", "hits") == 0; step++) {
        assert_true(step < 10000);
        snprintf(text, sizeof text, "/v1/layers/%zu/forward", step % LAYERS);
        struct answer expected = post_body(without, text, tokens_as_npy(x, 1, WIDTH), NULL);
        assert_same(post_body(with, text, tokens_as_npy(x, 1, WIDTH), NULL), expected);
        answer_free(expected);
        usleep(500);
    }
    assert_answer(daemon_get(with, "/v1/stats"), 200, "\"hit_rate\":1");
    snprintf(text, sizeof text, "\nmoed_look_ahead_hits_total %zu\n",
             daemon_figure(with, "look_ahead", "guesses"));
    assert_answer(daemon_get(with, "/metrics"), 200, text);
    assert_answer(daemon_get(without, "/v1/stats"), 200,
                  "{\"warmed_layers\":0,\"guesses\":0,\"hits\":0,\"hit_rate\":null}");
    free(x);
    daemon_stop(with);
    daemon_stop(without);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_token_that_does_not_change_is_guessed_right_for_every_call),
        cmocka_unit_test(wrong_guesses_turn_it_off_until_they_are_right_again),
        cmocka_unit_test(it_is_on_only_while_it_makes_steps_faster),
        cmocka_unit_test(nothing_is_read_without_a_pause_or_without_room),
        cmocka_unit_test(the_daemon_looks_ahead_unless_told_not_to_and_replies_alike),
    };

    return cmocka_run_group_tests(tests, load_model, close_model);
}
