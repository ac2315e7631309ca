/* places.h - the sets of CPUs to which OpenMP itself binds threads, if the user has set
 * OMP_PROC_BIND or OMP_PLACES. */
#pragma once

#include <hwloc.h>
#include <omp.h>
#include <stdbool.h>
#include <stdlib.h>

static inline bool places_are_used(void)
{
    return omp_get_proc_bind() != omp_proc_bind_false && omp_get_num_places() > 0;
}

/* Adds the CPUs of the first count places to cpuset. False if memory ran out. */
static inline bool places_to_cpuset(int count, hwloc_cpuset_t cpuset)
{
    for (int place = 0; place < count; place++) {
        const int cpus = omp_get_place_num_procs(place);
        int *ids = calloc((size_t)cpus, sizeof *ids);

        if (!ids)
            return false;
        omp_get_place_proc_ids(place, ids);
        for (int i = 0; i < cpus; i++)
            hwloc_bitmap_set(cpuset, (unsigned)ids[i]);
        free(ids);
    }
    return true;
}
