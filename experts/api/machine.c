/* machine.c - the part of moed.h that fits a team of threads to the machine. */
#include "base/compiler.h"
#include "base/resources.h"
#include "experts/moed.h"
#include "experts/threads/pinning.h"

unsigned moed_default_threads(void)
{
    return (unsigned)min_size(min_size(topology_full_team(), cpu_quota("")), MOED_MAX_THREADS);
}

/* A caller's number of threads, with the default for 0, and within the limit. */
static unsigned team_size(unsigned threads)
{
    return threads ? (unsigned)min_size(threads, MOED_MAX_THREADS) : moed_default_threads();
}

size_t moed_cache_bytes(unsigned threads)
{
    return topology_cache_bytes(team_size(threads));
}

void moed_pin_threads(unsigned threads)
{
    pin_team(team_size(threads));
}

void moed_unpin_thread(void)
{
    unpin_thread();
}
