#include "experts/timing/hardware.h"

#include <math.h>
#include <omp.h>
#include <string.h>

#include "base/clock.h"
#include "base/pages.h"

enum { PIECE_BYTES = 2 << 20, PEAK_ROUNDS = 200000, NODE_TRIES = 3, ALL_NODES = MAX_NODES };

size_t hardware_cache_bound(unsigned threads)
{
    return max_size(2 * topology_cache_bytes(threads), 128 << 20);
}

static void write_piece(char *piece)
{
    memset(piece, 1, PIECE_BYTES);
}

static void read_piece(char *piece)
{
    for (size_t at = 0; at < PIECE_BYTES; at += CACHE_LINE) {
        __builtin_prefetch(piece + at + PREFETCH_BYTES);
        (void)*(volatile char *)(piece + at);
    }
}

/* Has the threads of one node, or of ALL_NODES, visit each piece of their node's part. Returns the
 * bytes per second. */
static double visit_pieces(const struct bandwidth_probe *probe, unsigned wanted,
                           void (*visit)(char *piece))
{
    const struct spread *spread = &probe->seating->spread;
    const size_t pieces = probe->bytes / PIECE_BYTES;
    const double start = clock_now();
    atomic_size_t taken[MAX_NODES] = {0};
    size_t visited = 0;

    seating_open(probe->seating, spread_threads(spread));
#pragma omp parallel num_threads(spread_threads(spread)) reduction(+ : visited)
    {
        const unsigned seat = seating_take(probe->seating, (unsigned)omp_get_thread_num());
        unsigned node = 0;

        while (seat >= spread->first_seats[node + 1])
            node++;
        const size_t first = spread_start(spread, node, pieces);
        const size_t end =
            wanted == node || wanted == ALL_NODES ? spread_start(spread, node + 1, pieces) : first;
        for (size_t piece; (piece = first + taken[node]++) < end; visited++)
            visit(probe->memory + piece * PIECE_BYTES);
    }
    return (double)(visited * PIECE_BYTES) / (clock_now() - start);
}

enum status probe_create(unsigned threads, struct bandwidth_probe *probe, struct error *err)
{
    size_t bytes = round_up(max_size(2 * hardware_cache_bound(threads), 512 << 20), PIECE_BYTES);

    *probe = (struct bandwidth_probe){pages_alloc(bytes + PREFETCH_BYTES), bytes,
                                      pages_alloc(sizeof *probe->seating)};
    if (!probe->memory || !probe->seating)
        return fail(err, ERR_MEMORY, "no memory for %zu MiB to measure bandwidth", bytes >> 20);
    seating_open(probe->seating, threads);
    visit_pieces(probe, ALL_NODES, write_piece);
    return OK;
}

void probe_destroy(struct bandwidth_probe *probe)
{
    pages_free(probe->memory, probe->bytes + PREFETCH_BYTES);
    pages_free(probe->seating, sizeof *probe->seating);
}

double probe_bandwidth(const struct bandwidth_probe *probe)
{
    return visit_pieces(probe, ALL_NODES, read_piece);
}

double probe_node_bandwidth(const struct bandwidth_probe *probe, unsigned node)
{
    double best = 0;

    for (int i = 0; i < NODE_TRIES; i++)
        best = fmax(best, visit_pieces(probe, node, read_piece));
    return best;
}

double hardware_peak(const struct kernel *kernel, unsigned threads)
{
    double rate = 0;

#pragma omp parallel num_threads(threads) reduction(+ : rate)
    {
#pragma omp barrier
        double start = clock_now(), operations = kernel->peak(PEAK_ROUNDS);
        rate += operations / (clock_now() - start);
    }
    return rate;
}
