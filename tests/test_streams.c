/* How the batcher schedules streams and prefills, on a virtual clock. */
#include "server/work/elevator.h"
#include "tests/support/simulation.h"
#include "tests/support/test.h"

#define MS 1e-3

#define assert_at_least(value, least)                                       \
    do {                                                                    \
        if (!((value) >= (least)))                                          \
            fail_msg("%s is %g, below %g", #value, value, (double)(least)); \
    } while (0)

static struct clients streams(size_t count, size_t layers, double pause)
{
    return (struct clients){count, 1, 0, layers, pause, .jitter = pause / 5};
}

static struct simulation run(size_t layers, struct clients first, struct clients second)
{
    struct simulation simulation = {layers, 2, .clients = {first, second}};

    simulate(&simulation);
    return simulation;
}

/* The same traffic, served first come, first served. */
static struct simulation in_order(struct simulation simulation)
{
    simulation.in_order_of_arrival = true;
    simulate(&simulation);
    return simulation;
}

static const struct clients nobody;

static void streams_come_into_step(void **state)
{
    const struct clients cases[] = {
        streams(16, 24, 0.05 * MS),
        streams(16, 24, 0.5 * MS),
        streams(64, 24, 0.05 * MS),
        streams(64, 24, 0.5 * MS),
        {16, 1, 4, 10, .pause = 0.5 * MS},                     /* on some of the layers */
        {16, 1, 0, 24, 0.5 * MS, .last_pause = 3 * MS},        /* with a head to compute */
        {16, 4, 0, 24, .pause = 0.5 * MS},                     /* with draft tokens */
        {64, 1, 0, 24, .pause = 0.3 * MS, .jitter = 1.2 * MS}, /* with uneven pauses */
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct simulation s = run(24, cases[i], nobody);
        assert_at_least(s.clients[0].rate, 0.95 * rate_in_step(&s));
        assert_at_least(s.clients[0].rate, 1.3 * in_order(s).clients[0].rate);
    }
}

static void streams_come_into_step_on_a_few_large_layers(void **state)
{
    const struct clients cases[] = {streams(16, 8, 0.05 * MS), streams(16, 8, 0.5 * MS),
                                    streams(64, 8, 0.05 * MS), streams(64, 8, 0.5 * MS)};

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct simulation s = {8, 4, .clients = {cases[i]}, QWEN3};
        simulate(&s);
        assert_at_least(s.clients[0].rate, 0.95 * rate_in_step(&s));
    }
}

/* The elevator expects only 8 of the 16, and must not take the other 8 for strays of those. */
static void streams_come_into_step_after_fewer_streams(void **state)
{
    struct simulation s = {24, 4, .clients = {streams(8, 24, 0.5 * MS), streams(16, 24, 0.5 * MS)}};

    (void)state;
    s.clients[0].ends = s.clients[1].begins = 1;
    simulate(&s);
    assert_at_least(s.clients[1].rate,
                    0.9 * run(24, streams(16, 24, 0.5 * MS), nobody).clients[0].rate);
}

static void a_lone_stream_never_waits(void **state)
{
    const struct clients cases[] = {
        streams(1, 24, 0.01 * MS),
        {1, 1, 3, 5, .pause = 0.01 * MS},
        {1, 8, 0, 24, .pause = 0.01 * MS, .calls = 2},
        {1, 1, 0, 2, .pause = 0.01 * MS, .at_random = true},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_true(run(24, cases[i], nobody).clients[0].longest_wait < 1e-8);
}

static void traffic_that_cannot_gain_does_not_lose(void **state)
{
    const struct clients cases[] = {
        {16, 1, 0, 24, 0.05 * MS, .at_random = true},
        {64, 1, 0, 4, 0.05 * MS, .at_random = true},
        {16, 1, 0, 2, 0.05 * MS, .at_random = true},
        {400, 1, 0, 3, .jitter = 60 * MS, .at_random = true}, /* nearly Poisson arrivals */
        streams(16, 1, 0.05 * MS),
        streams(200, 8, 0.5 * MS), /* so deep a queue batches well by itself */
        {200, 1, 0, 8, 0.5 * MS, 0.1 * MS, .last_pause = 5 * MS},
        streams(2, 24, 0.5 * MS), /* each fills the other's pause */
        {16, 1, 0, 24, .pause = 3 * MS, .jitter = 4 * MS},
        {16, 1, 0, 24, .pause = 0.1 * MS, .calls = 2},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct simulation s = run(cases[i].layer_count, cases[i], nobody), plain = in_order(s);
        assert_at_least(s.clients[0].rate, 0.97 * plain.clients[0].rate);
        assert_at_least(1.15 * plain.clients[0].mean_wait, s.clients[0].mean_wait);
    }
}

/* These are a third of a model's layers, and a stream spends 60 ms at the other two machines. */
static void the_streams_of_a_cluster_stay_spread_out(void **state)
{
    struct clients clients = {64, 1, 0, 8, 0.5 * MS, 0.1 * MS, .last_pause = 60 * MS};
    struct simulation s = run(8, clients, nobody);

    (void)state;
    assert_at_least(s.clients[0].rate, 1.07 * rate_in_step(&s));
    assert_at_least(s.clients[0].rate, 0.95 * in_order(s).clients[0].rate);
}

/* So many streams on so few layers make full batches by themselves, and keep the team busy. */
static void a_deep_queue_is_left_alone(void **state)
{
    (void)state;
    for (enum simulated_model model = GRANITE; model <= QWEN3; model++) {
        struct simulation s = {4, 2, .clients = {streams(400, 4, 0.5 * MS)}, .model = model};
        simulate(&s);
        assert_at_least(s.clients[0].rate, 0.95 * in_order(s).clients[0].rate);
    }
}

/* The first clients make the elevator rest, as a cluster's do, and have left when the next come.
 */
static void a_rest_ends_when_the_load_changes(void **state)
{
    struct clients cluster = {8, 1, 0, 8, 0.05 * MS, .last_pause = 20 * MS, .ends = 0.4};
    struct clients later = streams(16, 8, 0.05 * MS);

    (void)state;
    later.begins = 0.42;
    struct simulation s = run(8, cluster, later);
    assert_at_least(s.clients[1].rate,
                    0.9 * run(8, streams(16, 8, 0.05 * MS), nobody).clients[0].rate);
}

static void other_clients_do_not_lose_beside_streams_in_step(void **state)
{
    const struct clients cases[] = {
        {1, 1, 0, 24, .pause = 5 * MS, .at_random = true},
        {1, 1, 5, 1, .pause = 0.05 * MS},
        {4, 1, 12, 12, .pause = 0.5 * MS}, /* on layers that the streams never reach */
        streams(2, 12, 1.2 * MS),          /* too slow to keep up */
        streams(2, 12, 5 * MS),
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct simulation s = run(24, streams(16, 12, 0.5 * MS), cases[i]), plain = in_order(s);
        assert_at_least(s.clients[0].rate, plain.clients[0].rate);
        assert_at_least(s.clients[1].rate, 0.97 * plain.clients[1].rate);
    }
}

/* A lap of so many streams takes about 0.7 seconds. */
static void nobody_is_held_for_longer_than_the_limit(void **state)
{
    struct simulation s = {64, 4, .clients = {streams(500, 64, 0.5 * MS)}};

    (void)state;
    simulate(&s);
    assert_at_least(s.clients[0].longest_wait, ELEVATOR_MAX_HOLD);
    assert_at_least(ELEVATOR_MAX_HOLD + 50 * MS, s.clients[0].longest_wait);
}

static void decoding_and_prefill_share_the_time(void **state)
{
    const struct clients prefill = {1, 2000, 0, 24, .pause = 1 * MS};
    const struct clients cases[] = {streams(1, 24, 0.05 * MS), streams(1, 24, 0.5 * MS),
                                    streams(16, 24, 0.05 * MS), streams(100, 24, 0.5 * MS)};
    const double prefill_alone = run(24, prefill, nobody).clients[0].rate;

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct simulation s = run(24, cases[i], prefill);
        assert_at_least(s.clients[0].rate, 0.45 * run(24, cases[i], nobody).clients[0].rate);
        assert_at_least(s.clients[1].rate, 0.45 * prefill_alone);
        assert_float_equal(s.computing, 0.975, 0.025); /* no interlude counts twice */
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(streams_come_into_step),
        cmocka_unit_test(streams_come_into_step_on_a_few_large_layers),
        cmocka_unit_test(streams_come_into_step_after_fewer_streams),
        cmocka_unit_test(a_lone_stream_never_waits),
        cmocka_unit_test(traffic_that_cannot_gain_does_not_lose),
        cmocka_unit_test(the_streams_of_a_cluster_stay_spread_out),
        cmocka_unit_test(a_deep_queue_is_left_alone),
        cmocka_unit_test(a_rest_ends_when_the_load_changes),
        cmocka_unit_test(other_clients_do_not_lose_beside_streams_in_step),
        cmocka_unit_test(nobody_is_held_for_longer_than_the_limit),
        cmocka_unit_test(decoding_and_prefill_share_the_time),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
