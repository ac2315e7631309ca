/* replay.c - shows how a batch would use more threads than this machine has.
 *
 * The engine plans and runs real batches, but the linker sends its phases here (see bench.mk). Each
 * simulated thread has a clock. The thread that is furthest behind takes its next claim by the
 * team's own rules, this one real thread runs the claim, and the measured time goes on that clock.
 *
 * So the cuts, the serial code and the tasks' costs are real. The time of a wait is assumed. The
 * simulated threads never compete for memory bandwidth, nor fetch from each other's caches.
 *
 * One interrupt on the real CPU would lengthen a whole simulated phase. So a batch is run ROUNDS
 * times, and each claim counts with the median of its times so far. A lot is always cut into the
 * same claims, whichever threads take them.
 *
 *     replay [--phases] [WAIT_MICROSECONDS [MODEL...]]
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/subnormals.h"
#include "experts/api/workspace.h"
#include "experts/run/workspace.h"
#include "experts/storage/normal.h"
#include "experts/timing/hardware.h"

enum { MOST_THREADS = 192, MOST_TOKENS = 512, MOST_PHASES = 6, ROUNDS = 7 };
enum { MOST_CLAIMS = 16 }; /* in one lot, of which each claim takes a third */
static const unsigned team_sizes[] = {1, 16, 64, MOST_THREADS};
static const size_t batch_sizes[] = {1, 8, MOST_TOKENS};

/* The time for a phase's notice to reach the helpers, plus that for its end to reach the leader. */
static double wait_seconds = 1e-6;

/* One batch, in simulated seconds. */
struct outcome {
    double elapsed;
    double work; /* the time that the threads spent working, added up */
    double phases[MOST_PHASES];
};

/* The times that one claim has taken, in ascending order. */
struct samples {
    double seconds[ROUNDS];
    size_t count;
};

/* The times of all the pieces of one batch on one team. */
struct history {
    struct samples claims[MOST_PHASES][MOST_THREADS][MOST_CLAIMS];
    struct samples serial_code[MOST_PHASES + 1]; /* before each phase, and after the last */
};

static struct {
    struct history *history; /* NULL while a batch is not being timed */
    struct scratch *scratch; /* of the running batch's threads */
    struct outcome outcome;
    size_t phase_count;
    unsigned threads;
    double serial_since; /* the real time at which the leader last began serial code */
    uint64_t serial;
    struct lots lots;
} replay;

/* Adds a time to the samples, and counts their median as work. Returns that median. */
static double count_work(struct samples *samples, double seconds)
{
    size_t at = samples->count++;

    for (; at > 0 && samples->seconds[at - 1] > seconds; at--)
        samples->seconds[at] = samples->seconds[at - 1];
    samples->seconds[at] = seconds;
    replay.outcome.work += samples->seconds[samples->count / 2];
    return samples->seconds[samples->count / 2];
}

static void count_serial_code(void)
{
    replay.outcome.elapsed += count_work(&replay.history->serial_code[replay.phase_count],
                                         clock_now() - replay.serial_since);
}

/* Runs a phase on count simulated threads, and returns when the last of them would finish. */
static double simulate(struct team *team, const struct phase *phase, unsigned count)
{
    struct claimer claimers[MOST_THREADS];
    double clocks[MOST_THREADS], end = 0;
    size_t taken[MOST_THREADS] = {0};

    lots_open(&replay.lots, count, phase->most_claims, true);
    replay.serial++;
    for (unsigned i = 0; i < count; i++) {
        claimers[i] = (struct claimer){&replay.lots, replay.serial, .count = count, .home = i,
                                       .visits_all = i == 0};
        clocks[i] = i ? wait_seconds / 2 : 0;
    }
    for (unsigned working = count; working > 0;) {
        unsigned next = 0;
        for (unsigned i = 1; i < count; i++)
            next = clocks[i] < clocks[next] ? i : next;

        /* The routing must be right, so it may not trust what share_scratch lets others overwrite.
         */
        if (replay.phase_count == 0)
            replay.scratch[next].gathered_pairs = NULL;

        struct claim claim;
        const double start = clock_now();
        if (lots_claim(&claimers[next], &claim)) {
            phase->run(phase->context, (struct seat){team, next}, claim);
            lots_finish(&claimers[next]);
            const double seconds = clock_now() - start;
            const unsigned lot = claimers[next].lot;
            clocks[next] +=
                count_work(&replay.history->claims[replay.phase_count][lot][taken[lot]++], seconds);
            end = fmax(end, clocks[next]);
        } else {
            clocks[next] = INFINITY;
            working--;
        }
    }
    return end + wait_seconds / 2;
}

/* These take the places of team.h's functions of the same names, less the prefix. */
unsigned replay_team_job_threads(const struct team *team) __asm__("__wrap_team_job_threads");
void replay_team_run(struct team *team, const struct phase *phase) __asm__("__wrap_team_run");
void replay_team_work(struct team *team, size_t threads, team_job *job,
                      void *context) __asm__("__wrap_team_work");

unsigned replay_team_job_threads(UNUSED const struct team *team)
{
    return replay.threads;
}

void replay_team_run(struct team *team, const struct phase *phase)
{
    const unsigned count = (unsigned)min_size(phase->most_claims, replay.threads);

    if (count <= 1 || !replay.history) {
        phase->run(phase->context, (struct seat){team, 0}, (struct claim){0, 1});
        return;
    }
    count_serial_code();
    const double seconds = simulate(team, phase, count);
    replay.outcome.elapsed += seconds;
    replay.outcome.phases[replay.phase_count++] = seconds;
    replay.serial_since = clock_now();
}

void replay_team_work(struct team *team, size_t threads, team_job *job, void *context)
{
    const uint64_t mode = flush_subnormals();

    replay.threads = (unsigned)max_size(min_size(threads, team_threads(team)), 1);
    job(context);
    set_float_mode(mode);
}

static char error[MOED_ERROR_BYTES];
static struct bandwidth_probe probe;

static void require(bool condition)
{
    if (!condition) {
        fprintf(stderr, "replay: %s\n", *error ? error : "out of memory");
        exit(1);
    }
}

/* Runs a batch of random tokens, which are drawn into the span's y, and times it into the history
 * if there is one. */
static struct outcome replay_batch(struct moed_workspace *workspace,
                                   const struct moed_layer_info *layer, struct moed_span span,
                                   struct history *history)
{
    for (size_t token = 0; token < span.tokens; token++)
        normal_row(history != NULL, token, layer->d_model, span.y + token * layer->d_model);
    replay.history = history;
    replay.scratch = workspace->main.workspace->scratch;
    replay.outcome = (struct outcome){0};
    replay.phase_count = 0;
    replay.serial_since = clock_now();
    require(moed_run(workspace, layer->handle, &span, 1, error) == MOED_OK);
    if (history)
        count_serial_code();
    return replay.outcome;
}

/* A real thread keeps its scratch in a cache of its own. To get the same effect from one cache, all
 * the threads use one thread's buffers. That spoils the outputs, which nobody reads. */
static void share_scratch(const struct moed_workspace *workspace)
{
    struct scratch *scratch = workspace->main.workspace->scratch;

    for (size_t thread = 1; thread < team_threads(workspace->team); thread++)
        scratch[thread] = scratch[0];
}

/* Prints a table's row for one batch. The teams take turns. Before each turn, a long read empties
 * the caches, and another token brings the code back. */
static void print_row(const char *name, const struct moed_layer_info *layer,
                      struct moed_workspace **workspaces, struct moed_span span, bool phases)
{
    struct history *histories = calloc(COUNT_OF(team_sizes), sizeof *histories);
    struct outcome outcomes[COUNT_OF(team_sizes)];
    struct moed_span others = span;

    require(histories);
    others.tokens = 1;
    for (size_t round = 0; round < ROUNDS; round++) {
        for (size_t t = 0; t < COUNT_OF(team_sizes); t++) {
            probe_bandwidth(&probe);
            replay_batch(workspaces[t], layer, others, NULL);
            outcomes[t] = replay_batch(workspaces[t], layer, span, &histories[t]);
        }
    }
    free(histories);

    printf("| %s | %zu |", name, span.tokens);
    for (size_t t = 1; t < COUNT_OF(team_sizes); t++) {
        const struct outcome *o = &outcomes[t];
        printf(" %.0f%% (%.2f)", 100 * o->work / o->elapsed / team_sizes[t],
               o->work / outcomes[0].work);
        for (size_t p = 0; phases && p < MOST_PHASES && o->phases[p] > 0; p++)
            printf(" %.1f", o->phases[p] * 1e6);
        if (phases)
            printf(" of %.1f us", o->elapsed * 1e6);
        printf(" |");
    }
    printf("\n");
}

/* Prints the rows for a model's first layer, in 4-bit weights: the least work for each wait. */
static void replay_model(const char *name, bool phases)
{
    struct moed_workspace *workspaces[COUNT_OF(team_sizes)];
    struct moed_model *model;

    require(moed_open(&(struct moed_options){name, .weights = MOED_WEIGHTS_Q4}, &model, error) ==
                MOED_OK &&
            moed_load(model, 0, NULL, NULL, error) == MOED_OK);
    for (size_t t = 0; t < COUNT_OF(team_sizes); t++) {
        require(moed_workspace_create(model, team_sizes[t], MOST_TOKENS, &workspaces[t], error) ==
                MOED_OK);
        share_scratch(workspaces[t]);
    }

    const struct moed_layer_info *layer = moed_describe(model)->layers;
    struct moed_span span = {.y = calloc(MOST_TOKENS * layer->d_model, sizeof(float)),
                             .experts = calloc(MOST_TOKENS, layer->top_k * sizeof(int32_t)),
                             .weights = calloc(MOST_TOKENS, layer->top_k * sizeof(float))};
    require(span.y && span.experts && span.weights);
    span.x = span.y;
    for (size_t b = 0; b < COUNT_OF(batch_sizes); b++) {
        span.tokens = batch_sizes[b];
        print_row(moed_describe(model)->name, layer, workspaces, span, phases);
    }

    free(span.y);
    free(span.experts);
    free(span.weights);
    for (size_t t = 0; t < COUNT_OF(team_sizes); t++)
        moed_workspace_destroy(workspaces[t]);
    moed_close(model);
}

int main(int argc, char **argv)
{
    const char *const presets[] = {"preset:qwen3-30b-a3b", "preset:mixtral-8x7b",
                                   "preset:deepseek-v3", NULL};
    const bool phases = argc > 1 && strcmp(argv[1], "--phases") == 0;
    char **arguments = argv + 1 + phases, *end = "";

    if (*arguments)
        wait_seconds = strtod(*arguments++, &end) * 1e-6;
    if (*end || !(wait_seconds >= 0)) {
        fprintf(stderr, "usage: replay [--phases] [WAIT_MICROSECONDS [MODEL...]]\n");
        return 2;
    }
    require(probe_create(1, &probe, as_error(error)) == OK);
    printf("Simulated use of the threads, and in brackets their work over one thread's.\n\n"
           "| Shape | Tokens | 16 threads | 64 | 192 |\n|---|--:|--:|--:|--:|\n");
    for (const char *const *name = *arguments ? (const char *const *)arguments : presets; *name;
         name++)
        replay_model(*name, phases);
    probe_destroy(&probe);
    return 0;
}
