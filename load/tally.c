#include "load/tally.h"

#include <math.h>
#include <stdlib.h>

/* A wait is a stall if it is this long, and also this many times the median latency. Anything less
 * is the ordinary spread of latencies, which needs no correction. */
enum { STALL_MS = 100, STALL_MEDIANS = 10 };

enum status tally_start(struct tally *tally, const struct target *target, struct error *err)
{
    enum { HISTOGRAMS = 5 };
    struct latency_histogram *histograms = calloc(HISTOGRAMS, sizeof *histograms);

    *tally = (struct tally){.target = target, .answers = histograms};
    if (!histograms)
        return fail(err, ERR_MEMORY, "no memory for the latencies");
    tally->waits = &histograms[1];
    tally->generation.between_tokens = &histograms[2];
    tally->generation.first_token = &histograms[3];
    tally->generation.prefill = &histograms[4];

    tally->layers = calloc(target->layer_count, sizeof *tally->layers);
    if (!tally->layers)
        return fail(err, ERR_MEMORY, "out of memory");
    for (size_t i = 0; i < target->layer_count; i++)
        TRY(expert_load_start(&tally->layers[i], &target->layers[i], err));
    return OK;
}

void tally_release(struct tally *tally)
{
    for (size_t i = 0; tally->layers && i < tally->target->layer_count; i++)
        free(tally->layers[i].expert_tokens);
    free(tally->layers);
    free(tally->answers); /* and with it the other histograms */
    free(tally->long_waits);
}

/* Adds the wait of a request that was sent to tally->waits. In a flat-out run, a wait of STALL_MS
 * or more is also kept in long_waits, for tally_finish. Fails only if memory runs out. */
static enum status add_wait(struct tally *tally, struct request_wait wait, struct error *err)
{
    histogram_add(tally->waits, wait.ms);
    if (tally->rate > 0 || has_streams(tally->target->options) || wait.ms < STALL_MS)
        return OK;

    if (tally->long_wait_count == tally->long_wait_room) {
        size_t room = max_size(256, 2 * tally->long_wait_room);
        struct request_wait *grown = reallocarray(tally->long_waits, room, sizeof *grown);
        if (!grown)
            return fail(err, ERR_MEMORY, "no memory for %zu latencies", room);
        tally->long_waits = grown;
        tally->long_wait_room = room;
    }
    tally->long_waits[tally->long_wait_count++] = wait;
    return OK;
}

enum status tally_answer(struct tally *tally, const struct answered_request *answer,
                         struct error *err)
{
    tally->answered++;
    tally->tokens += answer->tokens;
    tally->on_time += answer->wait.ms <= tally->target->options->p99_ms;
    tally->queue_ms += answer->queue_ms;
    tally->compute_ms += answer->compute_ms;
    histogram_add(tally->answers, answer->wait.ms);
    expert_load_add(&tally->layers[answer->layer], answer->experts, answer->tokens);
    return add_wait(tally, answer->wait, err);
}

enum status tally_timeout(struct tally *tally, struct request_wait wait, struct error *err)
{
    tally->timed_out++;
    return add_wait(tally, wait, err);
}

void tally_unsent(struct tally *tally, double waited_ms)
{
    tally->unsent++;
    histogram_add(tally->waits, waited_ms);
}

void tally_finish(struct tally *tally)
{
    double median = histogram_percentile(tally->answers, 50);
    double sending_ms = 1000 * tally->sending_seconds;

    tally->waits->endless = tally->refused + tally->failed - tally->timed_out;
    for (size_t i = 0; tally->answered && i < tally->long_wait_count; i++) {
        struct request_wait stall = tally->long_waits[i];
        if (stall.ms < STALL_MEDIANS * median)
            continue;
        /* No request would have been sent after the end, however long the stall went on. */
        size_t missed = (size_t)(fmax(0, fmin(stall.ms, sending_ms - stall.due_ms)) / median);
        for (size_t n = 1; n <= missed; n++)
            histogram_add(tally->waits, stall.ms - (double)n * median);
        tally->held_back += missed;
    }
}

bool tally_meets_target(const struct tally *tally)
{
    const struct load_options *options = tally->target->options;
    size_t due = tally->waits->count + tally->waits->endless;

    if (!tally->streams)
        return tally->on_time > 0 && tally->on_time >= divide_up(due * 99, 100);

    /* The p99 of an empty histogram is NaN, which neither meets a target nor misses it. */
    double between = histogram_percentile(tally->generation.between_tokens, 99);
    double first = histogram_percentile(tally->generation.first_token, 99);
    return (between <= options->p99_ms || options->reply_tokens == 1) &&
           !(first > options->first_token_ms);
}

enum status tally_judge(const struct tally *tally, struct error *err)
{
    if (tally->failed)
        return fail(err, ERR_SYSTEM, "%zu of %zu requests failed; the first: %s", tally->failed,
                    tally->failed + tally->refused + tally->answered, tally->first_failure.message);
    if (tally->refused && !tally->answered)
        return fail(err, ERR_BUSY, "all %zu requests were refused with 503", tally->refused);
    return OK;
}
