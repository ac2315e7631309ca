#include "wire/client.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/text.h"

struct endpoint endpoint_resolve(struct endpoint endpoint)
{
    const char *url = endpoint.url;

    if (url && starts_with(url, "unix:")) { /* as the daemon's log spells a socket */
        endpoint.unix_path = url + strlen(starts_with(url, "unix://") ? "unix://" : "unix:");
        url = NULL;
    }
    endpoint.url = url ? url : "http://localhost";
    return endpoint;
}

/* libcurl calls this with each piece of a reply's body, which it appends to client->reply. It keeps
 * a NUL after the reply, and ends the transfer by returning 0 if memory runs out. */
static size_t receive_body(char *data, size_t one, size_t bytes, void *context)
{
    struct http_client *client = context;
    size_t needed = client->reply_bytes + bytes + 1;

    (void)one;
    if (needed > client->reply_room) {
        char *grown = realloc(client->reply, 2 * needed);
        if (!grown)
            return 0;
        client->reply = grown;
        client->reply_room = 2 * needed;
    }
    memcpy(client->reply + client->reply_bytes, data, bytes);
    client->reply_bytes += bytes;
    client->reply[client->reply_bytes] = '\0';
    return bytes;
}

/* The number that follows label in text, or 0 if text lacks the label. */
static double number_after(const char *text, const char *label)
{
    const char *at = strstr(text, label);
    return at ? strtod(at + strlen(label), NULL) : 0;
}

/* libcurl calls this with each header of a reply. It keeps the times in Server-Timing. */
static size_t receive_header(char *data, size_t one, size_t bytes, void *context)
{
    static const char name[] = "Server-Timing:";
    struct http_client *client = context;

    (void)one;
    if (bytes >= sizeof name && strncasecmp(data, name, strlen(name)) == 0) {
        char line[256] = "";
        memcpy(line, data, min_size(bytes, sizeof line - 1));
        client->queue_ms = number_after(line, "queue;dur=");
        client->compute_ms = number_after(line, "compute;dur=");
    }
    return bytes;
}

enum status client_open(struct http_client *client, const struct endpoint *endpoint,
                        struct error *err)
{
    CURL *curl = curl_easy_init();

    *client = (struct http_client){.curl = curl, .endpoint = endpoint_resolve(*endpoint)};
    if (!curl)
        return fail(err, ERR_MEMORY, "cannot start libcurl");
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, client);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, receive_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, client);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->problem);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L); /* saves 4 system calls for each socket event */
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 256L << 10);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, (long)ceil(1000 * endpoint->timeout));
    curl_easy_setopt(curl, CURLOPT_PROXY, ""); /* ignores $http_proxy */
    curl_easy_setopt(curl, CURLOPT_UNIX_SOCKET_PATH, client->endpoint.unix_path);
    if (endpoint->ca_file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, endpoint->ca_file);
    if (endpoint->api_key) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, endpoint->api_key);
    }
    return OK;
}

void client_close(struct http_client *client)
{
    curl_easy_cleanup(client->curl);
    free(client->reply);
}

enum status client_prepare(struct http_client *client, const char *path, struct curl_slist *headers,
                           const void *body, size_t body_bytes, struct error *err)
{
    const char *base = client->endpoint.url;
    int length = (int)strlen(base);
    char *url;

    while (length > 0 && base[length - 1] == '/')
        length--;
    if (asprintf(&url, "%.*s%s", length, base, path) < 0)
        return fail(err, ERR_MEMORY, "out of memory");
    CURLcode code = curl_easy_setopt(client->curl, CURLOPT_URL, url);
    free(url);
    if (code != CURLE_OK)
        return fail(err, ERR_SYSTEM, "%s", curl_easy_strerror(code));

    curl_easy_setopt(client->curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(client->curl, CURLOPT_POSTFIELDS, body);
    curl_easy_setopt(client->curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)body_bytes);
    curl_easy_setopt(client->curl, CURLOPT_POST, (long)(body != NULL));
    client->reply_bytes = 0;
    return OK;
}

enum status client_perform(struct http_client *client, struct error *err)
{
    client->reply_bytes = 0;
    return client_outcome(client, curl_easy_perform(client->curl), err);
}

/* Sets err to the "error" in the JSON body of a reply whose status is not 200, followed by that
 * status. For a 401 it says instead that the API key is missing or was refused. */
static void quote_refusal(const struct http_client *client, long http, struct error *err)
{
    json_t *reply = json_loadb(client->reply, client->reply_bytes, 0, NULL);
    const char *reason = json_string_value(json_object_get(reply, "error"));

    if (http == 401)
        reason = client->endpoint.api_key ? "the API key was refused"
                                          : "an API key is needed: set MOED_API_KEY";
    error_set(err, "%s (HTTP %ld)", reason ? reason : "not an answer of moed's", http);
    json_decref(reply);
}

enum status client_outcome(struct http_client *client, CURLcode code, struct error *err)
{
    client->code = code;
    client->http_status = 0;

    /* libcurl's own message would name port 80 instead of the socket. */
    if (code == CURLE_COULDNT_CONNECT && client->endpoint.unix_path)
        return fail(err, ERR_SYSTEM, "cannot connect to %s", client->endpoint.unix_path);
    if (code != CURLE_OK)
        return fail(err, ERR_SYSTEM, "%s",
                    *client->problem ? client->problem : curl_easy_strerror(code));
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &client->http_status);
    const long http = client->http_status;
    if (http == 200)
        return OK;

    quote_refusal(client, http, err);
    if (http == 404)
        return ERR_NOT_FOUND;
    if (http == 503)
        return ERR_BUSY;
    return http < 500 ? ERR_INVALID : ERR_SYSTEM;
}
