#include "experts/load/sharing.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "experts/threads/topology.h"

/* Memory policies ---------------------------------------------------------------------------- */

/* Whether the user has said where this thread's memory goes. EINVAL means a policy that is newer
 * than hwloc. */
static bool has_memory_policy(void)
{
    hwloc_nodeset_t nodes = hwloc_bitmap_alloc();
    hwloc_membind_policy_t policy = HWLOC_MEMBIND_DEFAULT;
    const bool unknown = nodes &&
                         hwloc_get_membind(topology_get()->hwloc, nodes, &policy,
                                           HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET) != 0 &&
                         errno == EINVAL;

    hwloc_bitmap_free(nodes);
    return unknown || (policy != HWLOC_MEMBIND_DEFAULT && policy != HWLOC_MEMBIND_FIRSTTOUCH &&
                       policy != HWLOC_MEMBIND_MIXED);
}

/* Asks for the pages that begin in a range to come from a node, or from others once that is full.
 * No page is bound that goes past limit. Returns 0, or the kernel's errno. */
static int bind_pages(const uint8_t *begin, const uint8_t *end, const uint8_t *limit,
                      hwloc_obj_t node)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), from = round_up((uintptr_t)begin, page);
    const size_t to = min_size(round_up((uintptr_t)end, page), (uintptr_t)limit / page * page);

    if (from < to &&
        hwloc_set_area_membind(topology_get()->hwloc, begin + (from - (uintptr_t)begin), to - from,
                               node->nodeset, HWLOC_MEMBIND_BIND, HWLOC_MEMBIND_BYNODESET) != 0)
        return errno;
    return 0;
}

/* The block ---------------------------------------------------------------------------------- */

/* Points a placement's matrix, vector or table at this address, in one piece. */
static void point_at(struct placement *p, void *place)
{
    p->place = place;
    if (p->matrix)
        p->matrix->panels = place;
    else if (p->table)
        *p->table = place;
    else
        *p->vector = place;
}

/* The parts of a placement that are each divided among all the nodes. */
static size_t parts_of(const struct placement *p)
{
    return p->matrix ? 1 + p->has_halves : 0;
}

/* Puts the vectors and tables one after another from place on, and returns their end. */
static uint8_t *place_others(const struct layout *layout, uint8_t *place)
{
    const struct placement *end = layout->placements + layout->count;

    for (struct placement *p = layout->placements; p < end; p++) {
        if (!p->matrix) {
            point_at(p, place);
            place += (p + 1 < end ? p[1].offset : layout->bytes) - p->offset;
        }
    }
    return place;
}

/* Puts one node's shares of all the matrices one after another from place on, and returns their
 * end. shares has an entry for each node in each part of each placement. */
static uint8_t *place_shares(const struct layout *layout, const struct spread *spread,
                             unsigned node, struct share *shares, uint8_t *place)
{
    for (struct placement *p = layout->placements; p < layout->placements + layout->count; p++) {
        const size_t parts = parts_of(p);
        if (!parts)
            continue;
        const size_t panels = matrix_panels(p->matrix) / parts;
        const size_t first = spread_start(spread, node, panels);
        const size_t count = spread_start(spread, node + 1, panels) - first;

        p->matrix->shares = shares;
        p->matrix->share_count = parts * spread->node_count;
        for (size_t part = 0; part < parts; part++, shares += spread->node_count) {
            shares[node] = (struct share){part * panels + first, place};
            place += count * p->matrix->panel_bytes;
        }
    }
    return place;
}

enum status share_block(const struct layout *layout, uint8_t *block, unsigned threads,
                        struct sharing *sharing, struct error *err)
{
    const struct spread spread = topology_spread(threads);
    size_t parts = 0;

    *sharing = (struct sharing){.numa.nodes = 1};
    for (size_t i = 0; i < layout->count; i++)
        parts += parts_of(&layout->placements[i]);
    if (spread.node_count == 1 || parts == 0 || has_memory_policy()) {
        for (size_t i = 0; i < layout->count; i++)
            point_at(&layout->placements[i], block + layout->placements[i].offset);
        return OK;
    }

    sharing->shares = calloc(parts * spread.node_count, sizeof *sharing->shares);
    if (!sharing->shares)
        return fail(err, ERR_MEMORY, "out of memory");
    sharing->numa.nodes = spread.node_count;

    uint8_t *begin = place_others(layout, block);
    for (unsigned node = 0; node < spread.node_count; node++) {
        uint8_t *end = place_shares(layout, &spread, node, sharing->shares, begin);
        if (!sharing->numa.refusal)
            sharing->numa.refusal =
                bind_pages(begin, end, block + layout->bytes, spread.nodes[node]);
        begin = end;
    }
    return OK;
}
