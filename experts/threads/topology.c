#include "experts/threads/topology.h"

#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"
#include "experts/threads/places.h"

/* A core is an efficiency core if its top frequency is below this fraction of the fastest core's.
 * Cores of one design differ by up to a tenth, since a chip's best ones are allowed more. */
static const double SLOW_FREQUENCY = 0.85;

static struct topology machine;

/* Discovery ---------------------------------------------------------------------------------- */

/* The top frequency in MHz of one of hwloc's kinds of CPU, or 0 if it is not known. */
static double frequency_of_kind(hwloc_topology_t hwloc, int kind)
{
    struct hwloc_info_s *infos;
    unsigned count;

    if (kind < 0 || hwloc_cpukinds_get_info(hwloc, (unsigned)kind, NULL, NULL, &count, &infos, 0))
        return 0;
    for (unsigned i = 0; i < count; i++)
        if (strcmp(infos[i].name, "FrequencyMaxMHz") == 0)
            return strtod(infos[i].value, NULL);
    return 0;
}

static bool is_efficiency_core(hwloc_topology_t hwloc, hwloc_obj_t pu)
{
    double own = frequency_of_kind(hwloc, hwloc_cpukinds_get_by_cpuset(hwloc, pu->cpuset, 0));

    for (int kind = 0; own > 0 && kind < hwloc_cpukinds_get_nr(hwloc, 0); kind++)
        if (own < SLOW_FREQUENCY * frequency_of_kind(hwloc, kind))
            return true;
    return false;
}

/* The outermost cache above a hardware thread, or NULL. */
static hwloc_obj_t last_cache_of(hwloc_obj_t pu)
{
    hwloc_obj_t cache = NULL;

    for (hwloc_obj_t above = pu; above; above = above->parent)
        if (hwloc_obj_type_is_dcache(above->type))
            cache = above;
    return cache;
}

/* A hardware thread's own NUMA node, or NULL if that has no memory which the process may use.
 * Memory expanders are local to many CPUs too, so this takes the first node that has the fewest. */
static hwloc_obj_t own_node_of(hwloc_topology_t hwloc, hwloc_obj_t pu)
{
    hwloc_obj_t own = NULL, node = NULL;

    while ((node = hwloc_get_next_obj_covering_cpuset_by_type(hwloc, pu->cpuset, HWLOC_OBJ_NUMANODE,
                                                              node)))
        if (!own || hwloc_bitmap_weight(node->cpuset) < hwloc_bitmap_weight(own->cpuset))
            own = node;
    return own && own->attr->numanode.local_memory ? own : NULL;
}

/* How near two CPUs are: the depth in hwloc's tree of the smallest part that holds both. */
static int nearness(hwloc_topology_t hwloc, const struct cpu *a, const struct cpu *b)
{
    return hwloc_get_common_ancestor_obj(hwloc, a->within[SCOPE_CPU], b->within[SCOPE_CPU])->depth;
}

/* Gives each CPU that has no node that of the CPU before it, or that of the next CPU with a node if
 * that one is nearer. So every node's CPUs stay consecutive. */
static void borrow_nodes(hwloc_topology_t hwloc, struct cpu *cpus, const struct cpu *end)
{
    const struct cpu *before = NULL, *after = cpus;

    for (struct cpu *cpu = cpus; cpu < end; cpu++) {
        if (cpu->within[SCOPE_NODE]) {
            before = cpu;
            continue;
        }
        while (after < end && (after < cpu || !after->within[SCOPE_NODE]))
            after++;
        const bool looks_ahead =
            after < end && (!before || nearness(hwloc, cpu, after) > nearness(hwloc, cpu, before));
        if (looks_ahead || before)
            cpu->within[SCOPE_NODE] = (looks_ahead ? after : before)->within[SCOPE_NODE];
    }
}

/* Fills in t's CPUs, for which it has room, and its counts, from the allowed hardware threads. */
static void list_cpus(struct topology *t, hwloc_const_cpuset_t allowed)
{
    struct cpu *end = t->cpus;

    for (hwloc_obj_t pu = NULL;
         (pu = hwloc_get_next_obj_inside_cpuset_by_type(t->hwloc, allowed, HWLOC_OBJ_PU, pu));) {
        hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(t->hwloc, HWLOC_OBJ_CORE, pu);
        *end++ = (struct cpu){.within = {pu, core ? core : pu, last_cache_of(pu),
                                         own_node_of(t->hwloc, pu), hwloc_get_root_obj(t->hwloc)}};
    }
    borrow_nodes(t->hwloc, t->cpus, end);

    for (struct cpu *cpu = t->cpus; cpu < end; cpu++) {
        if (cpu > t->cpus && cpus_share(cpu - 1, cpu, SCOPE_CORE))
            cpu->tier = TIER_SIBLING;
        else if (is_efficiency_core(t->hwloc, cpu->within[SCOPE_CPU]))
            cpu->tier = TIER_SLOW;
        t->numbered[cpu->within[SCOPE_CPU]->os_index] = cpu;
        cpu->rank = t->tiers[cpu->tier]++;
        for (enum cpu_scope scope = 0; scope < SCOPE_COUNT; scope++)
            t->counts[scope] += cpu == t->cpus || !cpus_share(cpu - 1, cpu, scope);
    }
}

/* Loads hwloc's view, which leaves out what a cpuset forbids. The flag keeps hwloc to the kernel's
 * files: otherwise it would also move this thread to each CPU in turn, and wait for the busy ones.
 */
static bool load_hwloc(hwloc_topology_t *hwloc)
{
    return hwloc_topology_init(hwloc) == 0 &&
           hwloc_topology_set_flags(*hwloc, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING) == 0 &&
           hwloc_topology_load(*hwloc) == 0;
}

/* Sets the CPUs that the process may use. If OpenMP binds threads, it has already narrowed the main
 * thread's affinity to one place, so its places tell instead. */
static bool find_allowed(hwloc_topology_t hwloc, hwloc_cpuset_t allowed)
{
    if (places_are_used())
        return places_to_cpuset(omp_get_num_places(), allowed);
    return hwloc_get_cpubind(hwloc, allowed, HWLOC_CPUBIND_PROCESS) == 0;
}

static void discover(void)
{
    hwloc_cpuset_t allowed = hwloc_bitmap_alloc();

    if (allowed && load_hwloc(&machine.hwloc) && find_allowed(machine.hwloc, allowed)) {
        const size_t numbers =
            (size_t)hwloc_bitmap_last(hwloc_topology_get_topology_cpuset(machine.hwloc)) + 1;

        machine.cpus = calloc(numbers, sizeof *machine.cpus);
        machine.numbered = calloc(numbers, sizeof(struct cpu *));
        machine.numbers = machine.cpus && machine.numbered ? numbers : 0;
        if (machine.numbers)
            list_cpus(&machine, allowed);
    }
    hwloc_bitmap_free(allowed);
}

const struct topology *topology_get(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, discover);
    return &machine;
}

const struct cpu *topology_current_cpu(void)
{
    const struct topology *t = topology_get();
    const size_t number = (size_t)sched_getcpu();

    return number < t->numbers ? t->numbered[number] : NULL;
}

/* Seats -------------------------------------------------------------------------------------- */

unsigned topology_full_team(void)
{
    const struct topology *t = topology_get();
    const unsigned fast = t->tiers[TIER_FAST], cores = t->counts[SCOPE_CORE];

    return (unsigned)max_size(3 * fast >= cores ? fast : cores, 1);
}

/* How many of a team's seats are on this CPU. The team fills whole tiers, and what is left of it is
 * spread evenly over the next tier. With more threads than CPUs, it goes round again. */
static unsigned seats_on(const struct topology *t, const struct cpu *cpu, unsigned threads)
{
    const size_t tier_size = t->tiers[cpu->tier];
    size_t left = threads % t->counts[SCOPE_CPU];

    for (enum tier tier = 0; tier < cpu->tier; tier++)
        left -= min_size(left, t->tiers[tier]);
    left = min_size(left, tier_size);
    return threads / t->counts[SCOPE_CPU] +
           (divide_up((cpu->rank + 1) * left, tier_size) > divide_up(cpu->rank * left, tier_size));
}

const struct cpu *topology_seat(unsigned threads, unsigned seat)
{
    const struct topology *t = topology_get();

    for (unsigned i = 0, seats = 0; i < t->counts[SCOPE_CPU]; i++) {
        seats += seats_on(t, &t->cpus[i], threads);
        if (seat < seats)
            return &t->cpus[i];
    }
    return NULL;
}

size_t topology_cache_bytes(unsigned threads)
{
    const struct topology *t = topology_get();
    hwloc_obj_t counted = NULL;
    size_t bytes = 0;

    for (unsigned i = 0; i < t->counts[SCOPE_CPU]; i++) {
        hwloc_obj_t cache = t->cpus[i].within[SCOPE_CACHE];
        if (cache && cache != counted && seats_on(t, &t->cpus[i], threads)) {
            bytes += cache->attr->cache.size;
            counted = cache;
        }
    }
    return bytes;
}

struct spread topology_spread(unsigned threads)
{
    const struct topology *t = topology_get();
    const unsigned nodes = t->counts[SCOPE_NODE];
    struct spread spread = {0};

    if (nodes == 0 || nodes > threads || nodes > MAX_NODES)
        return (struct spread){.node_count = 1, .first_seats = {0, threads}};
    for (unsigned i = 0, seats = 0; seats < threads; i++) {
        const unsigned here = seats_on(t, &t->cpus[i], threads);
        hwloc_obj_t node = t->cpus[i].within[SCOPE_NODE];

        if (here && (seats == 0 || node != spread.nodes[spread.node_count - 1]))
            spread.nodes[spread.node_count++] = node;
        seats += here;
        spread.first_seats[spread.node_count] = seats;
    }
    return spread;
}
