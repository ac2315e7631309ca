#include "server/http/http.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/log.h"
#include "server/body/reply.h"
#include "server/http/loop.h"

/* Descriptors beside those of connections and the model's files: lingering sockets, and so on. */
enum { SPARE_FILES = 2048 };

struct http {
    struct exchanges shared;
    struct listener *listener;
    struct loops *loops;
};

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
    const struct options *options = http->shared.service->options;
    const size_t held = http->shared.service->model->open_files;
    size_t files = limit_files(*connections + held);
    size_t spare = min_size(SPARE_FILES, (files - held) / 4);

    if (files - held - spare < *connections) {
        *connections = files - held - spare;
        log_line(LOG_WARNING, "ulimit -n allows only %zu connections", *connections);
    }
    if (options->tls_cert)
        TRY(certificate_create(options->tls_cert, options->tls_key, &http->shared.certificate,
                               err));
    struct MHD_Response *apology = http->shared.out_of_memory =
        MHD_create_response_from_buffer(strlen(no_memory), no_memory, MHD_RESPMEM_PERSISTENT);
    http->shared.watchdog = watchdog_start(files, spare / 2);
    if (!http->shared.watchdog || !apology ||
        !MHD_add_response_header(apology, "Content-Type", JSON_TYPE) ||
        !MHD_add_response_header(apology, "Retry-After", "1"))
        return fail(err, ERR_MEMORY, "out of memory or threads while starting the HTTP server");
    return OK;
}

enum status http_start(struct service *service, struct listener *listener, struct http **out,
                       struct error *err)
{
    struct http *http = *out = calloc(1, sizeof *http);
    size_t connections = service->limits.connections;
    size_t threads = min_size(2 + service->options->threads / 8, 16);

    if (!http)
        return out_of_memory(err);
    http->shared.service = service;
    http->listener = listener;
    TRY(prepare(http, &connections, err));
    return loops_start(&http->shared, listener->fd, threads, connections, &http->loops, err);
}

void http_stop_accepting(struct http *http)
{
    listener_refuse(http->listener);
}

void http_stop(struct http *http)
{
    if (!http)
        return;
    http_stop_accepting(http);
    loops_stop(http->loops);
    watchdog_stop(http->shared.watchdog);
    MHD_destroy_response(http->shared.out_of_memory);
    certificate_destroy(http->shared.certificate);
    free(http);
}
