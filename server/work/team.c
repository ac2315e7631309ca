#include "server/work/team.h"

#include <omp.h>
#include <sched.h>

/* Confines the calling thread to the CPUs of OpenMP's places first to end - 1. */
static void run_on_places(int first, int end)
{
    int ids[CPU_SETSIZE];
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    for (int place = first; place < end && omp_get_place_num_procs(place) <= CPU_SETSIZE; place++) {
        omp_get_place_proc_ids(place, ids);
        for (int i = 0; i < omp_get_place_num_procs(place); i++)
            CPU_SET(ids[i], &cpus);
    }
    sched_setaffinity(0, sizeof cpus, &cpus); /* a failure only costs speed */
}

void team_unbind(void)
{
    if (omp_get_proc_bind() != omp_proc_bind_false)
        run_on_places(0, omp_get_num_places());
}

/* Confines the calling thread to the nth CPU of a set, counting from 0. */
static void run_on_nth(cpu_set_t cpus, int nth)
{
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus) && nth-- != 0)
            CPU_CLR(cpu, &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
}

void team_bind(unsigned threads)
{
    cpu_set_t cpus;

    if (omp_get_proc_bind() != omp_proc_bind_false) {
        run_on_places(0, 1);
    } else if (sched_getaffinity(0, sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) == (int)threads) {
#pragma omp parallel num_threads(threads)
        run_on_nth(cpus, omp_get_thread_num());
    }
}
