#include "server/work/budget.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/pages.h"
#include "base/text.h"

enum {
    LARGE = 32 << 10, /* from here up, buffers are mapped, so that freeing one frees the memory */
    MAX_SPARES = 256,
    SPARE_SHARE = 16, /* the spares have this fraction of the budget to themselves */
};

struct budget {
    size_t total;
    atomic_size_t used;

    pthread_mutex_t lock;
    struct buffer spares[MAX_SPARES]; /* oldest first */
    size_t spare_count, spare_bytes;
};

struct budget *budget_create(size_t bytes)
{
    struct budget *budget = calloc(1, sizeof *budget);

    if (budget) {
        budget->total = bytes;
        pthread_mutex_init(&budget->lock, NULL);
    }
    return budget;
}

void budget_destroy(struct budget *budget)
{
    if (!budget)
        return;
    for (size_t i = 0; i < budget->spare_count; i++)
        pages_free(budget->spares[i].bytes, budget->spares[i].capacity);
    pthread_mutex_destroy(&budget->lock);
    free(budget);
}

size_t budget_used(struct budget *budget)
{
    return budget->used;
}

/* Four sizes in each doubling: few enough for spares to match, and at most a quarter wasted. */
static size_t capacity_for(size_t size)
{
    size_t unit = LARGE / 4;

    while (size / unit >= 8)
        unit *= 2;
    return size < LARGE ? max_size(size, 1) : round_up(size, unit);
}

static bool reserve(struct budget *budget, size_t bytes, enum purpose purpose)
{
    size_t margin = purpose * min_size(bytes, budget->total / 8);
    size_t ceiling = budget->total - budget->total / SPARE_SHARE - margin;
    size_t used = budget->used;

    while (used + bytes <= ceiling)
        if (atomic_compare_exchange_weak(&budget->used, &used, used + bytes))
            return true;
    return false;
}

static struct buffer remove_spare(struct budget *budget, size_t i)
{
    struct buffer spare = budget->spares[i];

    budget->spare_count--;
    budget->spare_bytes -= spare.capacity;
    memmove(budget->spares + i, budget->spares + i + 1, (budget->spare_count - i) * sizeof spare);
    return spare;
}

static char *allocate_large(struct budget *budget, size_t capacity)
{
    char *bytes = NULL;

    pthread_mutex_lock(&budget->lock);
    for (size_t i = budget->spare_count; !bytes && i-- > 0;)
        if (budget->spares[i].capacity == capacity)
            bytes = remove_spare(budget, i).bytes;
    pthread_mutex_unlock(&budget->lock);
    return bytes ? bytes : pages_alloc(capacity);
}

static void keep_spare(struct budget *budget, const struct buffer *buffer)
{
    pthread_mutex_lock(&budget->lock);
    while (budget->spare_count == MAX_SPARES ||
           budget->spare_bytes + buffer->capacity > budget->total / SPARE_SHARE) {
        struct buffer oldest = remove_spare(budget, 0);
        pthread_mutex_unlock(&budget->lock);
        pages_free(oldest.bytes, oldest.capacity);
        pthread_mutex_lock(&budget->lock);
    }
    budget->spares[budget->spare_count++] = *buffer;
    budget->spare_bytes += buffer->capacity;
    pthread_mutex_unlock(&budget->lock);
}

enum status buffer_take(struct buffer *buffer, struct budget *budget, size_t size,
                        enum purpose purpose, struct error *err)
{
    size_t capacity = capacity_for(size);

    if (!reserve(budget, capacity, purpose))
        return fail(err, ERR_BUSY, "other requests hold the %s of memory for buffers; try again",
                    size_text(budget->total).text);

    char *bytes = capacity < LARGE ? malloc(capacity) : allocate_large(budget, capacity);
    if (!bytes) {
        budget->used -= capacity;
        return out_of_memory(err);
    }
    *buffer = (struct buffer){bytes, capacity, budget};
    return OK;
}

void buffer_release(struct buffer *buffer)
{
    struct budget *budget = buffer->budget;

    if (!budget)
        return;
    if (buffer->capacity < LARGE)
        free(buffer->bytes);
    else if (buffer->capacity > budget->total / SPARE_SHARE)
        pages_free(buffer->bytes, buffer->capacity);
    else
        keep_spare(budget, buffer);
    budget->used -= buffer->capacity;
    *buffer = (struct buffer){0};
}
