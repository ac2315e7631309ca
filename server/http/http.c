#include "server/http/http.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/log.h"
#include "server/body/reply.h"
#include "server/http/exchange.h"

/* Descriptors beside those of connections and the model's files: lingering sockets, and the rest.
 */
enum { SPARE_FILES = 2048 };

struct http {
    struct exchanges exchanges;
    struct MHD_Daemon *daemon;
    struct listener *listener;

    atomic_bool started;
    struct error complaint; /* libmicrohttpd's first error message while it starts */
};

/* Keeps libmicrohttpd's first message during start-up, to explain a failure. Its later messages
 * repeat what exchange.c logs, so they are dropped. */
PRINTF(2, 0) static void on_complaint(void *context, const char *format, va_list arguments)
{
    struct http *http = context;
    char *message = http->complaint.message;

    if (http->started || *message)
        return;
    vsnprintf(message, sizeof http->complaint.message, format, arguments);
    message[strcspn(message, "\n")] = '\0';
}

/* Sets the limit on open files to that many plus SPARE_FILES, or as near as is allowed. Returns the
 * new limit. */
static size_t limit_files(size_t connections)
{
    struct rlimit files;

    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = min_size(files.rlim_max, connections + SPARE_FILES);
    setrlimit(RLIMIT_NOFILE, &files);
    return files.rlim_cur;
}

/* Makes what the HTTP threads need: enough file descriptors, the TLS certificate, the watchdog and
 * the out-of-memory reply. It lowers *connections, with a warning, if there are too few
 * descriptors. */
static enum status prepare(struct http *http, size_t *connections, struct error *err)
{
    static char no_memory[] = "{\"error\": \"out of memory; try again\"}\n";
    const struct options *options = http->exchanges.service->options;
    const size_t held = http->exchanges.service->model->open_files;
    size_t files = limit_files(*connections + held);
    size_t spare = min_size(SPARE_FILES, (files - held) / 4);

    if (files - held - spare < *connections) {
        *connections = files - held - spare;
        log_line(LOG_WARNING, "ulimit -n allows only %zu connections", *connections);
    }
    if (options->tls_cert)
        TRY(certificate_create(options->tls_cert, options->tls_key, &http->exchanges.certificate,
                               err));
    struct MHD_Response *apology = http->exchanges.out_of_memory =
        MHD_create_response_from_buffer(strlen(no_memory), no_memory, MHD_RESPMEM_PERSISTENT);
    http->exchanges.watchdog = watchdog_start(files, spare / 2);
    if (!http->exchanges.watchdog || !apology ||
        !MHD_add_response_header(apology, "Content-Type", JSON_TYPE) ||
        !MHD_add_response_header(apology, "Retry-After", "1"))
        return fail(err, ERR_MEMORY, "out of memory or threads while starting the HTTP server");
    return OK;
}

/* Starts libmicrohttpd's threads on the listener: 2, and another for every 8 compute threads, up to
 * 16. */
static enum status start_daemon(struct http *http, size_t connections, struct error *err)
{
    const struct options *options = http->exchanges.service->options;
    const struct certificate *certificate = http->exchanges.certificate;
    unsigned threads = (unsigned)min_size(2 + options->threads / 8, 16);
    struct MHD_OptionItem tls[] = {
        {MHD_OPTION_HTTPS_MEM_CERT, 0, certificate ? certificate_chain_text(certificate) : NULL},
        {MHD_OPTION_HTTPS_MEM_KEY, 0, certificate ? certificate_key_text(certificate) : NULL},
        {MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"},
        {MHD_OPTION_END, 0, NULL},
    };

    /* The threads use poll, because libmicrohttpd's epoll loop goes to sleep when exactly 128
     * connections are ready. */
    // clang-format off
    http->daemon = MHD_start_daemon(
        MHD_USE_POLL_INTERNAL_THREAD | MHD_ALLOW_SUSPEND_RESUME | MHD_USE_ERROR_LOG |
            (certificate ? MHD_USE_TLS : 0),
        0, NULL, NULL, on_request, &http->exchanges,
        MHD_OPTION_EXTERNAL_LOGGER, on_complaint, http,
        MHD_OPTION_URI_LOG_CALLBACK, on_first_line, &http->exchanges,
        MHD_OPTION_NOTIFY_COMPLETED, on_request_end, &http->exchanges,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, &http->exchanges,
        MHD_OPTION_LISTEN_SOCKET, http->listener->fd,
        MHD_OPTION_THREAD_POOL_SIZE, threads,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)connections,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_BYTES,
        MHD_OPTION_ARRAY, certificate ? tls : &tls[COUNT_OF(tls) - 1],
        MHD_OPTION_END);
    // clang-format on
    http->started = true;
    if (!http->daemon)
        return fail(err, ERR_SYSTEM, "cannot start the HTTP server: %s", http->complaint.message);
    return OK;
}

enum status http_start(struct service *service, struct listener *listener, struct http **out,
                       struct error *err)
{
    struct http *http = *out = calloc(1, sizeof *http);
    size_t connections = service->limits.connections;

    if (!http)
        return fail(err, ERR_MEMORY, "out of memory");
    http->exchanges.service = service;
    http->listener = listener;
    TRY(prepare(http, &connections, err));
    return start_daemon(http, connections, err);
}

void http_stop_accepting(struct http *http)
{
    if (http->daemon && MHD_quiesce_daemon(http->daemon) != MHD_INVALID_SOCKET)
        listener_refuse(http->listener); /* or new clients would hang in the backlog */
}

void http_stop(struct http *http)
{
    if (!http)
        return;
    http_stop_accepting(http); /* also keeps the library from closing the listener */
    MHD_stop_daemon(http->daemon);
    watchdog_stop(http->exchanges.watchdog);
    MHD_destroy_response(http->exchanges.out_of_memory);
    certificate_destroy(http->exchanges.certificate);
    free(http);
}
