#include "tests/support/simulation.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "server/work/batcher.h"
#include "tests/support/test.h"

enum { MAX_LAYERS = 64, MAX_CLIENTS = 512, TOP_K = 8, BATCH_TOKENS = 512 };

static const double reply_seconds = 20e-6;      /* a batch's replies leave one after another */
static const double interlude_seconds = 100e-6; /* between a long batch's chances for one */

static const struct {
    unsigned experts;
    double expert_seconds, token_seconds;
} models[] = {[GRANITE] = {32, 25e-6, 22e-6}, [QWEN3] = {128, 27e-6, 44e-6}};

struct simulated_client {
    struct job job;
    struct clients *kind;
    size_t step;     /* counts its requests, from a random start */
    double sends_at; /* INFINITY while it awaits a reply */
};

static struct {
    struct simulation *simulation;
    struct moed_layer_info layers[MAX_LAYERS];
    struct batcher *batcher;
    struct random random;
    double now, last_reply, computed;
    size_t count;
    struct simulated_client clients[MAX_CLIENTS];
} world;

static double virtual_clock(void)
{
    return world.now;
}

static double batch_seconds(enum simulated_model model, size_t tokens)
{
    double experts = models[model].experts;
    double used = experts * (1 - pow(1 - TOP_K / experts, (double)tokens));

    return 70e-6 + models[model].expert_seconds * used +
           models[model].token_seconds * (double)tokens;
}

double rate_in_step(const struct simulation *simulation)
{
    const struct clients *clients = simulation->clients;
    double count = (double)clients->count;

    return count / (batch_seconds(simulation->model, clients->count * clients->tokens) +
                    count * reply_seconds + clients->pause + clients->jitter +
                    clients->last_pause / (double)clients->layer_count);
}

static size_t calls_of(const struct clients *kind)
{
    return max_size(kind->calls, 1);
}

static bool never(struct job *job)
{
    (void)job;
    return false;
}

static void on_reply(struct job *job, enum status status)
{
    struct simulated_client *client = (struct simulated_client *)job;
    struct clients *kind = client->kind;

    if (status != OK)
        return;
    if (world.now > world.simulation->seconds / 4) {
        kind->rate++;
        kind->mean_wait += job->queue_seconds;
    }
    kind->longest_wait = fmax(kind->longest_wait, job->queue_seconds);

    world.last_reply = fmax(world.last_reply, world.now) + reply_seconds;
    client->sends_at =
        world.last_reply + kind->pause + kind->jitter * random_uniform(&world.random);
    if (++client->step % (kind->layer_count * calls_of(kind)) == 0)
        client->sends_at += kind->last_pause;
    if (kind->ends > 0 && client->sends_at > kind->ends)
        client->sends_at = INFINITY;
}

static size_t random_below(size_t count)
{
    return (size_t)(random_uniform(&world.random) * (double)count);
}

static void send_request(struct simulated_client *client)
{
    static float unused[4096 * TOP_K]; /* for slices to point into */
    const struct clients *kind = client->kind;
    size_t layer = kind->at_random ? random_below(kind->layer_count)
                                   : client->step / calls_of(kind) % kind->layer_count;
    struct moed_span span = {world.simulation->in_order_of_arrival ? MOED_ROUTE : MOED_FORWARD,
                             kind->tokens, TOP_K, unused, .experts = (int32_t *)unused};
    struct error err;

    client->job =
        (struct job){&world.layers[kind->first_layer + layer], span, never, .done = on_reply};
    client->sends_at = INFINITY;
    assert_ok(batcher_submit(world.batcher, &client->job, &err));
}

static struct simulated_client *next_sender(void)
{
    struct simulated_client *next = world.clients;

    for (struct simulated_client *client = next; client < world.clients + world.count; client++)
        next = client->sends_at < next->sends_at ? client : next;
    return next;
}

/* Moves the clock on, and sends the requests that fall due on the way. */
static void pass_until(double time)
{
    for (struct simulated_client *next; (next = next_sender())->sends_at <= time;) {
        world.now = fmax(world.now, next->sends_at);
        send_request(next);
    }
    world.now = fmax(world.now, time);
}

static void run(void *runner, const struct layer_batch *batch)
{
    size_t tokens = 0;

    for (size_t i = 0; i < batch->count; i++) {
        batch->spans[i].overflow = batch->spans[i].tokens;
        tokens += batch->spans[i].tokens;
    }

    double seconds = batch_seconds(world.simulation->model, tokens);
    size_t pieces = batch->is_long ? (size_t)ceil(seconds / interlude_seconds) : 1;
    for (size_t i = 0; i < pieces; i++) {
        pass_until(world.now + seconds / (double)pieces);
        while (batcher_run(world.batcher, runner))
            continue;
    }
}

static void count(void *runner, const struct layer_batch *batch)
{
    (void)runner;
    world.computed += batch->seconds;
}

static void add_clients(struct clients *kind)
{
    assert_in_range(world.count + kind->count, 1, MAX_CLIENTS);
    kind->rate = kind->mean_wait = kind->longest_wait = 0;
    for (size_t i = 0; i < kind->count; i++)
        world.clients[world.count++] = (struct simulated_client){
            .kind = kind,
            .step = random_below(kind->layer_count) * calls_of(kind),
            .sends_at = kind->begins + 1e-3 * random_uniform(&world.random),
        };
}

void simulate(struct simulation *simulation)
{
    const struct moed_model_info model = {.layers = world.layers,
                                          .layer_count = simulation->layers};
    struct batch_runner runner = {run, count, &runner};

    world = (__typeof__(world)){simulation, .random = {.seed = 1}};
    assert_in_range(simulation->layers, 1, MAX_LAYERS);
    for (unsigned i = 0; i < simulation->layers; i++)
        world.layers[i] = (struct moed_layer_info){.index = i,
                                                   .experts = models[simulation->model].experts,
                                                   .top_k = TOP_K,
                                                   .d_model = 1,
                                                   .d_hidden = 512};
    world.batcher = batcher_create(&model, 1 << 20, BATCH_TOKENS, virtual_clock);
    for (size_t i = 0; i < COUNT_OF(simulation->clients); i++)
        add_clients(&simulation->clients[i]);

    while (world.now < simulation->seconds)
        if (!batcher_run(world.batcher, &runner))
            pass_until(fmin(next_sender()->sends_at, batcher_deadline(world.batcher)) + 1e-9);
    batcher_close(world.batcher);
    batcher_destroy(world.batcher);

    simulation->computing = world.computed / world.now;
    for (struct clients *kind = simulation->clients; kind < simulation->clients + 2; kind++) {
        kind->mean_wait /= fmax(kind->rate, 1);
        kind->rate /= world.now - simulation->seconds / 4;
    }
}
