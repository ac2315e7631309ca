#include "server/http/handshakes.h"

#include <gnutls/gnutls.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/compiler.h"
#include "server/http/connection.h"

struct handshake {
    struct MHD_Connection *connection;
    void **state; /* the pointer to this struct, which is cleared when the handshake ends */
    LIST_ENTRY(handshake) link;
};

/* If memory runs out, the handshake still works, but is never suspended. */
void handshakes_add(struct handshakes *all, struct MHD_Connection *connection, void **state)
{
    struct handshake *handshake = *state = malloc(sizeof *handshake);

    if (!handshake)
        return;
    *handshake = (struct handshake){.connection = connection, .state = state};
    LIST_INSERT_HEAD(&all->running, handshake, link);
}

void handshakes_remove(void **state)
{
    struct handshake *handshake = *state;

    if (!handshake)
        return;
    LIST_REMOVE(handshake, link);
    free(handshake);
    *state = NULL;
}

/* GnuTLS describes a session only once its handshake is over. A description can also be missing for
 * want of memory, and a connection that a handler has suspended must not be suspended again. */
static bool is_finished(struct MHD_Connection *connection)
{
    char *description = gnutls_session_get_desc(session_of(connection));
    bool finished = description || is_suspended(connection);

    gnutls_free(description);
    return finished;
}

/* Makes all->epoll readable when the handshake can go on. Returns false on failure. */
static bool watch(struct handshakes *all, struct handshake *handshake)
{
    bool writing = gnutls_record_get_direction(session_of(handshake->connection));
    struct epoll_event event = {.events = writing ? EPOLLOUT : EPOLLIN, .data.ptr = handshake};

    return epoll_ctl(all->epoll, EPOLL_CTL_ADD, socket_of(handshake->connection), &event) == 0;
}

void handshakes_suspend(struct handshakes *all)
{
    for (struct handshake *handshake = LIST_FIRST(&all->running), *next; handshake;
         handshake = next) {
        next = LIST_NEXT(handshake, link);
        if (is_finished(handshake->connection) || !watch(all, handshake)) {
            handshakes_remove(handshake->state);
            continue;
        }
        MHD_suspend_connection(handshake->connection);
        LIST_REMOVE(handshake, link);
        LIST_INSERT_HEAD(&all->suspended, handshake, link);
    }
}

static void resume(struct handshakes *all, struct handshake *handshake)
{
    epoll_ctl(all->epoll, EPOLL_CTL_DEL, socket_of(handshake->connection), NULL);
    MHD_resume_connection(handshake->connection);
    LIST_REMOVE(handshake, link);
    LIST_INSERT_HEAD(&all->running, handshake, link);
}

void handshakes_resume_ready(struct handshakes *all)
{
    struct epoll_event events[64];
    int count = epoll_wait(all->epoll, events, COUNT_OF(events), 0);

    for (int i = 0; i < count; i++)
        resume(all, events[i].data.ptr);
}

void handshakes_resume_all(struct handshakes *all)
{
    while (!LIST_EMPTY(&all->suspended))
        resume(all, LIST_FIRST(&all->suspended));
}
