#include "load/arrivals.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"

struct arrivals {
    struct run *run;
    double next_due; /* of the oldest request not yet sent; INFINITY once sending is over */

    size_t *idle; /* indexes of connections: a stack, so that a light load opens few sockets */
    size_t idle_count;

    /* A ring, as long as the list of connections, of requests that were made ahead of time, so that
     * making a body seldom delays sending it. made and sent count the requests put in and taken
     * out. */
    struct message *stock;
    size_t made, sent;
};

/* Makes the next request, and adds it to the stock. The same tokens go to each layer in turn. */
static enum status make_message(struct arrivals *a, struct error *err)
{
    struct traffic *traffic = a->run->traffic;
    size_t layers = traffic->target->layer_count, tokens = traffic->target->options->tokens;
    size_t nth = traffic->requests_made;
    struct layer_call call = {nth % layers, nth / layers * tokens, tokens, 1};

    return traffic_make(traffic, call, &a->stock[a->made++ % a->run->connections.count], err);
}

/* Whether to make another request ahead of time. All the requests in flight may be answered
 * together, by one batch of the daemon's, so the stock should hold a successor for each. None is
 * wanted once sending is over. */
static bool wants_stock(const struct arrivals *a)
{
    return isfinite(a->next_due) && a->made - a->sent < max_size(a->run->connections.in_flight, 1);
}

/* Starts the request that is due on an idle connection. It comes from the stock, or is made now if
 * that is empty. */
static enum status send_request(struct arrivals *a, struct error *err)
{
    struct connections *connections = &a->run->connections;
    struct connection *connection = &connections->list[a->idle[--a->idle_count]];

    if (a->sent == a->made)
        TRY(make_message(a, err));
    struct message *next = &a->stock[a->sent++ % connections->count], spent = connection->message;
    connection->message = *next;
    *next = spent;
    return connection_post(connections, connection, a->run->traffic, a->next_due, err);
}

/* Sets when the next request is due: after a random pause, or at once in a flat-out run. */
static void schedule_next(struct arrivals *a)
{
    double rate = a->run->tally->rate;

    if (rate > 0)
        a->next_due -= log(1 - random_uniform(&a->run->traffic->timing)) / rate;
    else
        a->next_due = clock_now();
}

/* Sends each request that is due, for as long as a connection is idle. Once the time for sending is
 * over, it counts the requests that are still waiting as never sent. */
static enum status send_due(struct arrivals *a, struct error *err)
{
    const struct run *run = a->run;
    bool paced = run->tally->rate > 0;
    double time = clock_now();

    if (!paced && isfinite(a->next_due))
        a->next_due = time;
    while (a->idle_count && a->next_due < run->stop && (!paced || a->next_due <= time)) {
        TRY(send_request(a, err));
        schedule_next(a);
    }
    if (time >= run->stop) {
        for (; paced && a->next_due < run->stop; schedule_next(a))
            tally_unsent(run->tally, 1000 * (time - a->next_due));
        a->next_due = INFINITY;
    }
    return OK;
}

/* The time at which there is something to do, even if no reply comes. */
static double next_task(const struct arrivals *a)
{
    if (wants_stock(a))
        return 0;
    if (!isfinite(a->next_due))
        return INFINITY;
    return a->idle_count ? fmin(a->next_due, a->run->stop) : a->run->stop;
}

/* Sends requests and tallies their replies, until the time is over and none is in flight. */
static enum status loop(struct arrivals *a, struct error *err)
{
    struct connections *connections = &a->run->connections;
    bool quiet, answered;

    for (size_t i = connections->count; i-- > 0;)
        a->idle[a->idle_count++] = i;
    schedule_next(a);
    for (;;) {
        TRY(send_due(a, err));
        if (connections->in_flight == 0 && !isfinite(a->next_due))
            return OK;
        TRY(run_wait(a->run, next_task(a), &quiet, err));
        if (quiet && wants_stock(a))
            TRY(make_message(a, err));
        for (struct connection *done; (done = connections_next_finished(connections));) {
            TRY(run_record(a->run, done, &answered, err));
            a->idle[a->idle_count++] = (size_t)(done - connections->list);
        }
    }
}

/* The run_schedule of arrivals. */
static enum status send_arrivals(struct run *run, struct error *err)
{
    size_t count = run->connections.count;
    struct arrivals a = {.run = run,
                         .next_due = run->start,
                         .idle = calloc(count, sizeof *a.idle),
                         .stock = calloc(count, sizeof *a.stock)};

    enum status status = a.idle && a.stock ? loop(&a, err) : fail(err, ERR_MEMORY, "out of memory");
    for (size_t i = 0; a.stock && i < count; i++)
        message_release(&a.stock[i]);
    free(a.stock);
    free(a.idle);
    return status;
}

enum status run_arrivals(struct traffic *traffic, double rate, struct tally *tally,
                         struct error *err)
{
    TRY(tally_start(tally, traffic->target, err));
    tally->rate = rate;
    return run_test(send_arrivals, traffic->target->options->concurrency, traffic, tally, err);
}
