/* serve.c - `moed serve`: opens the port, loads the weights, computes, and drains.
 *
 * The main thread is the compute thread, so loading and computing share one OpenMP team.
 * Another thread waits for a signal, and leads the drain.
 */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/spool.h"
#include "base/text.h"
#include "server/commands/commands.h"
#include "server/commands/signals.h"
#include "server/http/http.h"
#include "server/routes/routes.h"
#include "server/work/compute.h"

static const double progress_seconds = 2;          /* between lines about the load */
static const double recount_seconds = 0.002;       /* between checks of the calls still open */
static const double farewell_seconds = 1;          /* for the last replies to leave */
static const unsigned settle_microseconds = 50000; /* for requests in transit to be read */

struct serving {
    struct service service;
    struct listener listener;
    struct compute compute;
    struct http *http;
    struct spool *demo_output; /* stdout, which nobody may be reading; NULL if it is not used */

    atomic_bool failed;
    double load_started, last_progress;
};

/* Resolves the address, reads the key and the model's headers, and chooses the limits. So a bad
 * option or a model that cannot fit is refused before the port opens. */
static enum status plan(struct serving *d, struct error *err)
{
    struct service *service = &d->service;
    const struct options *options = service->options;

    TRY(listener_resolve(&d->listener, options, err));
    TRY(access_configure(&service->access, options, &d->listener, err));
    TRY(moed_open(&options->engine, &service->engine, err->message));
    service->model = moed_describe(service->engine);
    service->name = options->name ? options->name : service->model->name;
    return limits_choose(options, service->engine, usable_memory(""), &service->limits, err);
}

/* "https" if the options give a TLS certificate, and otherwise "http". */
static const char *scheme(const struct options *options)
{
    return options->tls_cert ? "https" : "http";
}

/* Makes the budget, batcher, workers and stats that the calls share, and starts answering HTTP.
 * Calls that need the weights get 503 until those have loaded. */
static enum status open_port(struct serving *d, struct error *err)
{
    struct service *service = &d->service;
    const struct options *options = service->options;

    service->budget = budget_create(service->limits.buffer_bytes);
    service->batcher = batcher_create(service->model, options->max_queue_tokens,
                                      service->limits.batch_tokens, clock_now);
    service->workers = workers_start(options->threads);
    service->stats = stats_create(service->model);
    if (!service->budget || !service->batcher || !service->workers || !service->stats)
        return fail(err, ERR_MEMORY, "out of memory or threads while starting");
    TRY(listener_open(&d->listener, err));
    TRY(http_start(service, &d->listener, &d->http, err));
    log_line(LOG_INFO, "listening on %s://%s", options->unix_path ? "unix" : scheme(options),
             d->listener.name);
    return OK;
}

/* Notes how many bytes have loaded, and logs that every 2 seconds. Returns false, which ends the
 * load, once a drain has begun. */
static bool on_load_progress(void *context, size_t bytes)
{
    struct serving *d = context;
    double now = clock_now();

    d->service.loaded_bytes = bytes;
    if (now - d->last_progress >= progress_seconds) {
        log_line(LOG_INFO, "loading: %zu%%, %s of %s", bytes * 100 / d->service.model->weight_bytes,
                 size_text(bytes).text, size_text(d->service.model->weight_bytes).text);
        d->last_progress = now;
    }
    return !d->service.draining;
}

/* Says how many NUMA nodes share the weights, if several do, or else that the kernel refused. */
static void log_numa(struct moed_numa numa)
{
    if (numa.refusal)
        log_line(LOG_WARNING,
                 "cannot place the weights on %u NUMA nodes (%s), so the kernel chooses where they "
                 "lie. A container needs the capability SYS_NICE; --no-numa stops this warning",
                 numa.nodes, strerror(numa.refusal));
    else if (numa.nodes > 1)
        log_line(LOG_INFO, "each matrix is shared among %u NUMA nodes", numa.nodes);
}

/* Makes the workspace and, unless it is turned off, the look-ahead. */
static enum status prepare_to_compute(struct serving *d, struct error *err)
{
    struct service *service = &d->service;
    struct compute *compute = &d->compute;
    const unsigned threads = service->options->threads;

    *compute = (struct compute){service->batcher, .stats = service->stats};
    TRY(moed_workspace_create(service->engine, threads, service->limits.batch_tokens,
                              &compute->workspace, err->message));
    TRY(compute_prepare(compute, err));
    if (service->options->no_look_ahead)
        return OK;
    compute->look_ahead = look_ahead_create(service->model, moed_cache_bytes(threads),
                                            compute->workspace, service->stats);
    return compute->look_ahead ? OK : out_of_memory(err);
}

/* Loads the weights, logging the progress. Then makes the workspace and the reply to /v1/model, and
 * marks the service as ready. */
static enum status load(struct serving *d, struct error *err)
{
    struct service *service = &d->service;
    const struct options *options = service->options;
    size_t layers = service->model->layer_count;

    log_line(LOG_INFO, "loading %s: %zu layer%s, %s%s", service->name, layers,
             layers == 1 ? "" : "s", size_text(service->model->weight_bytes).text,
             service->model->random_weights ? " of random weights" : "");
    if (service->model->layers->experts_only)
        log_line(LOG_WARNING, "%s", service->model->layers->experts_only);
    d->load_started = d->last_progress = clock_now();
    TRY(moed_load(service->engine, options->threads, on_load_progress, d, err->message));
    log_numa(service->model->numa);
    TRY(prepare_to_compute(d, err));
    TRY(describe_model(service, err));
    service->loaded = true;
    log_line(LOG_INFO, "ready after %.1f s: %s on %s, %u thread%s", clock_now() - d->load_started,
             service->model->layers[0].format, service->model->isa, options->threads,
             options->threads == 1 ? "" : "s");
    return OK;
}

/* Prints a curl command that sends the demo model a token. */
static void suggest_curl(const struct serving *d)
{
    const struct options *options = d->service.options;
    char socket[sizeof d->listener.name + 32] = "", text[1024];

    if (options->unix_path)
        snprintf(socket, sizeof socket, "--unix-socket '%s' ", d->listener.name);
    snprintf(
        text, sizeof text,
        "\nThis is the demo model. Send it a token:\n\n  curl %s%s%s://%s/v1/layers/%u/forward "
        "-d '{\"tokens\": [[0.1, -2, 0.3, 0.4, 0, 1, 0.5, -0.5]]}'\n",
        d->service.access.keys ? "-H \"Authorization: Bearer $MOED_API_KEY\" " : "", socket,
        scheme(options), options->unix_path ? "localhost" : d->listener.name,
        d->service.model->layers[0].index);
    spool_line(d->demo_output, text);
}

/* Waits for up to seconds, until *calls is 0. A further SIGTERM or SIGINT cuts the wait short. */
static void await_calls(const atomic_size_t *calls, double seconds)
{
    double deadline = clock_now() + seconds;

    while (*calls > 0 && clock_now() < deadline && !signals_await_hurry(recount_seconds))
        continue;
}

/* A thread that waits for a stop signal. It then refuses new calls, gives the active calls
 * --drain-seconds to finish, and closes the batcher, which ends the compute loop. */
static void *drain_on_signal(void *context)
{
    struct serving *d = context;
    struct service *service = &d->service;
    const char *signal_name = signals_await_stop();

    service->draining = true;
    if (!d->failed)
        log_line(LOG_INFO, "%s: draining %zu requests", signal_name, (size_t)service->active_calls);
    await_calls(&service->active_calls, service->options->drain_seconds);
    batcher_close(service->batcher);
    return NULL;
}

/* Starts the thread that awaits a stop signal, loads the weights, and computes until a drain has
 * ended. Then stops accepting connections, and lets the last replies leave. A signal during the
 * load is not a failure. */
static enum status run(struct serving *d, struct error *err)
{
    struct service *service = &d->service;
    pthread_t drainer;

    if (pthread_create(&drainer, NULL, drain_on_signal, d) != 0)
        return fail(err, ERR_SYSTEM, "cannot start a thread");

    if (!service->options->engine.model && service->options->log_format == LOG_TEXT)
        d->demo_output = spool_start(STDOUT_FILENO);

    moed_pin_threads(service->options->threads); /* a thread started later would inherit one CPU */
    enum status status = load(d, err);
    if (status == OK) {
        if (d->demo_output)
            suggest_curl(d);
        compute_until_closed(&d->compute);
    } else if (status != ERR_CANCELLED) {
        d->failed = true;
        pthread_kill(drainer, SIGINT);
    }
    pthread_join(drainer, NULL);

    /* From here on no call can stay suspended, which the HTTP threads need in order to stop. */
    workers_stop(service->workers);
    usleep(settle_microseconds);
    http_stop_accepting(d->http);
    usleep(settle_microseconds);
    await_calls(&service->open_calls, farewell_seconds);
    return d->failed ? status : OK;
}

/* Stops the HTTP threads, closes the listener, and frees all that the service holds, the model
 * included. It is safe however far the start-up got. */
static void release(struct serving *d)
{
    http_stop(d->http);
    listener_close(&d->listener);
    keyring_destroy(d->service.access.keys);
    workers_destroy(d->service.workers);
    batcher_destroy(d->service.batcher);
    budget_destroy(d->service.budget);
    stats_destroy(d->service.stats);
    free(d->service.description);
    look_ahead_destroy(d->compute.look_ahead);
    moed_workspace_destroy(d->compute.workspace);
    moed_close(d->service.engine);
}

enum status serve(const struct options *options, struct error *err)
{
    struct serving d = {.service = {.options = options, .routes = routes}};

    signals_block();
    moed_unpin_thread();
    if (!log_start_spool())
        return fail(err, ERR_SYSTEM, "cannot start a thread");

    enum status status = plan(&d, err);
    if (status == OK)
        status = open_port(&d, err);
    if (status == OK)
        status = run(&d, err);
    release(&d);
    if (status == OK)
        log_line(LOG_INFO, "stopped");
    return status;
}
