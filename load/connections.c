#include "load/connections.h"

#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/clock.h"

/* libcurl calls this to say which events it wants on a socket. It adds the socket to the
 * epoll set, changes its events there, or removes it. */
static int watch_socket(CURL *curl, curl_socket_t socket, int what, void *context, void *unused)
{
    const struct connections *connections = context;
    struct epoll_event event = {
        .events = (what & CURL_POLL_IN ? EPOLLIN : 0) | (what & CURL_POLL_OUT ? EPOLLOUT : 0),
        .data.fd = socket,
    };

    (void)curl, (void)unused;
    if (what == CURL_POLL_REMOVE)
        epoll_ctl(connections->epoll, EPOLL_CTL_DEL, socket, NULL);
    else if (epoll_ctl(connections->epoll, EPOLL_CTL_ADD, socket, &event) != 0)
        return epoll_ctl(connections->epoll, EPOLL_CTL_MOD, socket, &event);
    return 0;
}

/* libcurl calls this to say when it next wants to be called. A
 * negative time cancels the alarm. */
static int set_alarm(CURLM *multi, long milliseconds, void *context)
{
    struct connections *connections = context;

    (void)multi;
    connections->curl_alarm =
        milliseconds < 0 ? INFINITY : clock_now() + 1e-3 * (double)milliseconds;
    return 0;
}

static enum status curl_status(CURLMcode code, struct error *err)
{
    return code == CURLM_OK ? OK : fail(err, ERR_SYSTEM, "libcurl: %s", curl_multi_strerror(code));
}

enum status connections_open(struct connections *connections, size_t count, struct error *err)
{
    CURLM *multi = curl_multi_init();

    *connections = (struct connections){
        .list = calloc(count, sizeof *connections->list),
        .count = count,
        .multi = multi,
        .epoll = epoll_create1(EPOLL_CLOEXEC),
        .curl_alarm = INFINITY,
    };
    if (!connections->list || !multi || connections->epoll < 0)
        return fail(err, ERR_SYSTEM, "cannot prepare %zu connections: %m", count);
    curl_multi_setopt(multi, CURLMOPT_MAXCONNECTS, (long)count);
    curl_multi_setopt(multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    curl_multi_setopt(multi, CURLMOPT_SOCKETDATA, connections);
    curl_multi_setopt(multi, CURLMOPT_TIMERFUNCTION, set_alarm);
    curl_multi_setopt(multi, CURLMOPT_TIMERDATA, connections);
    return OK;
}

void connections_close(struct connections *connections)
{
    for (size_t i = 0; connections->list && i < connections->count; i++) {
        client_close(&connections->list[i].client);
        message_release(&connections->list[i].message);
    }
    curl_multi_cleanup(connections->multi);
    close(connections->epoll);
    free(connections->list);
}

enum status connection_post(struct connections *connections, struct connection *connection,
                            const struct traffic *traffic, double due, struct error *err)
{
    const struct target *target = traffic->target;
    const struct message *message = &connection->message;
    struct http_client *client = &connection->client;

    if (!client->curl) {
        TRY(client_open(client, &target->options->endpoint, err));
        curl_easy_setopt(client->curl, CURLOPT_PRIVATE, connection);
    }
    TRY(client_prepare(client, target->layers[message->call.layer].path, traffic->headers,
                       message->body, message->body_bytes, err));
    TRY(curl_status(curl_multi_add_handle(connections->multi, client->curl), err));
    connection->due = due;
    connections->in_flight++;
    return OK;
}

enum status connections_wait(struct connections *connections, double until, bool *quiet,
                             struct error *err)
{
    double seconds = fmin(until, connections->curl_alarm) - clock_now();
    struct epoll_event events[256];
    int running;

    /* ppoll takes nanoseconds. epoll_wait's whole milliseconds would make requests late. */
    if (seconds > 0)
        ppoll(&(struct pollfd){.fd = connections->epoll, .events = POLLIN}, 1,
              &(struct timespec){(time_t)seconds, (long)(1e9 * fmod(seconds, 1))}, NULL);

    int ready = epoll_wait(connections->epoll, events, COUNT_OF(events), 0);
    for (int i = 0; i < ready; i++) {
        int what = (events[i].events & EPOLLIN ? CURL_CSELECT_IN : 0) |
                   (events[i].events & EPOLLOUT ? CURL_CSELECT_OUT : 0);
        TRY(curl_status(
            curl_multi_socket_action(connections->multi, events[i].data.fd, what, &running), err));
    }

    bool alarm = connections->curl_alarm <= clock_now();
    *quiet = ready <= 0 && !alarm;
    if (!alarm)
        return OK;
    connections->curl_alarm = INFINITY;
    return curl_status(
        curl_multi_socket_action(connections->multi, CURL_SOCKET_TIMEOUT, 0, &running), err);
}

struct connection *connections_next_finished(struct connections *connections)
{
    struct connection *connection;
    int left;

    const CURLMsg *done = curl_multi_info_read(connections->multi, &left);
    if (!done)
        return NULL;
    curl_easy_getinfo(done->easy_handle, CURLINFO_PRIVATE, &connection);
    connection->client.code = done->data.result;
    curl_multi_remove_handle(connections->multi, connection->client.curl);
    connections->in_flight--;
    return connection;
}
