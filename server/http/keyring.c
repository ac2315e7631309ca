#include "server/http/keyring.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/api_key.h"
#include "base/clock.h"
#include "base/log.h"
#include "server/http/watched_file.h"

/* The longest that the file goes unread while calls arrive. It is also how long the previous keys
 * outlast a change: a file that is being rewritten may be caught with only some of its lines. */
static const double settle_seconds = 1;

struct keyring {
    pthread_mutex_t
        file_lock;            /* apart from keys_lock, so that others check keys during a reading */
    struct watched_file file; /* its path is NULL if the key came from MOED_API_KEY */
    _Atomic double next_reading;

    pthread_mutex_t keys_lock;
    struct api_keys current, previous;
    double previous_until; /* these times are by clock_now */
};

/* Reads the file, and if it has changed, makes its keys the current ones. The keys from before stay
 * valid until a second after the change. *changed says whether there was a change. */
static enum status read_keys(struct keyring *ring, bool *changed, struct error *err)
{
    const double now = clock_now();
    struct api_keys keys;

    ring->next_reading = now + settle_seconds;
    TRY(watched_file_read(&ring->file, changed, err));
    if (!*changed)
        return OK;
    TRY(api_keys_parse(&keys, ring->file.text, ring->file.size, ring->file.path, err));

    pthread_mutex_lock(&ring->keys_lock);
    if (now < ring->previous_until) { /* the current keys may be from half a file */
        free(ring->current.list);
    } else {
        free(ring->previous.list);
        ring->previous = ring->current;
        ring->previous_until =
            ring->current.count ? now + settle_seconds - fabs(ring->file.age) : 0;
    }
    ring->current = keys;
    pthread_mutex_unlock(&ring->keys_lock);
    return OK;
}

/* Reads the key file again, if there is one, and logs a change or a failure. After a failure the
 * old keys stay. Unless forced, it does nothing until a second after the last reading. */
static void refresh(struct keyring *ring, bool forced)
{
    struct error err;
    bool changed;

    if (!ring->file.path || (!forced && clock_now() < ring->next_reading))
        return;
    pthread_mutex_lock(&ring->file_lock);
    if (read_keys(ring, &changed, &err) != OK)
        watched_file_complain(&ring->file, &err, "the old keys");
    else if (changed)
        log_line(LOG_INFO, "%s now holds %zu key%s", ring->file.path, ring->current.count,
                 ring->current.count == 1 ? "" : "s");
    pthread_mutex_unlock(&ring->file_lock);
}

enum status keyring_create(const char *text, const char *path, struct keyring **keyring,
                           struct error *err)
{
    struct keyring *ring = *keyring = text || path ? malloc(sizeof *ring) : NULL;
    bool changed;

    if (!ring)
        return text || path ? fail(err, ERR_MEMORY, "out of memory") : OK;
    *ring = (struct keyring){
        .file_lock = PTHREAD_MUTEX_INITIALIZER,
        .file = {.path = path, .max_bytes = MAX_KEY_FILE_BYTES},
        .keys_lock = PTHREAD_MUTEX_INITIALIZER,
    };
    if (path)
        return read_keys(ring, &changed, err);
    ring->current = (struct api_keys){malloc(sizeof(struct api_key)), 1};
    if (!ring->current.list)
        return fail(err, ERR_MEMORY, "out of memory");
    return api_key_read(ring->current.list, text, NULL, err);
}

void keyring_destroy(struct keyring *ring)
{
    if (!ring)
        return;
    free(ring->file.text);
    free(ring->current.list);
    free(ring->previous.list);
    free(ring);
}

/* Whether guess is among the keys. The time taken depends only on the guess's length and on the
 * number of keys, so it reveals nothing of any key. */
static bool is_among_keys(const struct api_keys *keys, const char *guess, size_t length)
{
    bool found = false;

    for (size_t k = 0; k < keys->count; k++) {
        volatile size_t difference = length ^ keys->list[k].length;
        for (size_t i = 0; i < min_size(length, MAX_KEY_BYTES); i++)
            difference |= (unsigned char)(guess[i] ^ keys->list[k].text[i]);
        found |= difference == 0;
    }
    return found;
}

/* Whether guess is a current key, or a previous key whose time has not run out. It does not read
 * the file. */
static bool is_accepted(struct keyring *ring, const char *guess, size_t length)
{
    pthread_mutex_lock(&ring->keys_lock);
    bool accepted =
        is_among_keys(&ring->current, guess, length) ||
        (clock_now() < ring->previous_until && is_among_keys(&ring->previous, guess, length));
    pthread_mutex_unlock(&ring->keys_lock);
    return accepted;
}

bool keyring_accepts(struct keyring *ring, const char *guess, size_t length)
{
    refresh(ring, false);
    if (is_accepted(ring, guess, length))
        return true;
    refresh(ring, true); /* the key may have been added just now */
    return is_accepted(ring, guess, length);
}
