#include "load/streams.h"

#include <math.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/clock.h"

static const double retry_seconds = 0.05;

enum lap { LAP_TOKEN, LAP_PROMPT, LAP_PREFILL };

/* One stream, or all of them with --in-step, or one of the --prefills. */
struct walker {
    struct connection *connection;
    struct layer_call call; /* the one in flight, or else the next */
    unsigned users;         /* how many streams it stands for; 0 for a prefill */

    enum lap lap;
    double lap_start;     /* NaN if the lap did not begin at the first layer */
    unsigned tokens_left; /* to generate before the next prompt */
    bool needs_timing; /* a stream goes on past the run's stop until one of its tokens is timed */
    double laps;       /* made before the run's stop, with fractions */

    double paused_at, wakes_at;
    TAILQ_ENTRY(walker) link;
};

/* All the walkers of a run. */
struct crowd {
    struct run *run;
    const struct load_options *options;
    struct walker *walkers;                /* one for each connection */
    TAILQ_HEAD(pause_list, walker) paused; /* by wakes_at */
    double turns_end;                      /* when the last --turn-ms that was begun will be over */
};

/* Lets a walker send its next call so many seconds after the time now. Most pauses end in the
 * order that they began, so the search for its place in the list starts at the end. */
static void pause_walker(struct crowd *crowd, struct walker *walker, double now, double seconds)
{
    struct walker *earlier = TAILQ_LAST(&crowd->paused, pause_list);

    walker->paused_at = now;
    walker->wakes_at = now + seconds;
    while (earlier && earlier->wakes_at > walker->wakes_at)
        earlier = TAILQ_PREV(earlier, pause_list, link);
    if (earlier)
        TAILQ_INSERT_AFTER(&crowd->paused, earlier, walker, link);
    else
        TAILQ_INSERT_HEAD(&crowd->paused, walker, link);
}

/* Puts a walker at the first layer of a lap. A stream's lap is a prompt if its reply is done. */
static void begin_lap(const struct load_options *options, struct walker *walker, double now)
{
    walker->call.layer = 0;
    walker->lap_start = now;
    if (walker->lap == LAP_PREFILL) {
        walker->call.tokens = options->prefill_tokens;
    } else if (options->prompt_tokens && walker->tokens_left == 0) {
        walker->lap = LAP_PROMPT;
        walker->call.tokens = options->prompt_tokens;
        walker->tokens_left = options->reply_tokens;
    } else {
        walker->lap = LAP_TOKEN;
        walker->call.tokens = walker->users;
    }
}

/* Counts the time that a walker's lap took, or infinity if it will never end. */
static void time_lap(struct crowd *crowd, const struct walker *walker, double seconds)
{
    struct generation *generation = &crowd->run->tally->generation;
    struct latency_histogram *times[] = {[LAP_TOKEN] = generation->between_tokens,
                                         [LAP_PROMPT] = generation->first_token,
                                         [LAP_PREFILL] = generation->prefill};

    if (!isnan(seconds))
        histogram_add(times[walker->lap], 1000 * seconds);
}

/* Adds an answered call to the run's rates, as its share of a lap. Of a call that was in flight at
 * the run's stop, only the part before the stop counts. */
static void count_progress(struct crowd *crowd, struct walker *walker, double now)
{
    const struct run *run = crowd->run;
    struct generation *generation = &run->tally->generation;
    double due = walker->connection->due;
    double in_time = now <= run->stop ? 1 : fmax(0, (run->stop - due) / (now - due));
    double share = in_time / (double)run->tally->target->layer_count;

    walker->laps += share;
    generation->tokens += share * walker->users;
    if (walker->lap == LAP_PROMPT)
        generation->prompt_tokens += share * (double)walker->call.tokens;
    if (walker->lap == LAP_PREFILL)
        generation->prefill_tokens += share * (double)walker->call.tokens;
}

/* Moves a walker on after an answer, to the next layer or to its next lap. First it waits for its
 * turn, takes that, and thinks. */
static void advance(struct crowd *crowd, struct walker *walker, double now)
{
    const struct run *run = crowd->run;

    count_progress(crowd, walker, now);
    if (++walker->call.layer == run->tally->target->layer_count) {
        time_lap(crowd, walker, now - walker->lap_start);
        if (walker->lap == LAP_TOKEN && !isnan(walker->lap_start))
            walker->needs_timing = false;
        if (now >= run->stop && !walker->needs_timing)
            return;
        walker->call.first += walker->lap == LAP_TOKEN ? 1 : walker->call.tokens;
        walker->tokens_left -= walker->tokens_left > 0;
        begin_lap(crowd->options, walker, now);
    }
    crowd->turns_end = fmax(crowd->turns_end, now) + crowd->options->turn_ms / 1000;
    pause_walker(crowd, walker, now, crowd->turns_end - now + crowd->options->think_ms / 1000);
}

/* Tallies each transfer that has ended, and decides what its walker does next. */
static enum status collect_finished(struct crowd *crowd, struct error *err)
{
    struct run *run = crowd->run;
    double now = clock_now();

    for (struct connection *done; (done = connections_next_finished(&run->connections));) {
        struct walker *walker = &crowd->walkers[done - run->connections.list];
        bool answered;
        TRY(run_record(run, done, &answered, err));
        if (answered)
            advance(crowd, walker, now);
        else if (now < run->stop)
            pause_walker(crowd, walker, now, retry_seconds);
        else
            time_lap(crowd, walker, INFINITY);
    }
    return OK;
}

/* Sends the call of each walker whose pause is over. After the run's stop only the streams go on,
 * and none does if the run was cut short. */
static enum status send_due(struct crowd *crowd, struct error *err)
{
    struct run *run = crowd->run;
    struct generation *generation = &run->tally->generation;
    double now = clock_now();

    for (struct walker *walker; (walker = TAILQ_FIRST(&crowd->paused));) {
        if (walker->wakes_at > now && !run->tally->cut_short)
            break;
        TAILQ_REMOVE(&crowd->paused, walker, link);
        if (run->tally->cut_short || (walker->lap == LAP_PREFILL && now >= run->stop))
            continue;
        if (walker->paused_at > run->start) {
            generation->pauses++;
            generation->paused_ms += 1000 * (now - walker->paused_at);
        }
        TRY(traffic_make(run->traffic, walker->call, &walker->connection->message, err));
        TRY(connection_post(&run->connections, walker->connection, run->traffic, walker->wakes_at,
                            err));
    }
    return OK;
}

/* Sets up the walkers, the streams first, and makes each ready to send. Each stream has a stretch
 * of the input's tokens to itself, which is the same with --in-step as without. */
static void place_walkers(struct crowd *crowd)
{
    const struct load_options *options = crowd->options;
    struct run *run = crowd->run;
    size_t streams = run->tally->streams, count = run->connections.count;
    size_t stretch = max_size(1, run->traffic->states.token_count / (streams + options->prefills));

    for (size_t i = 0; i < count; i++) {
        struct walker *walker = &crowd->walkers[i];
        bool is_stream = i < count - options->prefills;
        bool is_all_streams = is_stream && options->in_step;
        *walker = (struct walker){
            .connection = &run->connections.list[i],
            .call = {.first = i * stretch, .stride = is_all_streams ? stretch : 1},
            .users = is_all_streams ? (unsigned)streams : is_stream,
            .lap = is_stream ? LAP_TOKEN : LAP_PREFILL,
            .needs_timing = is_stream && options->reply_tokens != 1,
            .tokens_left = is_stream ? (unsigned)(i * options->reply_tokens / streams) : 0,
        };
        begin_lap(options, walker, run->start);
        if (walker->lap == LAP_TOKEN) {
            double layers = (double)run->tally->target->layer_count;
            walker->call.layer = (size_t)(random_uniform(&run->traffic->timing) * layers);
            walker->lap_start = walker->call.layer ? NAN : run->start;
        }
        pause_walker(crowd, walker, run->start, 0);
    }
}

/* Sends calls and tallies their replies, until every walker has stopped. */
static enum status loop(struct crowd *crowd, struct error *err)
{
    struct run *run = crowd->run;
    bool quiet;

    for (;;) {
        TRY(send_due(crowd, err));
        const struct walker *next = TAILQ_FIRST(&crowd->paused);
        if (!next && run->connections.in_flight == 0)
            return OK;
        TRY(run_wait(run, next ? next->wakes_at : INFINITY, &quiet, err));
        TRY(collect_finished(crowd, err));
    }
}

/* The run_schedule of streams. */
static enum status send_streams(struct run *run, struct error *err)
{
    struct crowd crowd = {.run = run,
                          .options = run->tally->target->options,
                          .walkers = calloc(run->connections.count, sizeof *crowd.walkers),
                          .paused = TAILQ_HEAD_INITIALIZER(crowd.paused)};
    double *fewest = &run->tally->generation.fewest_tokens;

    if (!crowd.walkers)
        return fail(err, ERR_MEMORY, "out of memory");
    place_walkers(&crowd);
    enum status status = loop(&crowd, err);

    *fewest = NAN;
    for (size_t i = 0; i < run->connections.count - crowd.options->prefills; i++)
        *fewest = fmin(*fewest, crowd.walkers[i].laps);
    free(crowd.walkers);
    return status;
}

enum status run_streams(struct traffic *traffic, unsigned streams, struct tally *tally,
                        struct error *err)
{
    const struct load_options *options = traffic->target->options;

    TRY(tally_start(tally, traffic->target, err));
    tally->streams = streams;
    return run_test(send_streams, (options->in_step ? 1 : streams) + options->prefills, traffic,
                    tally, err);
}
