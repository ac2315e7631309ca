/* Tests how work is shared among threads: the schedule, the lots and the team. */
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "experts/run/schedule.h"
#include "experts/threads/team.h"
#include "tests/support/synthetic.h"
#include "tests/support/test.h"

enum { MOST_ITEMS = 12, MOST_PANELS = 70, MOST_SHARES = 5 };

static struct lots lots;

/* A matrix of random height, in random shares. Some are empty. */
static struct matrix random_matrix(struct share shares[MOST_SHARES])
{
    struct matrix m = {.rows = 1 + random_below(MOST_PANELS * PANEL_ROWS),
                       .shares = random_below(3) ? shares : NULL,
                       .share_count = 1 + random_below(MOST_SHARES)};

    shares[0].first_panel = 0;
    for (size_t s = 1; s < MOST_SHARES; s++)
        shares[s].first_panel =
            min_size(shares[s - 1].first_panel + random_below(20), matrix_panels(&m));
    return m;
}

/* Counts each panel of a claim's tasks. */
static void count_tasks(const struct schedule *schedule, struct claim claim,
                        unsigned counts[MOST_ITEMS][MOST_PANELS])
{
    struct tasks tasks = schedule_tasks(schedule, claim);

    for (struct task task; next_task(&tasks, &task);) {
        const struct task then = following_task(&tasks);

        /* A wider task would overrun its thread's scratch, which need not show in any result. */
        assert_in_range(task.panels, 1, TASK_PANELS);
        assert_in_range(task.item, 0, schedule->count - 1);
        assert_true(task.first_panel + task.panels <= schedule->items[task.item].panels);
        assert_true(then.first_panel + then.panels <= schedule->items[then.item].panels);
        for (size_t p = task.first_panel; p < task.first_panel + task.panels; p++)
            counts[task.item][p]++;
    }
}

/* A few claimers take turns at random, and all the other threads never turn up. */
static void claims_cover_every_panel_once(UNUSED void **state)
{
    for (uint64_t serial = 1; serial <= 2000; serial++) {
        struct share shares[MOST_SHARES];
        struct schedule_item items[MOST_ITEMS + 1];
        struct schedule schedule = {.items = items};
        const struct matrix divided = random_matrix(shares);
        const unsigned threads = 1 + random_below(random_below(2) ? 4 : 200);
        unsigned counts[MOST_ITEMS][MOST_PANELS] = {0};
        struct claimer claimers[4];

        schedule_start(&schedule, random_below(4) ? &divided : NULL, random_below(30));
        for (size_t left = 1 + random_below(MOST_ITEMS); left > 0; left--)
            schedule_add(&schedule,
                         random_below(2) ? matrix_panels(&divided) : 1 + random_below(MOST_PANELS),
                         1 + random_below(100000));
        lots_open(&lots, threads, threads + random_below(4 * threads), random_below(2));
        for (size_t i = 0; i < COUNT_OF(claimers); i++)
            claimers[i] = (struct claimer){&lots, serial, .count = threads,
                                           .home = random_below(threads), .visits_all = i == 0};

        for (struct claim claim; !lots_finished(&lots, threads);) {
            struct claimer *claimer = &claimers[random_below(COUNT_OF(claimers))];
            if (!lots_claim(claimer, &claim)) {
                assert_false(claimer->visits_all);
                continue;
            }
            count_tasks(&schedule, claim, counts);
            assert_false(lots_finished(&lots, threads));
            lots_finish(claimer);
        }
        for (size_t i = 0; i < schedule.count; i++)
            for (size_t p = 0; p < items[i].panels; p++)
                assert_int_equal(counts[i][p], 1);

        /* A thread that noticed this phase, and wakes during the next, gets nothing. */
        struct claimer late = {&lots, serial, .count = threads, .visits_all = true};
        lots_open(&lots, threads, threads, true);
        assert_false(lots_claim(&late, &(struct claim){0}));
    }
}

static void each_nodes_threads_start_on_its_own_rows(UNUSED void **state)
{
    enum { THREADS = 12, PANELS = 24 };
    const struct share shares[] = {{0, NULL}, {16, NULL}}; /* for 8 and 4 of the threads */
    const struct matrix divided = {
        .rows = (size_t)PANELS * PANEL_ROWS, .shares = shares, .share_count = 2};
    struct schedule_item items[MOST_ITEMS + 1];
    struct schedule schedule = {.items = items};

    schedule_start(&schedule, &divided, 1);
    for (size_t i = 0; i < MOST_ITEMS; i++)
        schedule_add(&schedule, PANELS, 100 + random_below(100));
    for (unsigned thread = 0; thread < THREADS; thread++) {
        struct tasks tasks = schedule_tasks(
            &schedule, (struct claim){(double)thread / THREADS, (thread + 1.0) / THREADS});
        size_t panels = 0;

        for (struct task task; next_task(&tasks, &task); panels += task.panels)
            assert_true(thread < 8 ? task.first_panel + task.panels <= 16 : task.first_panel >= 16);
        assert_in_range(panels, PANELS / 2, 2 * PANELS);
    }
}

/* Teams ---------------------------------------------------------------------------------------- */

enum { THREADS = 5, ITEMS = 1000 };

/* A job whose phases each add 1 to every count. Nothing but the team orders those writes. */
struct counting {
    struct team *team;
    unsigned phases;
    bool pauses;
    unsigned counts[ITEMS];
    atomic_uint helped; /* a bit for each thread that took a claim */
};

static void count_claim(void *context, struct seat seat, struct claim claim)
{
    struct counting *job = context;

    job->helped |= 1U << seat.number;
    for (size_t i = item_at(claim.from, ITEMS); i < item_at(claim.to, ITEMS); i++) {
        job->counts[i]++;
        if (job->pauses && i % 100 == 0)
            team_pause(seat);
    }
    if (claim.from == 0)
        sched_yield(); /* so that helpers get a turn even on one CPU */
}

static void count_phases(void *context)
{
    struct counting *job = context;

    for (unsigned i = 0; i < job->phases; i++)
        team_run(job->team, &(struct phase){count_claim, job, 1 + i % 40, .pauses = job->pauses});
}

static void assert_counted(const struct counting *job, unsigned times)
{
    for (size_t i = 0; i < ITEMS; i++)
        assert_int_equal(job->counts[i], times);
}

static void phases_run_once_on_the_threads_that_a_job_calls(UNUSED void **state)
{
    struct counting job = {.team = team_create(THREADS), .phases = 300};

    team_work(job.team, 1, count_phases, &job);
    assert_int_equal(job.helped, 1);
    team_work(job.team, 2, count_phases, &job);
    assert_int_equal(job.helped & ~(1U << 0 | 1U << 3), 0); /* 2 of 5, evenly spread */
    team_work(job.team, 100, count_phases, &job);
    assert_counted(&job, 900);
    team_destroy(job.team);
}

/* A phase that cannot end until every thread holds a claim. */
struct meeting {
    struct team *team;
    atomic_uint arrived;
    pthread_t threads[THREADS];
};

static void meet_claim(void *context, struct seat seat, UNUSED struct claim claim)
{
    struct meeting *meeting = context;

    meeting->threads[seat.number] = pthread_self();
    for (meeting->arrived++; meeting->arrived < THREADS;)
        usleep(100);
}

static void meet(void *context)
{
    struct meeting *meeting = context;

    meeting->arrived = 0;
    team_run(meeting->team, &(struct phase){meet_claim, meeting, .most_claims = THREADS});
}

static sem_t frozen, thawed;

static void freeze(UNUSED int signal)
{
    sem_post(&frozen);
    while (sem_wait(&thawed) != 0)
        continue;
}

/* Runs a job while the helpers are stuck in a signal handler, as if descheduled. */
static void work_without_helpers(void *context)
{
    struct counting *job = context;
    struct meeting meeting = {.team = job->team};

    team_work(job->team, THREADS, meet, &meeting);
    for (size_t i = 1; i < THREADS; i++) {
        pthread_kill(meeting.threads[i], SIGUSR1);
        sem_wait(&frozen);
    }
    team_work(job->team, THREADS, count_phases, job);
    for (size_t i = 1; i < THREADS; i++)
        sem_post(&thawed);

    usleep(20000); /* long enough to fall asleep, so the meeting ends only if all are woken */
    team_work(job->team, THREADS, meet, &meeting);
}

static void absent_helpers_hold_nobody_up(UNUSED void **state)
{
    struct counting job = {.team = team_create(THREADS), .phases = 50};

    sem_init(&frozen, 0, 0);
    sem_init(&thawed, 0, 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = freeze}, NULL);
    team_hold(job.team, work_without_helpers, &job);
    assert_int_equal(job.helped, 1);
    assert_counted(&job, 50);
    team_destroy(job.team);
}

static unsigned interludes;

static void count_in_interlude(void *context)
{
    struct counting *job = context;

    if (interludes++ < 200)
        team_work(job->team, 1 + interludes % THREADS, count_phases, job);
}

static void interludes_leave_the_long_job_whole(UNUSED void **state)
{
    struct counting outer = {.team = team_create(THREADS), .phases = 200, .pauses = true};
    struct counting inner = {.team = outer.team, .phases = 8};

    team_set_interlude(outer.team, count_in_interlude, &inner);
    team_work(outer.team, THREADS, count_phases, &outer);
    assert_true(interludes >= 50); /* the leader runs 5 of the phases alone */
    assert_counted(&outer, 200);
    assert_counted(&inner, 8 * (unsigned)min_size(interludes, 200));
    team_destroy(outer.team);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(claims_cover_every_panel_once),
        cmocka_unit_test(each_nodes_threads_start_on_its_own_rows),
        cmocka_unit_test(phases_run_once_on_the_threads_that_a_job_calls),
        cmocka_unit_test(absent_helpers_hold_nobody_up),
        cmocka_unit_test(interludes_leave_the_long_job_whole),
    };
    alarm(120); /* a team that waits for the wrong thing hangs */
    return cmocka_run_group_tests(tests, NULL, NULL);
}
