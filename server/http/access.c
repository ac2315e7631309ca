#include "server/http/access.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/text.h"

/* No message quotes the key. */
static enum status set_key(struct access *access, const char *text, size_t size, const char *source,
                           struct error *err)
{
    size_t start = byte_order_mark(text, size);

    while (size > start && strchr(" \t\r\n", text[size - 1]))
        size--;
    start += strspn(text + start, " \t");
    if (start >= size || size - start > MAX_KEY_BYTES)
        return fail(err, ERR_USAGE, "%s must hold a key of 1 to %d bytes", source, MAX_KEY_BYTES);
    for (size_t i = start; i < size; i++)
        if ((unsigned char)text[i] < ' ')
            return fail(err, ERR_USAGE, "%s must hold the key alone, on one line of UTF-8", source);
    access->key_length = size - start;
    memcpy(access->key, text + start, access->key_length);
    return OK;
}

static enum status read_key(struct access *access, const char *path, struct error *err)
{
    char *text;
    size_t size;

    TRY(file_read(path, 2 * (size_t)MAX_KEY_BYTES, &text, &size, err));
    enum status status = set_key(access, text, size, path, err);
    free(text);
    return status;
}

enum status access_take_key(struct access *access, const char *key, const char *key_file,
                            struct error *err)
{
    *access = (struct access){0};
    if (key_file)
        return read_key(access, key_file, err);
    return key ? set_key(access, key, strlen(key), "MOED_API_KEY", err) : OK;
}

enum status access_configure(struct access *access, const struct options *options,
                             const struct listener *listener, struct error *err)
{
    TRY(access_take_key(access, options->api_key, options->api_key_file, err));
    if (access->key_length)
        return OK;
    if (!listener->local && !options->no_auth)
        return fail(err, ERR_USAGE,
                    "%s is reachable from other machines: set MOED_API_KEY or --api-key-file, or "
                    "pass --no-auth to let anyone call",
                    listener->name);
    access->local_origins_only = listener->local;
    access->own_host = options->no_auth || options->unix_path ? NULL : options->host;
    return OK;
}

/* Its time depends on the length of the guess alone. */
static bool is_key(const struct access *access, const char *guess, size_t length)
{
    volatile size_t difference = length ^ access->key_length;

    for (size_t i = 0; i < min_size(length, MAX_KEY_BYTES); i++)
        difference |= (unsigned char)(guess[i] ^ access->key[i]);
    return difference == 0;
}

enum status access_check_key(const struct access *access, const char *authorization,
                             struct error *err)
{
    static const char scheme[] = "Bearer ";

    if (access->key_length == 0)
        return OK;
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return fail(err, ERR_INVALID, "send the API key as Authorization: Bearer KEY");

    const char *guess = authorization + strlen(scheme);
    guess += strspn(guess, " ");
    size_t length = strlen(guess);
    while (length && guess[length - 1] == ' ')
        length--;
    return is_key(access, guess, length) ? OK : fail(err, ERR_INVALID, "the API key is wrong");
}

struct host_name {
    char text[256]; /* in lower case; empty if it was malformed */
};

/* authority is such as "localhost:3000" or "[::1]". */
static struct host_name name_in(const char *authority)
{
    struct host_name name = {""};
    const char *bracket = *authority == '[' ? strchr(authority, ']') : NULL;
    size_t length = bracket ? (size_t)(bracket + 1 - authority) : strcspn(authority, ":");
    const char *port = authority + length + (authority[length] == ':');

    if (length < sizeof name.text && !port[strspn(port, "0123456789")])
        for (size_t i = 0; i < length; i++)
            name.text[i] = (char)tolower((unsigned char)authority[i]);
    return name;
}

/* origin is such as "http://localhost:3000". */
static bool is_loopback(const char *origin)
{
    const char *authority = strstr(origin, "://");
    struct host_name name = name_in(authority ? authority + strlen("://") : "");
    struct in_addr v4;

    return is_among(name.text, "localhost [::1]") ||
           (inet_pton(AF_INET, name.text, &v4) == 1 && ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET);
}

enum status access_check_origin(const struct access *access, const char *origin, struct error *err)
{
    if (access->local_origins_only && origin && !is_loopback(origin))
        return fail(err, ERR_INVALID,
                    "Origin %.100s is not loopback, and only a server with an API key answers "
                    "other sites' pages",
                    origin);
    return OK;
}

/* Whether it is an address, or a name that nobody can register. */
static bool is_beyond_public_dns(const char *name)
{
    const char *dot = strrchr(name, '.');
    struct in_addr v4;

    return *name && (!dot || *name == '[' || inet_pton(AF_INET, name, &v4) == 1 ||
                     is_among(dot + 1, "localhost localdomain internal"));
}

/* A site can point its own name at loopback. Its pages then send no Origin with a GET. */
enum status access_check_host(const struct access *access, const char *host, struct error *err)
{
    if (!access->own_host || !host)
        return OK;

    struct host_name name = name_in(host);
    if (is_beyond_public_dns(name.text) || strcasecmp(name.text, access->own_host) == 0)
        return OK;
    return fail(err, ERR_INVALID,
                "Host %.100s is not a local name; call localhost, or to serve that name through a "
                "proxy, give moed an API key or --no-auth",
                host);
}
