#include "experts/timing/hardware.h"

#include <string.h>

#include "base/clock.h"
#include "base/pages.h"

enum { PIECE_BYTES = 2 << 20, PEAK_ROUNDS = 200000 };

size_t hardware_cache_bound(unsigned threads)
{
    return min_size(max_size(threads, 4), 40) * (32 << 20);
}

enum status probe_create(unsigned threads, struct bandwidth_probe *probe, struct error *err)
{
    size_t bytes = 4 * hardware_cache_bound(threads);
    char *memory = pages_alloc(bytes + PREFETCH_BYTES);

    if (!memory)
        return fail(err, ERR_MEMORY, "no memory for %zu MiB to measure bandwidth", bytes >> 20);
#pragma omp parallel for num_threads(threads)
    for (size_t at = 0; at < bytes; at += PIECE_BYTES)
        memset(memory + at, 1, PIECE_BYTES);
    *probe = (struct bandwidth_probe){memory, bytes, threads};
    return OK;
}

void probe_destroy(struct bandwidth_probe *probe)
{
    pages_free(probe->memory, probe->bytes + PREFETCH_BYTES);
}

double probe_bandwidth(const struct bandwidth_probe *probe)
{
    double start = clock_now();

#pragma omp parallel for num_threads(probe->threads) schedule(dynamic)
    for (size_t piece = 0; piece < probe->bytes; piece += PIECE_BYTES) {
        const char *bytes = probe->memory + piece;
        for (size_t at = 0; at < PIECE_BYTES; at += CACHE_LINE) {
            __builtin_prefetch(bytes + at + PREFETCH_BYTES);
            (void)*(const volatile char *)(bytes + at);
        }
    }
    return (double)probe->bytes / (clock_now() - start);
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
