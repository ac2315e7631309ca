/* topology.h - the CPUs that this process may use, as hwloc sees them, and where a team sits.
 *
 * Thread i of a team takes seat i. Seats follow the machine's order, so the threads of one NUMA
 * node have consecutive numbers, and so have those that share a cache. A team that is smaller than
 * the machine is spread evenly over it. Here are 6 threads on 12 cores:
 *
 *     node    | 0                     | 1                     |
 *     cache   | 0         | 1         | 2         | 3         |
 *     core    | 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 | 8 | 9 | 10| 11|
 *     seat    | 0 |   | 1 |   | 2 |   | 3 |   | 4 |   | 5 |   |
 */
#pragma once

#include <hwloc.h>
#include <stdbool.h>
#include <stddef.h>

/* What CPUs can have in common, from the narrowest. The cache is the last-level cache. */
enum cpu_scope { SCOPE_CPU, SCOPE_CORE, SCOPE_CACHE, SCOPE_NODE, SCOPE_MACHINE, SCOPE_COUNT };

/* The order in which a growing team takes CPUs: one on each performance core, then one on each
 * efficiency core, and then the cores' other hardware threads. */
enum tier { TIER_FAST, TIER_SLOW, TIER_SIBLING, TIER_COUNT };

/* One hardware thread. */
struct cpu {
    /* The cache is NULL if the system describes none. The node is the nearest that has memory for
     * this process, or NULL if the system describes none. */
    hwloc_obj_t within[SCOPE_COUNT];
    enum tier tier;
    unsigned rank; /* the number of earlier CPUs in its tier */
};

struct topology {
    hwloc_topology_t hwloc;
    struct cpu *cpus;             /* in the machine's order */
    unsigned counts[SCOPE_COUNT]; /* of CPUs, cores and so on; all 0 if hwloc failed */
    unsigned tiers[TIER_COUNT];   /* the CPUs in each */

    /* [numbers]: by the kernel's number for a CPU; NULL for one that the process may not use. */
    const struct cpu **numbered;
    size_t numbers;
};

/* The CPUs that the process could use at the first call, which asks hwloc. The result is constant,
 * and lasts as long as the process. */
const struct topology *topology_get(void);

/* The CPU on which the calling thread runs just now, or NULL if that is none of the topology's. */
const struct cpu *topology_current_cpu(void);

/* Whether two CPUs are alike in this scope and in every wider one. */
static inline bool cpus_share(const struct cpu *a, const struct cpu *b, enum cpu_scope scope)
{
    while (scope < SCOPE_COUNT && a->within[scope] == b->within[scope])
        scope++;
    return scope == SCOPE_COUNT;
}

/* The threads that fill the machine, which is one for each core, and at least 1. Efficiency cores
 * count only if they are more than two thirds of all. */
unsigned topology_full_team(void);

/* The CPU of one seat in a team. NULL if hwloc failed. */
const struct cpu *topology_seat(unsigned threads, unsigned seat);

/* The size of all the last-level caches in which a team has a seat; 0 if that is not known. */
size_t topology_cache_bytes(unsigned threads);

enum { MAX_NODES = 64 };

/* How a team's seats are divided among NUMA nodes. A node without a seat is left out. */
struct spread {
    unsigned node_count;
    hwloc_obj_t nodes[MAX_NODES];
    unsigned first_seats[MAX_NODES + 1]; /* [node_count] is the number of threads */
};

/* A team that has fewer threads than the machine has nodes belongs nowhere in particular. Its
 * spread has a single node, which is NULL. */
struct spread topology_spread(unsigned threads);

static inline unsigned spread_threads(const struct spread *spread)
{
    return spread->first_seats[spread->node_count];
}

/* Divides count things among the nodes in proportion to their seats, and returns a node's first.
 * The node after the last starts at count. */
static inline size_t spread_start(const struct spread *spread, unsigned node, size_t count)
{
    return (count * spread->first_seats[node] + spread_threads(spread) / 2) /
           spread_threads(spread);
}
