/* team.h - the threads that compute. Nothing else in experts/run/ knows of OpenMP.
 *
 * Thread 0, the leader, is the caller. It runs a job as ordinary serial code, and hands the job's
 * phases to the team. The other threads are its helpers.
 *
 *                 team_run          team_run
 *     leader    --[#########]--[###############..]--     # a claim (see lots.h)
 *     helper 1  ...#######.......################...     . waiting
 *     helper 2  zzzzzzzzzzzzzzzzzzzzz...########....     z asleep, or descheduled
 *
 * A phase ends when its work is finished, not when every thread has arrived. So a helper that holds
 * no claim holds nobody up. Only the end of an OpenMP region waits for all the threads, and a
 * program avoids even that by running many jobs inside one team_hold.
 */
#pragma once

#include "experts/threads/lots.h"

struct team;

/* A thread's place in the team. */
struct seat {
    struct team *team;
    unsigned number; /* below the team's threads, and not shared with another thread */
};

/* Work that any number of threads can share. */
struct phase {
    void (*run)(void *context, struct seat seat, struct claim claim);
    void *context;
    size_t
        most_claims; /* into which it pays to cut the work; no more threads than that take part */

    /* Idle work: every claim is of the least size, and a thread offers its CPU after each. */
    bool yields;
    bool pauses; /* its claims call team_pause, and so should the leader while it waits */
};

typedef void team_job(void *context);

/* Makes a team of 1 to MOED_MAX_THREADS threads, but starts none. Returns NULL without memory. */
struct team *team_create(unsigned threads);
void team_destroy(struct team *team);

unsigned team_threads(const struct team *team);

/* Changes the number of threads. Returns false, and changes nothing, inside team_hold or a job. */
bool team_resize(struct team *team, unsigned threads);

/* Keeps the helpers at hand, in one OpenMP region, while body runs on the calling thread. An idle
 * helper polls for at most a millisecond, giving way to any thread that wants its CPU, and then
 * sleeps. Calls may nest. */
void team_hold(struct team *team, team_job *body, void *context);

/* Runs a job on the calling thread, with subnormal floats flushed to zero on all the threads. At
 * most `threads` threads, evenly spread over the team, take part in the job's phases. */
void team_work(struct team *team, size_t threads, team_job *job, void *context);

/* The number of threads that the current job has. */
unsigned team_job_threads(const struct team *team);

/* Runs one phase of the current job, and returns when all its work is finished. */
void team_run(struct team *team, const struct phase *phase);

/* Tells the team that the rest of the current phase's claims will return at once. The leader may
 * call this from a claim. */
void team_hurry(struct team *team);

/* Wakes the helpers that the last job had, since another job is coming. Any thread may call it. */
void team_wake(struct team *team);

/* Interludes let short jobs run in the middle of a long one. The long job's threads call team_pause
 * often, from inside their claims. There the leader calls the interlude, which may run other jobs
 * on the team. The helpers join those from their own pauses, and then go on with their claims. The
 * interlude's own jobs must not pause. */
void team_set_interlude(struct team *team, team_job *interlude, void *context);
void team_pause(struct seat seat); /* the team must have an interlude */

/* Only the leader asks these: whether an interlude is set, and whether it is running now. */
bool team_has_interlude(const struct team *team);
bool team_in_interlude(const struct team *team);
