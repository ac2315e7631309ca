#include "experts/threads/team.h"

#include <linux/futex.h>
#include <omp.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/pages.h"
#include "base/subnormals.h"
#include "experts/threads/seating.h"

/* How long a thread waits in each way, in seconds. An idle helper spins, which covers the gap
 * between two phases. Then it yields, which covers the gap between a client's layers, and then it
 * sleeps. The leader spins and then naps: if it yielded, a busy process would keep its CPU for
 * milliseconds. */
static const double helper_spin = 10e-6, short_yield = 50e-6, long_yield = 1e-3;
static const double leader_spin = 200e-6;
enum { LEADER_NAP_MICROSECONDS = 20 };

/* Each thread wakes this many others, so that 200 are awake after four rounds. */
enum { WAKE_FANOUT = 4 };

/* A job runs at the outer level, and the jobs of an interlude at the inner. */
enum level { OUTER, INNER, LEVELS };

/* What the leader tells the helpers, in one word: the latest phase. Its serial number is above 0.
 */
struct notice {
    uint64_t serial : 50, level : 1, lots : 13;
};

struct helper {
    _Alignas(CACHE_LINE) atomic_int asleep; /* a futex */
};

struct team {
    _Alignas(CACHE_LINE) _Atomic struct notice notice;
    atomic_uint present; /* the threads of the OpenMP region, or 0 outside one */
    atomic_uint called;  /* the threads that the current job has */
    atomic_bool yields;  /* as the current phase says, until team_hurry */
    atomic_bool dismissed;
    unsigned leaders_seat; /* in the seating; a thread's number is its seat counted from there */
    struct phase phases[LEVELS];

    /* Only the leader uses these. */
    _Alignas(CACHE_LINE) unsigned threads;
    unsigned open_jobs;
    uint64_t serial;
    uint64_t callers_float_mode;
    enum level level;
    team_job *interlude;
    void *interlude_context;

    /* Only the pages of the threads that exist are ever touched. */
    struct lots lots[LEVELS];
    struct helper helpers[MOED_MAX_THREADS];
    struct seating seating;
};

struct team *team_create(unsigned threads)
{
    struct team *team = pages_alloc(sizeof *team);

    if (team)
        team->threads = threads;
    return team;
}

void team_destroy(struct team *team)
{
    pages_free(team, sizeof *team);
}

unsigned team_threads(const struct team *team)
{
    return team->threads;
}

bool team_resize(struct team *team, unsigned threads)
{
    if (team->present || team->open_jobs)
        return false;
    team->threads = threads;
    return true;
}

static uint64_t latest_serial(struct team *team)
{
    const struct notice notice = team->notice;

    return notice.serial;
}

/* Choosing and waking helpers ---------------------------------------------------------------- */

enum { LEFT_OUT = MOED_MAX_THREADS };

/* If `chosen` of `count` threads are picked at even intervals, from thread 0 on, this is a thread's
 * rank among those, or LEFT_OUT. Neighbours share a cache and a node, so even intervals use all. */
static unsigned rank_among(unsigned thread, unsigned count, unsigned chosen)
{
    return thread < count && thread * chosen % count < chosen ? thread * chosen / count : LEFT_OUT;
}

static void wake(struct helper *helper)
{
    if (helper->asleep && atomic_exchange(&helper->asleep, 0))
        syscall(SYS_futex, &helper->asleep, FUTEX_WAKE_PRIVATE, 1);
}

/* Wakes a thread's children in a tree of `called` of the present threads. */
static void wake_children_among(struct team *team, unsigned thread, unsigned present,
                                unsigned called)
{
    const size_t first = (size_t)rank_among(thread, present, called) * WAKE_FANOUT + 1;

    for (size_t child = first; child < min_size(first + WAKE_FANOUT, called); child++)
        wake(&team->helpers[divide_up(child * present, called)]);
}

/* The same among the current job's threads. A helper that is missed costs only speed. */
static void wake_children(struct team *team, unsigned thread)
{
    wake_children_among(team, thread, team->present, team->called);
}

void team_wake(struct team *team)
{
    wake_children(team, 0);
}

/* The lot at which a thread starts a phase, or LEFT_OUT. The lots lie in the order of the NUMA
 * nodes, and the leader, whose rank is 0, may be on any node. */
static unsigned home_lot(const struct team *team, unsigned thread, struct notice notice)
{
    const unsigned present = team->present, called = team->called;
    const unsigned rank = rank_among(rank_among(thread, present, called), called, notice.lots);

    if (rank == LEFT_OUT)
        return LEFT_OUT;
    return (rank + team->leaders_seat * notice.lots / present) % notice.lots;
}

/* Working ------------------------------------------------------------------------------------ */

static void relax_cpu(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

/* Runs claims of the noticed phase, from the home lot on, until there is none left to take. */
static void take_claims(struct seat seat, struct notice notice, unsigned home)
{
    struct team *team = seat.team;
    const struct phase *phase = &team->phases[notice.level];
    struct claimer claimer = {.lots = &team->lots[notice.level],
                              .serial = notice.serial,
                              .count = notice.lots,
                              .home = home,
                              .visits_all = seat.number == 0};

    for (struct claim claim; lots_claim(&claimer, &claim);) {
        phase->run(phase->context, seat, claim);
        lots_finish(&claimer);
        if (team->yields)
            sched_yield();
    }
}

/* Does a helper's part of the noticed phase. Returns false if the phase leaves the helper out. */
static bool help(struct seat seat, struct notice notice)
{
    const unsigned home = home_lot(seat.team, seat.number, notice);

    wake_children(seat.team, seat.number);
    if (home != LEFT_OUT)
        take_claims(seat, notice, home);
    return home != LEFT_OUT;
}

/* Sleeps until another thread wakes the helper, unless there is news for it already. */
static void sleep_until_woken(struct seat seat, uint64_t seen_serial)
{
    atomic_int *asleep = &seat.team->helpers[seat.number].asleep;

    *asleep = 1;
    while (*asleep && !seat.team->dismissed && latest_serial(seat.team) == seen_serial)
        syscall(SYS_futex, asleep, FUTEX_WAIT_PRIVATE, 1, NULL);
    *asleep = 0;
    wake_children(seat.team, seat.number);
}

/* A helper's life in the region: it helps with each phase that it notices, until it is dismissed.
 * After a wait of over 1 ms, it yields for only 50 microseconds before it sleeps. A wait between
 * those two times restores the full millisecond. */
static void serve(struct seat seat)
{
    double idle_since = clock_now(), awake_since = idle_since, yield_limit = long_yield;

    for (uint64_t seen = 0; !seat.team->dismissed;) {
        const struct notice notice = seat.team->notice;
        const double now = clock_now(), idle = now - idle_since;

        if (notice.serial != seen) {
            seen = notice.serial;
            if (!help(seat, notice))
                continue;
            if (idle > short_yield)
                yield_limit = idle < long_yield ? long_yield : short_yield;
            idle_since = awake_since = clock_now();
        } else if (now - awake_since < helper_spin) {
            relax_cpu();
        } else if (now - awake_since < yield_limit) {
            sched_yield();
        } else {
            sleep_until_woken(seat, seen);
            awake_since = clock_now();
        }
    }
}

/* The number of a thread that has just entered the region. If OpenMP has given the team fewer
 * threads than it asked for, the seats do not apply. */
static unsigned take_number(struct team *team)
{
    const unsigned thread = (unsigned)omp_get_thread_num(), threads = team->threads;

    if (thread == 0 || omp_get_num_threads() != (int)threads)
        return thread;
    return (seating_take(&team->seating, thread) + threads - team->leaders_seat) % threads;
}

void team_hold(struct team *team, team_job *body, void *context)
{
    if (team->present) {
        body(context);
        return;
    }
    team->dismissed = false;
    seating_open(&team->seating, team->threads);
    team->leaders_seat = seating_take(&team->seating, 0);
#pragma omp parallel num_threads(team->threads)
    {
        const struct seat seat = {team, take_number(team)};
        const unsigned present = (unsigned)omp_get_num_threads();

        if (seat.number == 0) {
            team->present = present;
            body(context);
            team->dismissed = true;
            team->present = 0;
        } else {
            uint64_t mode = flush_subnormals();
            serve(seat);
            set_float_mode(mode);
        }
        /* Nobody may sleep through the dismissal, so it goes down a tree of all the threads. */
        wake_children_among(team, seat.number, present, present);
    }
}

/* The arguments of team_work. */
struct work {
    struct team *team;
    size_t threads;
    team_job *job;
    void *context;
};

/* Calls the helpers that a job can use, of those that are present, and runs the job. */
static void lead(void *context)
{
    const struct work *work = context;
    struct team *team = work->team;
    const uint64_t mode = flush_subnormals();

    if (team->open_jobs++ == 0)
        team->callers_float_mode = mode;
    team->called = (unsigned)max_size(min_size(work->threads, team->present), 1);
    team_wake(team);
    work->job(work->context);
    team->open_jobs--;
    set_float_mode(mode);
}

void team_work(struct team *team, size_t threads, team_job *job, void *context)
{
    struct work work = {team, threads, job, context};

    if (min_size(threads, team->threads) > 1)
        team_hold(team, lead, &work);
    else
        lead(&work);
}

unsigned team_job_threads(const struct team *team)
{
    return team->called;
}

/* Waits until the helpers have finished their claims. */
static void await_helpers(struct seat leader, struct notice notice, bool pauses)
{
    for (double since = clock_now();
         !lots_finished(&leader.team->lots[notice.level], notice.lots);) {
        if (pauses)
            team_pause(leader);
        if (clock_now() - since < leader_spin)
            relax_cpu();
        else
            usleep(LEADER_NAP_MICROSECONDS);
    }
}

void team_run(struct team *team, const struct phase *phase)
{
    const struct seat leader = {team, 0};
    const unsigned count = (unsigned)min_size(phase->most_claims, team->called);

    if (count <= 1 && !phase->yields) {
        phase->run(phase->context, leader, (struct claim){0, 1});
        return;
    }
    const struct notice notice = {++team->serial, team->level, count};
    team->phases[team->level] = *phase;
    team->yields = phase->yields;
    lots_open(&team->lots[team->level], count, phase->most_claims, !phase->yields);
    team->notice = notice;
    team_wake(team);

    take_claims(leader, notice, team->leaders_seat * count / team->threads);
    await_helpers(leader, notice, phase->pauses);
}

void team_hurry(struct team *team)
{
    team->yields = false;
    lots_hurry(&team->lots[team->level]);
}

/* Interludes --------------------------------------------------------------------------------- */

void team_set_interlude(struct team *team, team_job *interlude, void *context)
{
    team->interlude = interlude;
    team->interlude_context = context;
}

bool team_has_interlude(const struct team *team)
{
    return team->interlude;
}

bool team_in_interlude(const struct team *team)
{
    return team->level == INNER;
}

/* Calls the interlude, and then puts the team back as it was, so that the outer phase goes on. */
static void run_interlude(struct team *team)
{
    const struct notice outer = team->notice;
    const unsigned called = team->called;
    const uint64_t mode = float_mode();

    team->level = INNER;
    set_float_mode(team->callers_float_mode);
    team->interlude(team->interlude_context);
    set_float_mode(mode);
    team->level = OUTER;
    if (team->called != called || latest_serial(team) != outer.serial) {
        team->called = called;
        team->notice = outer;
        team_wake(team);
    }
}

/* Helps with the interlude's phases for as long as its jobs want this helper. The helper holds a
 * claim of the outer phase, so it must not sleep, and goes back to that claim when it is idle. */
static void join_interlude(struct seat seat)
{
    struct team *team = seat.team;
    uint64_t seen = 0;
    double idle_since = 0;

    for (struct notice notice; (notice = team->notice).level == INNER &&
                               rank_among(seat.number, team->present, team->called) != LEFT_OUT;) {
        if (notice.serial != seen) {
            seen = notice.serial;
            help(seat, notice);
            idle_since = clock_now();
        } else if (clock_now() - idle_since < short_yield) {
            relax_cpu();
        } else {
            return;
        }
    }
}

void team_pause(struct seat seat)
{
    if (seat.number > 0)
        join_interlude(seat);
    else
        run_interlude(seat.team);
}
