/* The batcher, with seeded random jobs and a stand-in for the layer. `make race` runs it under
 * ThreadSanitizer. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/random.h"
#include "base/workers.h"
#include "server/work/batcher.h"
#include "server/work/budget.h"
#include "tests/support/test.h"

enum { WIDTH = 3, MAX_TOKENS = 50, MAX_TOP_K = 5, OVERFLOWS = -1 };

enum { BATCH_TOKENS = 16, BATCH_PAIRS = 2 * BATCH_TOKENS };
static const struct moed_layer_info layers[] = {
    {.index = 0, .experts = 8, .top_k = 2, .d_model = WIDTH, .d_hidden = 1},
    {.index = 1, .experts = 8, .top_k = 1, .d_model = WIDTH, .d_hidden = 1},
};
static const struct moed_model_info model = {.layers = layers, .layer_count = COUNT_OF(layers)};

/* A test's one thread moves this clock. Each batch takes a millisecond. */
static double virtual_seconds;

static double virtual_clock(void)
{
    return virtual_seconds;
}

struct sample_job {
    struct job job;
    float x[MAX_TOKENS][WIDTH];
    int32_t experts[MAX_TOKENS * MAX_TOP_K];
    float weights[MAX_TOKENS * MAX_TOP_K];
    bool gone;
    enum status status;
    atomic_int done_count;
};

/* What the batches were like. */
struct record {
    size_t last_tokens, last_spans, broken;
    struct batcher *interludes; /* NULL, or the batcher to call in the middle of each batch */
};

static bool is_gone(struct job *job)
{
    return ((struct sample_job *)job)->gone;
}

static void note_done(struct job *job, enum status status)
{
    ((struct sample_job *)job)->status = status;
    ((struct sample_job *)job)->done_count++;
}

/* A token is its layer's index, its place in the job, and the times that it has run. */
static struct job *prepare(struct sample_job *s, size_t layer, size_t tokens, unsigned top_k)
{
    *s = (struct sample_job){.job = {&layers[layer], .abandoned = is_gone, .done = note_done}};
    s->job.span = (struct moed_span){MOED_FORWARD, tokens,     top_k,      s->x[0],
                                     s->x[0],      s->experts, s->weights, .routed = false};
    for (size_t t = 0; t < tokens; t++) {
        s->x[t][0] = (float)layer;
        s->x[t][1] = (float)t;
    }
    return &s->job;
}

static void count(void *context, const struct layer_batch *batch)
{
    struct record *record = context;

    record->last_spans = batch->count;
    record->last_tokens = 0;
    for (size_t i = 0; i < batch->count; i++)
        record->last_tokens += batch->spans[i].tokens;
}

static void run(void *context, const struct layer_batch *batch)
{
    struct record *record = context;
    size_t tokens = 0, pairs = 0;

    virtual_seconds += 0.001;
    if (record->interludes)
        batcher_run(record->interludes, &(struct batch_runner){run, count, record});
    for (struct moed_span *span = batch->spans; span < batch->spans + batch->count; span++) {
        span->overflow = span->tokens;
        for (size_t t = 0; t < span->tokens; t++, tokens++, pairs += span->top_k) {
            const float *x = span->x + t * WIDTH;
            record->broken += x[0] != (float)batch->layer->index;
            span->overflow = x[1] == OVERFLOWS ? t : span->overflow;
            span->weights[t * span->top_k] = x[1];
            span->experts[t * span->top_k] = (int32_t)x[1];
            span->y[t * WIDTH + 2]++;
        }
    }
    record->broken += tokens == 0 || tokens > BATCH_TOKENS || pairs > BATCH_PAIRS;
}

static bool ran_once(const struct sample_job *s)
{
    for (size_t t = 0; t < s->job.span.tokens; t++)
        if (s->x[t][2] != 1 || s->experts[t * s->job.span.top_k] != (int32_t)t ||
            s->weights[t * s->job.span.top_k] != (float)t)
            return false;
    return s->status == OK && s->done_count == 1;
}

static void submit(struct batcher *b, struct job *job)
{
    struct error err;

    assert_ok(batcher_submit(b, job, &err));
}

static void expect_batch(struct batcher *b, size_t spans, size_t tokens)
{
    struct record record = {0};

    batcher_run(b, &(struct batch_runner){run, count, &record});
    assert_int_equal(record.broken, 0);
    assert_int_equal(record.last_spans, spans);
    assert_int_equal(record.last_tokens, tokens);
}

static void a_batch_takes_all_that_waits_for_its_layer(void **state)
{
    struct batcher *b = batcher_create(&model, 1000, BATCH_TOKENS, virtual_clock);
    static struct sample_job s[5];

    (void)state;
    submit(b, prepare(&s[0], 1, 2, 1));
    submit(b, prepare(&s[1], 0, 3, 2));
    submit(b, prepare(&s[2], 1, 7, 1));
    submit(b, prepare(&s[3], 1, 10, 1)); /* does not fit, and a short job is never cut */
    expect_batch(b, 2, 9);
    expect_batch(b, 1, 3);
    expect_batch(b, 1, 10);
    submit(b, prepare(&s[4], 0, 8, 5)); /* here the pairs run out first */
    expect_batch(b, 1, 6);
    expect_batch(b, 1, 2);
    expect_batch(b, 0, 0);
    for (size_t i = 0; i < COUNT_OF(s); i++)
        assert_true(ran_once(&s[i]));
    batcher_destroy(b);
}

static void long_jobs_take_turns_by_slices(void **state)
{
    struct batcher *b = batcher_create(&model, 1000, BATCH_TOKENS, virtual_clock);
    static struct sample_job s[3];

    (void)state;
    submit(b, prepare(&s[0], 0, 36, 2));
    submit(b, prepare(&s[1], 1, 18, 1));
    submit(b, prepare(&s[2], 1, 10, 1)); /* short, but large enough to share the last one's pass */
    expect_batch(b, 1, 16);
    expect_batch(b, 1, 16);
    expect_batch(b, 2, 12);
    assert_true(ran_once(&s[1]) && ran_once(&s[2]));
    expect_batch(b, 1, 16);
    expect_batch(b, 1, 4);
    assert_true(ran_once(&s[0]));
    batcher_destroy(b);
}

static void with_one_layer_in_use_a_token_queues_with_the_long_jobs(void **state)
{
    struct batcher *b = batcher_create(&model, 1000, BATCH_TOKENS, virtual_clock);
    static struct sample_job s[2];

    (void)state;
    for (int i = 0; i < 100; i++) { /* until the other layer counts as unused */
        submit(b, prepare(&s[0], 0, 1, 2));
        expect_batch(b, 1, 1);
    }
    submit(b, prepare(&s[0], 0, 18, 2));
    submit(b, prepare(&s[1], 0, 1, 2));
    expect_batch(b, 1, 16);
    expect_batch(b, 1, 1);
    expect_batch(b, 1, 2);
    assert_true(ran_once(&s[0]) && ran_once(&s[1]));
    batcher_destroy(b);
}

/* A long batch of 3 ms, during which a short job arrives and gets a chance to run. */
struct interrupted_batch {
    struct record record;
    struct batcher *batcher;
    struct sample_job *newcomer;
};

static void run_interrupted(void *context, const struct layer_batch *batch)
{
    struct interrupted_batch *it = context;

    virtual_seconds += 0.002;
    submit(it->batcher, prepare(it->newcomer, 0, 1, 2));
    assert_true(batcher_run(it->batcher, &(struct batch_runner){run, count, &it->record}));
    assert_true(ran_once(it->newcomer));
    run(&it->record, batch);
}

static void an_interlude_counts_as_waiting_for_the_long_job(void **state)
{
    struct batcher *b = batcher_create(&model, 1000, BATCH_TOKENS, virtual_clock);
    static struct sample_job longest, shortest;
    struct interrupted_batch it = {.batcher = b, .newcomer = &shortest};

    (void)state;
    submit(b, prepare(&longest, 0, 32, 2));
    while (batcher_run(b, &(struct batch_runner){run_interrupted, count, &it}))
        continue;
    assert_true(ran_once(&longest));
    assert_float_equal(longest.job.compute_seconds, 0.006, 1e-6);
    assert_float_equal(longest.job.queue_seconds, 0.002, 1e-6);
    assert_float_equal(shortest.job.compute_seconds, 0.001, 1e-6);
    assert_float_equal(shortest.job.queue_seconds, 0, 1e-6);
    batcher_destroy(b);
}

static void the_queue_is_bounded_and_leaves_room_beside_the_longest(void **state)
{
    struct batcher *b = batcher_create(&model, 40, BATCH_TOKENS, virtual_clock);
    static struct sample_job s[4];
    struct error err;

    (void)state;
    submit(b, prepare(&s[0], 0, 4, 2));
    submit(b, prepare(&s[1], 0, 40, 2));
    submit(b, prepare(&s[2], 0, 3, 4)); /* counts twice */
    assert_int_equal(batcher_queued(b), 40);
    assert_int_equal(batcher_submit(b, prepare(&s[3], 0, 1, 1), &err), ERR_BUSY);

    batcher_close(b);
    assert_int_equal(batcher_submit(b, &s[3].job, &err), ERR_BUSY);
    for (size_t i = 0; i < 3; i++)
        assert_true(s[i].done_count == 1 && s[i].status == ERR_BUSY);
    assert_int_equal(s[3].done_count, 0);
    batcher_destroy(b);
}

static void a_failed_job_gives_up_its_other_slices(void **state)
{
    struct batcher *b = batcher_create(&model, 1000, BATCH_TOKENS, virtual_clock);
    static struct sample_job overflowing, left;

    (void)state;
    prepare(&overflowing, 0, 50, 2);
    overflowing.x[20][1] = OVERFLOWS;
    submit(b, &overflowing.job);
    submit(b, prepare(&left, 1, 50, 1));
    expect_batch(b, 1, 16);
    expect_batch(b, 1, 16);
    expect_batch(b, 1, 16);
    assert_true(overflowing.status == ERR_OVERFLOW && overflowing.job.span.overflow == 20);

    left.gone = true;
    virtual_seconds += 0.01; /* only a job that has waited is asked */
    expect_batch(b, 0, 0);
    assert_true(left.done_count == 1 && left.status == ERR_CANCELLED);
    assert_int_equal(batcher_queued(b), 0);
    batcher_destroy(b);
}

static void a_short_job_is_dropped_only_after_a_longer_wait_than_any_hold(void **state)
{
    struct batcher *b = batcher_create(&model, 1000, BATCH_TOKENS, virtual_clock);
    static struct sample_job older, newer;

    (void)state;
    submit(b, prepare(&older, 0, 1, 2));
    virtual_seconds += 1;
    submit(b, prepare(&newer, 0, 1, 2));
    virtual_seconds += ELEVATOR_MAX_HOLD + 0.05;
    older.gone = newer.gone = true;
    expect_batch(b, 1, 1);
    assert_int_equal(older.status, ERR_CANCELLED);
    assert_true(ran_once(&newer));
    batcher_destroy(b);
}

static void count_wake(void *wakes)
{
    ++*(int *)wakes;
}

static void a_job_that_wakes_the_compute_thread_calls_back(void **state)
{
    struct batcher *b = batcher_create(&model, 1000, BATCH_TOKENS, virtual_clock);
    static struct sample_job s;
    int wakes = 0;

    (void)state;
    batcher_on_wake(b, count_wake, &wakes);
    submit(b, prepare(&s, 0, 1, 2)); /* the compute thread has not slept yet */
    expect_batch(b, 1, 1);
    assert_int_equal(wakes, 0);

    /* With the clock set back, the sleep times out at once, and still counts as one. */
    virtual_seconds = batcher_deadline(b) - 1e-6;
    batcher_await(b);
    submit(b, prepare(&s, 0, 1, 2));
    assert_int_equal(wakes, 1);
    batcher_close(b);
    batcher_destroy(b);
}

/* Many threads at once, in the daemon's pattern: a buffer, a worker, and then the batcher. */

struct client {
    struct worker_task task;
    struct batcher *batcher;
    struct workers *workers;
    struct budget *budget;
    struct random random;
    struct sample_job *sample;
    atomic_size_t answered;
    size_t wrong;
    pthread_t thread;
};

static size_t pick(struct client *client, size_t count)
{
    return (size_t)(random_uniform(&client->random) * (double)count);
}

static void number_token(void *sample, size_t token)
{
    ((struct sample_job *)sample)->x[token][1] += 1;
}

static void submit_on_worker(struct worker_task *task)
{
    struct client *client = (struct client *)task;
    struct error err;

    /* The job only comes out right if each piece runs exactly once. */
    for (size_t t = 0; t < client->sample->job.span.tokens; t++)
        client->sample->x[t][1] -= 1;
    workers_share(client->workers, client->sample->job.span.tokens, number_token, client->sample);
    if (batcher_submit(client->batcher, &client->sample->job, &err) != OK)
        note_done(&client->sample->job, ERR_BUSY);
}

static void *be_client(void *context)
{
    struct client *client = context;
    struct buffer buffer;
    struct error err;

    while (!batcher_closed(client->batcher)) {
        size_t bytes = sizeof(struct sample_job) << pick(client, 6);
        if (buffer_take(&buffer, client->budget, bytes, &err) != OK)
            continue;
        struct sample_job *s = client->sample = (struct sample_job *)buffer.bytes;
        prepare(s, pick(client, 2), 1 + pick(client, MAX_TOKENS), 1 + pick(client, MAX_TOP_K));
        workers_submit(client->workers, &client->task);
        while (s->done_count == 0)
            sched_yield();
        client->wrong += s->status != ERR_BUSY && !ran_once(s);
        client->answered += s->status == OK;
        buffer_release(&buffer);
    }
    return NULL;
}

static void *compute(void *batcher)
{
    struct record record = {.interludes = batcher};

    while (!batcher_closed(batcher))
        if (!batcher_run(batcher, &(struct batch_runner){run, count, &record}))
            batcher_await(batcher);
    return record.broken ? batcher : NULL;
}

static void every_job_is_done_once_whenever_it_closes(void **state)
{
    (void)state;
    for (uint64_t round = 0; round < 10; round++) {
        struct batcher *b = batcher_create(&model, 200, BATCH_TOKENS, clock_now);
        struct workers *workers = workers_start(2);
        struct budget *budget = budget_create(2 << 20);
        struct client clients[6];
        pthread_t computer;
        void *broken;

        assert_int_equal(pthread_create(&computer, NULL, compute, b), 0);
        usleep(round * 1000); /* so that it is sometimes asleep */
        for (size_t i = 0; i < COUNT_OF(clients); i++) {
            clients[i] = (struct client){
                {submit_on_worker, NULL}, b, workers, budget, .random = {round << 8 | i, 0}};
            assert_int_equal(pthread_create(&clients[i].thread, NULL, be_client, &clients[i]), 0);
        }
        while (clients[0].answered < 4 * round)
            usleep(100);
        batcher_close(b);
        workers_stop(workers);

        pthread_join(computer, &broken);
        assert_null(broken);
        for (size_t i = 0; i < COUNT_OF(clients); i++) {
            pthread_join(clients[i].thread, NULL);
            assert_int_equal(clients[i].wrong, 0);
        }
        assert_int_equal(budget_used(budget), 0);
        budget_destroy(budget);
        workers_destroy(workers);
        batcher_destroy(b);
    }
}

enum { UPLOAD_BUDGET = 4 << 20, UPLOADERS = 8, UPLOAD_ROUNDS = 60 };

struct uploader {
    struct budget *budget;
    pthread_barrier_t *start;
    struct random random;
    size_t wrong;
    bool finished[UPLOAD_ROUNDS];
};

static bool upload(struct uploader *uploader, size_t final_size, bool chunked)
{
    struct buffer buffer = {0};
    struct error err;

    for (size_t size = 0, piece; size < final_size; size += piece) {
        piece =
            min_size(1 + (size_t)(random_uniform(&uploader->random) * 20000), final_size - size);
        if (buffer_grow(&buffer, uploader->budget, size + piece, chunked ? 0 : final_size, &err) !=
            OK)
            return false;
        for (size_t i = size; i < size + piece; i++)
            buffer.bytes[i] = (char)(i % 251);
        uploader->wrong += budget_used(uploader->budget) > UPLOAD_BUDGET;
        sched_yield();
    }
    for (size_t i = 0; i < final_size; i++)
        uploader->wrong += buffer.bytes[i] != (char)(i % 251);
    buffer_release(&buffer);
    return true;
}

/* The largest uploads do not fit together, and the middle ones are reused as spares. */
static void *be_uploader(void *context)
{
    static const size_t sizes[] = {UPLOAD_BUDGET / 8 * (size_t)BODY_EIGHTHS, 100000, 100000, 9000,
                                   70000};
    struct uploader *uploader = context;

    for (size_t round = 0; round < UPLOAD_ROUNDS; round++) {
        pthread_barrier_wait(uploader->start);
        uploader->finished[round] =
            upload(uploader, sizes[round % COUNT_OF(sizes)], round % 3 == 0);
    }
    return NULL;
}

static void of_uploads_that_grow_together_one_always_finishes_intact(void **state)
{
    struct budget *budget = budget_create(UPLOAD_BUDGET);
    struct uploader uploaders[UPLOADERS];
    pthread_t threads[UPLOADERS];
    pthread_barrier_t start;

    (void)state;
    pthread_barrier_init(&start, NULL, UPLOADERS);
    for (size_t i = 0; i < UPLOADERS; i++) {
        uploaders[i] = (struct uploader){budget, &start, .random = {i, 0}};
        assert_int_equal(pthread_create(&threads[i], NULL, be_uploader, &uploaders[i]), 0);
    }
    for (size_t i = 0; i < UPLOADERS; i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(uploaders[i].wrong, 0);
    }
    for (size_t round = 0; round < UPLOAD_ROUNDS; round++) {
        size_t finished = 0;
        for (size_t i = 0; i < UPLOADERS; i++)
            finished += uploaders[i].finished[round];
        assert_true(finished > 0);
    }
    assert_int_equal(budget_used(budget), 0);
    budget_destroy(budget);
    pthread_barrier_destroy(&start);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_batch_takes_all_that_waits_for_its_layer),
        cmocka_unit_test(long_jobs_take_turns_by_slices),
        cmocka_unit_test(with_one_layer_in_use_a_token_queues_with_the_long_jobs),
        cmocka_unit_test(an_interlude_counts_as_waiting_for_the_long_job),
        cmocka_unit_test(the_queue_is_bounded_and_leaves_room_beside_the_longest),
        cmocka_unit_test(a_failed_job_gives_up_its_other_slices),
        cmocka_unit_test(a_short_job_is_dropped_only_after_a_longer_wait_than_any_hold),
        cmocka_unit_test(a_job_that_wakes_the_compute_thread_calls_back),
        cmocka_unit_test(every_job_is_done_once_whenever_it_closes),
        cmocka_unit_test(of_uploads_that_grow_together_one_always_finishes_intact),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
