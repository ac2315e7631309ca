#include "llama/connection.h"

#include <omp.h>
#include <semaphore.h>

#include "base/clock.h"
#include "llama/settings.h"

/* Half of MOED_WAIT, in seconds. That long passes before a probe, and the probe may take as
 * long. */
static double half_wait(void)
{
    return (double)plugin_settings.wait_seconds / 2;
}

/* Sends a probe, GET /v1/layers/{n}, and returns whether it got a 200. The probe asks about the
 * request's own layer, so that a proxy passes it to the same daemons. */
static bool daemon_answers(struct daemon_connection *connection)
{
    struct error ignored;
    char path[32];

    snprintf(path, sizeof path, "/v1/layers/%u", connection->layer);
    return client_prepare(&connection->probe, path, NULL, NULL, 0, &ignored) == OK &&
           client_perform(&connection->probe, &ignored) == OK;
}

/* libcurl calls this at least once a second during a request, and ends the request if it returns
 * true. It probes the daemon every half_wait seconds, and returns true only if a probe times out: a
 * daemon that is shutting down refuses new connections, but still answers what it has queued. */
static int has_hung(void *context, curl_off_t to_receive, curl_off_t received, curl_off_t to_send,
                    curl_off_t sent)
{
    struct daemon_connection *connection = context;

    (void)to_receive, (void)received, (void)to_send, (void)sent;
    if (clock_now() < connection->probe_time)
        return false;
    const bool hung =
        !daemon_answers(connection) && connection->probe.code == CURLE_OPERATION_TIMEDOUT;
    connection->probe_time = clock_now() + half_wait();
    return hung;
}

enum status connection_open(struct daemon_connection *connection, struct error *err)
{
    struct endpoint impatient = plugin_settings.daemon;

    impatient.timeout = half_wait();
    TRY(client_open(&connection->probe, &impatient, err));
    TRY(client_open(&connection->client, &plugin_settings.daemon, err));
    curl_easy_setopt(connection->client.curl, CURLOPT_XFERINFOFUNCTION, has_hung);
    curl_easy_setopt(connection->client.curl, CURLOPT_XFERINFODATA, connection);
    curl_easy_setopt(connection->client.curl, CURLOPT_NOPROGRESS, 0L);

    /* So that a machine which has vanished is noticed even if probes fail at once. */
    curl_easy_setopt(connection->client.curl, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(connection->client.curl, CURLOPT_TCP_KEEPIDLE, 5L);
    curl_easy_setopt(connection->client.curl, CURLOPT_TCP_KEEPINTVL, 5L);
    return OK;
}

void connection_close(struct daemon_connection *connection)
{
    client_close(&connection->client);
    client_close(&connection->probe);
}

/* Runs client_perform on one thread of an OpenMP team, while the rest sleep on a semaphore. An idle
 * OpenMP thread would spin for milliseconds, on a core that a daemon on this machine needs. */
static enum status perform_while_team_sleeps(struct http_client *client, int threads,
                                             struct error *err)
{
    enum status status = OK;
    sem_t done;

    sem_init(&done, 0, 0);
#pragma omp parallel num_threads(threads)
    {
        if (omp_get_thread_num() == 0) {
            status = client_perform(client, err);
            for (int i = 1; i < omp_get_num_threads(); i++)
                sem_post(&done);
        } else {
            sem_wait(&done);
        }
    }
    sem_destroy(&done);
    return status;
}

/* Whether the last transfer's failure may pass. Any failure of the transport may, except a bad URL
 * or certificate, and so may five statuses: 412 and 413 come from a daemon that was restarted with
 * other weights or lower limits, and 502 to 504 from one that is busy or from a proxy whose daemon
 * is away. */
static bool is_worth_retrying(const struct http_client *client)
{
    const long http = client->http_status;

    switch (client->code) {
    case CURLE_OK:
        return http == 412 || http == 413 || (http >= 502 && http <= 504);
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
        return false;
    default:
        return true;
    }
}

enum status connection_perform(struct daemon_connection *connection, unsigned layer, int threads,
                               struct error *err)
{
    struct http_client *client = &connection->client;
    struct error reason;

    connection->layer = layer;
    connection->probe_time = clock_now() + half_wait();
    enum status status = perform_while_team_sleeps(client, threads, &reason);
    if (status == OK)
        return OK;
    return fail(
        err, is_worth_retrying(client) ? ERR_BUSY : status, "layer %u at MOED_URL: %.900s", layer,
        client->code == CURLE_ABORTED_BY_CALLBACK ? "the daemon does not answer" : reason.message);
}
