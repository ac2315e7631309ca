#include "server/http/access.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/text.h"

enum status access_configure(struct access *access, const struct options *options,
                             const struct listener *listener, struct error *err)
{
    *access = (struct access){0};
    TRY(keyring_create(options->api_key, options->api_key_file, &access->keys, err));
    if (access->keys)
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

enum status access_check_key(const struct access *access, const char *authorization,
                             struct error *err)
{
    static const char scheme[] = "Bearer ";

    if (!access->keys)
        return OK;
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return fail(err, ERR_INVALID, "send the API key as Authorization: Bearer KEY");

    const char *guess = authorization + strlen(scheme);
    guess += strspn(guess, " ");
    size_t length = strlen(guess);
    while (length && guess[length - 1] == ' ')
        length--;
    return keyring_accepts(access->keys, guess, length)
               ? OK
               : fail(err, ERR_INVALID, "the API key is wrong");
}

struct host_name {
    char text[256]; /* in lower case; empty if it was malformed */
};

/* The host's name, in lower case and without the port, in text such as "localhost:3000" or "[::1]".
 * It is empty if the text is malformed. */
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

/* Whether an Origin, such as "http://localhost:3000", names localhost, [::1] or 127.x.x.x. */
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

/* Whether a host's name is an IP address, or a name that nobody can register in the public DNS. */
static bool is_beyond_public_dns(const char *name)
{
    const char *dot = strrchr(name, '.');
    struct in_addr v4;

    return *name && (!dot || *name == '[' || inet_pton(AF_INET, name, &v4) == 1 ||
                     is_among(dot + 1, "localhost localdomain internal"));
}

/* Refuses a public name in Host, which guards against DNS rebinding. A site can point its own name
 * at loopback, and its pages then send no Origin with a GET. Only Host gives them away. */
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
