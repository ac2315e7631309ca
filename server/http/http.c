#include "server/http/http.h"

#include <math.h>
#include <microhttpd.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "server/http/route.h"
#include "server/http/watchdog.h"

enum {
    MAX_PEM_BYTES = 1 << 20,
    SPARE_FILES = 2048,         /* beside connections: checkpoint shards, and lingering sockets */
    WORTH_DISCARDING = 1 << 20, /* of a refused body, to keep its connection */
};

struct http {
    struct service *service;
    struct MHD_Daemon *daemon;
    struct watchdog *watchdog;
    struct MHD_Response *out_of_memory;
    char *certificate, *key;
    int listener;

    atomic_bool started;
    struct error complaint; /* the library's first, while it starts */
};

struct exchange {
    struct call call; /* first, so that a call leads back here */
    struct http *http;
    struct MHD_Connection *connection;
    int fd;
    size_t expected, received; /* bytes of body */
    bool suspended, refused_early;
    handler *then;
};

static struct exchange *exchange_of(const struct call *call)
{
    return (struct exchange *)call;
}

static int socket_of(struct MHD_Connection *connection)
{
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

static void allow(struct http *http, int fd, unsigned seconds)
{
    watchdog_set(http->watchdog, fd, clock_now() + seconds);
}

const char *call_header(const struct call *call, const char *name)
{
    return MHD_lookup_connection_value(exchange_of(call)->connection, MHD_HEADER_KIND, name);
}

const char *call_query(const struct call *call, const char *name)
{
    return MHD_lookup_connection_value(exchange_of(call)->connection, MHD_GET_ARGUMENT_KIND, name);
}

void call_suspend(struct call *call)
{
    struct exchange *x = exchange_of(call);

    watchdog_set(x->http->watchdog, x->fd, INFINITY);
    x->suspended = true;
    MHD_suspend_connection(x->connection);
}

void call_resume(struct call *call, enum status status, handler *then)
{
    struct exchange *x = exchange_of(call);

    call->status = status;
    x->then = then;
    allow(x->http, x->fd, call->service->options->transfer_seconds);
    MHD_resume_connection(x->connection);
}

bool call_abandoned(const struct call *call)
{
    struct pollfd socket = {exchange_of(call)->fd, POLLRDHUP, 0};

    return poll(&socket, 1, 0) == 1;
}

/* An upload must keep the pace that would end it in time, so a stalled one soon lets go of the
 * memory that was reserved for it. */
static void pace_upload(const struct exchange *x)
{
    const struct options *options = x->http->service->options;
    double share = x->expected ? (double)x->received / (double)x->expected : 1;
    double seconds = options->header_seconds + share * options->transfer_seconds;

    watchdog_set(x->http->watchdog, x->fd,
                 x->call.started + fmin(seconds, options->transfer_seconds));
}

static bool add_headers(struct MHD_Response *response, const struct call *call)
{
    const struct reply *reply = &call->reply;
    bool added = !reply->type || MHD_add_response_header(response, "Content-Type", reply->type);

    for (size_t i = 0; added && i < reply->header_count; i++)
        added = MHD_add_response_header(response, reply->headers[i].name, reply->headers[i].value);
    if (added && call->service->draining)
        added = MHD_add_response_header(response, "Connection", "close");
    return added;
}

static enum MHD_Result respond(struct exchange *x)
{
    struct call *call = &x->call;

    call_conclude(call);
    allow(x->http, x->fd, call->service->options->transfer_seconds);
    struct MHD_Response *response = MHD_create_response_from_buffer(
        call->reply.size, (void *)call->reply.bytes, MHD_RESPMEM_PERSISTENT);
    enum MHD_Result queued = response && add_headers(response, call)
                                 ? MHD_queue_response(x->connection, call->code, response)
                                 : MHD_queue_response(x->connection, 503, x->http->out_of_memory);
    MHD_destroy_response(response);
    return queued;
}

/* The library lets through framing that a proxy in front might read differently. */
static enum status read_framing(struct exchange *x, struct error *err)
{
    const char *length = call_header(&x->call, "Content-Length");
    const char *encoding = call_header(&x->call, "Transfer-Encoding");

    if (encoding && (length || strcasecmp(encoding, "chunked") != 0)) {
        x->refused_early = true;
        return fail(err, ERR_INVALID, "send either Content-Length or Transfer-Encoding: chunked");
    }
    x->expected = length ? strtoull(length, NULL, 10) : 0;
    return OK;
}

/* A reply can be queued now, which closes the connection, or after the whole body. */
static enum MHD_Result take_headers(struct exchange *x)
{
    struct call *call = &x->call;

    call->status = read_framing(x, &call->error);
    if (call->status == OK)
        call->status = call_begin(call, x->expected, &call->error);
    if (call->status != OK && (x->expected > WORTH_DISCARDING || call_header(call, "Expect")))
        x->refused_early = true;
    if (x->refused_early)
        return respond(x);
    x->then = call->status == OK ? call->route->handle : NULL;
    pace_upload(x);
    return MHD_YES;
}

static void take_body(struct exchange *x, const char *bytes, size_t size)
{
    struct call *call = &x->call;

    if (call->status == OK)
        call->status = call_append(call, bytes, size, &call->error);
    if (call->status != OK)
        buffer_release(&call->body);
    x->received += size;
    pace_upload(x);
}

static enum MHD_Result run_handler(struct exchange *x)
{
    struct call *call = &x->call;

    x->suspended = false;
    if (call->status == OK && x->then) {
        enum status status = x->then(call, &call->error);
        if (x->suspended)
            return MHD_YES;
        call->status = status;
    }
    return respond(x);
}

/* Runs for the headers, for each piece of the body, at its end, and after each resumption. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *bytes, size_t *size, void **state)
{
    struct http *http = context;
    struct exchange *x = *state;

    (void)version;
    if (x && *size) {
        take_body(x, bytes, *size);
        *size = 0;
        return MHD_YES;
    }
    if (x)
        return run_handler(x);

    *state = x = calloc(1, sizeof *x);
    if (!x)
        return MHD_queue_response(connection, 503, http->out_of_memory);
    x->http = http;
    x->connection = connection;
    x->fd = socket_of(connection);
    x->call.service = http->service;
    x->call.method = method;
    x->call.path = path;
    x->call.started = clock_now();
    http->service->open_calls++;
    return take_headers(x);
}

/* Runs once a request's first line is in. */
static void *on_first_line(void *context, const char *target, struct MHD_Connection *connection)
{
    struct http *http = context;

    (void)target;
    allow(http, socket_of(connection), http->service->options->header_seconds);
    return NULL;
}

static void log_lost(struct http *http, int fd, const struct exchange *x)
{
    bool late = watchdog_expired(http->watchdog, fd);

    if (!x)
        log_line(LOG_WARNING, "a request's headers %s",
                 late ? "missed their deadline" : "were malformed, too long or cut off");
    else if (!x->call.code)
        call_log_lost(&x->call, late ? "the body missed its deadline"
                                     : "the connection broke before there was a reply");
    else if (x->call.status == OK)
        call_log_lost(&x->call, late ? "the reply missed its deadline"
                                     : "the connection broke during the reply");
}

static void on_request_end(void *context, struct MHD_Connection *connection, void **state,
                           enum MHD_RequestTerminationCode how)
{
    struct http *http = context;
    const struct options *options = http->service->options;
    struct exchange *x = *state;
    int fd = socket_of(connection);

    if (how != MHD_REQUEST_TERMINATED_COMPLETED_OK)
        log_lost(http, fd, x);
    else if (!x || x->refused_early)
        watchdog_linger(http->watchdog, fd, clock_now() + options->transfer_seconds);
    allow(http, fd, options->idle_seconds);
    if (!x)
        return;
    call_release(&x->call);
    free(x);
    *state = NULL;
    http->service->open_calls--;
}

static void on_connection(void *context, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode event)
{
    struct http *http = context;
    int fd = socket_of(connection);

    (void)state;
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
        watchdog_add(http->watchdog, fd);
        allow(http, fd, http->service->options->header_seconds);
    } else {
        watchdog_remove(http->watchdog, fd);
    }
}

/* What the library says later repeats what log_lost does. */
PRINTF(2, 0) static void on_complaint(void *context, const char *format, va_list arguments)
{
    struct http *http = context;
    char *message = http->complaint.message;

    if (http->started || *message)
        return;
    vsnprintf(message, sizeof http->complaint.message, format, arguments);
    message[strcspn(message, "\n")] = '\0';
}

/* Sets the limit on open files to what the connections need, or as near as is allowed. */
static size_t limit_files(size_t connections)
{
    struct rlimit files;

    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = min_size(files.rlim_max, connections + SPARE_FILES);
    setrlimit(RLIMIT_NOFILE, &files);
    return files.rlim_cur;
}

static enum status prepare(struct http *http, size_t *connections, struct error *err)
{
    static char no_memory[] = "{\"error\": \"out of memory; try again\"}\n";
    const struct options *options = http->service->options;
    size_t files = limit_files(*connections), spare = min_size(SPARE_FILES, files / 4), size;

    if (files - spare < *connections) {
        *connections = files - spare;
        log_line(LOG_WARNING, "ulimit -n allows only %zu connections", *connections);
    }
    if (options->tls_cert) {
        TRY(file_read(options->tls_cert, MAX_PEM_BYTES, &http->certificate, &size, err));
        TRY(file_read(options->tls_key, MAX_PEM_BYTES, &http->key, &size, err));
    }
    http->watchdog = watchdog_start(files, spare / 2);
    http->out_of_memory =
        MHD_create_response_from_buffer(strlen(no_memory), no_memory, MHD_RESPMEM_PERSISTENT);
    if (!http->watchdog || !http->out_of_memory ||
        !MHD_add_response_header(http->out_of_memory, "Content-Type", JSON_TYPE) ||
        !MHD_add_response_header(http->out_of_memory, "Retry-After", "1"))
        return fail(err, ERR_MEMORY, "out of memory or threads while starting the HTTP server");
    return OK;
}

static enum status start_daemon(struct http *http, size_t connections, struct error *err)
{
    const struct options *options = http->service->options;
    unsigned threads = (unsigned)min_size(2 + options->threads / 8, 16);
    struct MHD_OptionItem tls[] = {
        {MHD_OPTION_HTTPS_MEM_CERT, 0, http->certificate},
        {MHD_OPTION_HTTPS_MEM_KEY, 0, http->key},
        {MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"},
        {MHD_OPTION_END, 0, NULL},
    };

    /* Not epoll: that loop goes to sleep when exactly 128 connections are ready. */
    // clang-format off
    http->daemon = MHD_start_daemon(
        MHD_USE_POLL_INTERNAL_THREAD | MHD_ALLOW_SUSPEND_RESUME | MHD_USE_ERROR_LOG |
            (http->key ? MHD_USE_TLS : 0),
        0, NULL, NULL, on_request, http,
        MHD_OPTION_EXTERNAL_LOGGER, on_complaint, http,
        MHD_OPTION_URI_LOG_CALLBACK, on_first_line, http,
        MHD_OPTION_NOTIFY_COMPLETED, on_request_end, http,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, http,
        MHD_OPTION_LISTEN_SOCKET, http->listener,
        MHD_OPTION_THREAD_POOL_SIZE, threads,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)connections,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_BYTES,
        MHD_OPTION_ARRAY, http->key ? tls : &tls[COUNT_OF(tls) - 1],
        MHD_OPTION_END);
    // clang-format on
    http->started = true;
    if (!http->daemon && http->key)
        return fail(err, ERR_INVALID,
                    "%s and %s are not a PEM certificate and its unencrypted key: %s",
                    options->tls_cert, options->tls_key, http->complaint.message);
    if (!http->daemon)
        return fail(err, ERR_SYSTEM, "cannot start the HTTP server: %s", http->complaint.message);
    return OK;
}

enum status http_start(struct service *service, const struct listener *listener, struct http **out,
                       struct error *err)
{
    struct http *http = *out = calloc(1, sizeof *http);
    size_t connections = service->limits.connections;

    if (!http)
        return fail(err, ERR_MEMORY, "out of memory");
    http->service = service;
    http->listener = listener->fd;
    TRY(prepare(http, &connections, err));
    return start_daemon(http, connections, err);
}

void http_stop_accepting(struct http *http)
{
    if (http->daemon && MHD_quiesce_daemon(http->daemon) != MHD_INVALID_SOCKET)
        shutdown(http->listener, SHUT_RDWR); /* or new clients would hang in the backlog */
}

void http_stop(struct http *http)
{
    if (!http)
        return;
    http_stop_accepting(http); /* also keeps the library from closing the listener */
    MHD_stop_daemon(http->daemon);
    watchdog_stop(http->watchdog);
    MHD_destroy_response(http->out_of_memory);
    free(http->certificate);
    free(http->key);
    free(http);
}
