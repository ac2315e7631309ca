#include "experts/threads/pinning.h"

#include "experts/threads/places.h"

enum cpu_scope pinning_scope(unsigned threads)
{
    const unsigned *counts = topology_get()->counts;
    enum cpu_scope scope = SCOPE_CACHE;

    if (threads <= counts[SCOPE_CPU] && 4 * threads > 3 * topology_full_team())
        return threads > counts[SCOPE_CORE] ? SCOPE_CPU : SCOPE_CORE;
    while (scope < SCOPE_MACHINE && (threads < counts[scope] || counts[scope] == counts[scope + 1]))
        scope++;
    return scope;
}

/* Confines the calling thread to the CPUs that share this scope with one of them. */
static void pin_near(const struct cpu *cpu, enum cpu_scope scope)
{
    const struct topology *t = topology_get();
    hwloc_cpuset_t near = hwloc_bitmap_alloc();

    if (!near)
        return;
    for (unsigned i = 0; i < t->counts[SCOPE_CPU]; i++)
        if (cpus_share(&t->cpus[i], cpu, scope))
            hwloc_bitmap_set(near, t->cpus[i].within[SCOPE_CPU]->os_index);
    hwloc_set_cpubind(t->hwloc, near, HWLOC_CPUBIND_THREAD);
    hwloc_bitmap_free(near);
}

/* Puts the calling thread back where OpenMP bound it at the start, before unpin_thread. */
static void pin_to_first_place(void)
{
    hwloc_cpuset_t place = hwloc_bitmap_alloc();

    if (place && places_to_cpuset(1, place))
        hwloc_set_cpubind(topology_get()->hwloc, place, HWLOC_CPUBIND_THREAD);
    hwloc_bitmap_free(place);
}

bool pinning_is_openmps(void)
{
    /* OpenMP reports "false" for an unset OMP_PROC_BIND too, so only the variable can tell. */
    const char *asked = getenv("OMP_PROC_BIND");

    return places_are_used() || (asked && *asked);
}

void pin_team(unsigned threads)
{
    if (!topology_get()->counts[SCOPE_CPU])
        return;
    if (places_are_used()) {
        pin_to_first_place();
    } else if (!pinning_is_openmps()) {
#pragma omp parallel num_threads(threads)
        pin_near(topology_seat(threads, (unsigned)omp_get_thread_num()), pinning_scope(threads));
    }
}

void unpin_thread(void)
{
    const struct topology *t = topology_get();

    if (t->counts[SCOPE_CPU])
        pin_near(t->cpus, SCOPE_MACHINE);
}
