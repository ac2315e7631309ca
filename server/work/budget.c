#include "server/work/budget.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/pages.h"
#include "base/text.h"

enum {
    /* From this size up, buffers are mmapped, so freeing one returns the memory. */
    LARGE = 32 << 10,
    MAX_SPARES = 256,
    SPARE_SHARE = 16, /* 1/16 of the budget is set aside for spares */
};

/* How many times its own size a buffer must leave free. budget.h gives the reasons. */
enum purpose { FOR_WORK = 1, FOR_UPLOAD = 3 };

struct budget {
    size_t total;
    atomic_size_t used;

    pthread_mutex_t lock;
    struct buffer spares[MAX_SPARES]; /* oldest first */
    size_t spare_count, spare_bytes;
    atomic_size_t lent_bytes; /* the sum of on_loan, which counts against the spares' share too */

    pthread_mutex_t refusal_lock; /* uploads give way one at a time */
};

struct budget *budget_create(size_t bytes)
{
    struct budget *budget = calloc(1, sizeof *budget);

    if (budget) {
        budget->total = bytes;
        pthread_mutex_init(&budget->lock, NULL);
        pthread_mutex_init(&budget->refusal_lock, NULL);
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
    pthread_mutex_destroy(&budget->refusal_lock);
    free(budget);
}

size_t budget_used(struct budget *budget)
{
    return budget->used;
}

/* Rounds a size up to its size class. Above LARGE there are four classes in each doubling: few
 * enough for a spare to fit the next request, and at most a quarter is wasted. */
static size_t capacity_for(size_t size)
{
    size_t unit = LARGE / 4;

    while (size / unit >= 8)
        unit *= 2;
    return size < LARGE ? max_size(size, 1) : round_up(size, unit);
}

/* The most that all buffers together may hold, if one of that capacity is to be granted: the
 * budget, less the spares' share and the margin that this buffer must leave free. */
static size_t ceiling_for(const struct budget *budget, size_t capacity, enum purpose purpose)
{
    size_t margin = purpose * min_size(capacity, budget->total / 8);

    return budget->total - budget->total / SPARE_SHARE - margin;
}

/* Counts bytes as used, provided that they and then_bytes more would stay within the ceiling. */
static bool reserve(struct budget *budget, size_t bytes, size_t then_bytes, size_t ceiling)
{
    size_t used = budget->used;

    while (used + bytes + then_bytes <= ceiling)
        if (atomic_compare_exchange_weak(&budget->used, &used, used + bytes))
            return true;
    return false;
}

/* Fails with ERR_BUSY, and a message that other requests hold the budget. */
static enum status no_room(const struct budget *budget, struct error *err)
{
    error_set(err, "other requests hold the %s of memory for buffers; try again",
              size_text(budget->total).text);
    return ERR_BUSY;
}

/* Takes spare i out of the list and its totals, and returns it unfreed. The caller holds the
 * lock. */
static struct buffer remove_spare(struct budget *budget, size_t i)
{
    struct buffer spare = budget->spares[i];

    budget->spare_count--;
    budget->spare_bytes -= spare.capacity;
    memmove(budget->spares + i, budget->spares + i + 1, (budget->spare_count - i) * sizeof spare);
    return spare;
}

/* Takes the largest spare whose capacity is from least to most, or returns an empty buffer if there
 * is none. The spare's bytes beyond the first charge are recorded as on loan. */
static struct buffer take_spare(struct budget *budget, size_t charge, size_t least, size_t most)
{
    struct buffer spare = {0};
    size_t best = MAX_SPARES;

    if (least < LARGE)
        return spare;
    pthread_mutex_lock(&budget->lock);
    for (size_t i = budget->spare_count; least <= most && i-- > 0;) {
        size_t capacity = budget->spares[i].capacity;
        if (capacity >= least && capacity <= most) {
            best = i;
            least = capacity + 1;
        }
    }
    if (best < MAX_SPARES) {
        spare = remove_spare(budget, best);
        spare.on_loan = spare.capacity - charge;
        budget->lent_bytes += spare.on_loan;
    }
    pthread_mutex_unlock(&budget->lock);
    return spare;
}

/* Keeps released memory as a spare, and frees the oldest spares if that makes room. Returns false,
 * and keeps nothing, if it cannot fit in the spares' share beside the bytes on loan. */
static bool keep_spare(struct budget *budget, char *bytes, size_t capacity)
{
    const size_t share = budget->total / SPARE_SHARE;
    bool kept = false;

    pthread_mutex_lock(&budget->lock);
    for (size_t needed; !kept && (needed = budget->lent_bytes + capacity) <= share;) {
        kept = budget->spare_count < MAX_SPARES && budget->spare_bytes + needed <= share;
        if (kept) {
            budget->spares[budget->spare_count++] = (struct buffer){bytes, capacity, budget, 0};
            budget->spare_bytes += capacity;
        } else {
            struct buffer oldest = remove_spare(budget, 0);
            pthread_mutex_unlock(&budget->lock);
            pages_free(oldest.bytes, oldest.capacity);
            pthread_mutex_lock(&budget->lock);
        }
    }
    pthread_mutex_unlock(&budget->lock);
    return kept;
}

/* Returns a spare whose capacity is from least to most, or else new memory of charge bytes. The
 * buffer's bytes are NULL on failure. The caller has counted charge in budget->used already. */
static struct buffer allocate(struct budget *budget, size_t charge, size_t least, size_t most)
{
    struct buffer spare = take_spare(budget, charge, least, most);

    if (spare.bytes)
        return spare;
    return (struct buffer){charge < LARGE ? malloc(charge) : pages_alloc(charge), charge, budget,
                           0};
}

enum status buffer_take(struct buffer *buffer, struct budget *budget, size_t size,
                        struct error *err)
{
    size_t capacity = capacity_for(size);

    if (!reserve(budget, capacity, 0, ceiling_for(budget, capacity, FOR_WORK)))
        return no_room(budget, err);

    struct buffer taken = allocate(budget, capacity, capacity, capacity);
    if (!taken.bytes) {
        budget->used -= capacity;
        return out_of_memory(err);
    }
    *buffer = taken;
    return OK;
}

/* The bytes of a buffer that count in budget->used. */
static size_t charge_of(const struct buffer *buffer)
{
    return buffer->capacity - buffer->on_loan;
}

/* Raises what an upload counts as in the budget to charge bytes, provided that final_charge would
 * fit too. Otherwise it releases the upload's buffer, and returns false.
 *
 * Uploads on several threads may run out of room at the same moment, when it is enough for one of
 * them to give way. So each tries once more under a lock, and by then finds the memory of the
 * uploads that gave way before it. */
static bool charge_or_give_way(struct buffer *buffer, struct budget *budget, size_t charge,
                               size_t final_charge)
{
    size_t now = charge - charge_of(buffer), later = final_charge - charge;
    size_t ceiling = ceiling_for(budget, final_charge, FOR_UPLOAD);

    if (reserve(budget, now, later, ceiling))
        return true;
    pthread_mutex_lock(&budget->refusal_lock);
    bool granted = reserve(budget, now, later, ceiling);
    if (!granted)
        buffer_release(buffer);
    pthread_mutex_unlock(&budget->refusal_lock);
    return granted;
}

/* Moves an upload from a buffer that is small or empty to one of at least charge bytes. Returns
 * false if memory runs out.
 *
 * If it can, it borrows a spare of the upload's final size, or the largest spare if that size is
 * unknown, and so avoids page faults. The unfilled end of that spare still counts in the spares'
 * share of the budget, so the loan takes nothing from other requests. */
static bool move_upload(struct buffer *buffer, struct budget *budget, size_t charge,
                        size_t final_size)
{
    size_t least = max_size(charge, capacity_for(final_size));
    struct buffer larger = allocate(budget, charge, least, final_size ? least : SIZE_MAX);

    if (!larger.bytes)
        return false;
    if (buffer->bytes)
        memcpy(larger.bytes, buffer->bytes, buffer->capacity);
    free(buffer->bytes);
    *buffer = larger;
    return true;
}

/* Extends a large upload to charge bytes: first out of the bytes that it has on loan, and then with
 * new pages. Returns false if memory runs out. */
static bool extend_upload(struct buffer *buffer, size_t charge)
{
    if (charge > buffer->capacity) {
        char *bytes = pages_grow(buffer->bytes, buffer->capacity, charge);
        if (!bytes)
            return false;
        buffer->bytes = bytes;
        buffer->capacity = charge;
    }
    buffer->budget->lent_bytes -= buffer->on_loan - (buffer->capacity - charge);
    buffer->on_loan = buffer->capacity - charge;
    return true;
}

enum status buffer_grow(struct buffer *buffer, struct budget *budget, size_t size,
                        size_t final_size, struct error *err)
{
    size_t charge = capacity_for(size), final_charge = capacity_for(max_size(size, final_size));

    if (charge <= charge_of(buffer))
        return OK;
    if (!charge_or_give_way(buffer, budget, charge, final_charge))
        return no_room(budget, err);
    if (buffer->capacity < LARGE ? move_upload(buffer, budget, charge, final_size)
                                 : extend_upload(buffer, charge))
        return OK;
    budget->used -= charge - charge_of(buffer);
    buffer_release(buffer);
    return out_of_memory(err);
}

void buffer_release(struct buffer *buffer)
{
    struct budget *budget = buffer->budget;

    if (!budget)
        return;
    if (buffer->on_loan)
        budget->lent_bytes -= buffer->on_loan;
    if (buffer->capacity < LARGE)
        free(buffer->bytes);
    else if (!keep_spare(budget, buffer->bytes, buffer->capacity))
        pages_free(buffer->bytes, buffer->capacity);
    budget->used -= charge_of(buffer);
    *buffer = (struct buffer){0};
}
