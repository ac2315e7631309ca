#include "server/http/listener.h"

#include <errno.h>
#include <limits.h>
#include <netdb.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

static struct sockaddr *address_of(struct listener *listener)
{
    return (struct sockaddr *)&listener->address;
}

static void name_by_address(struct listener *listener)
{
    char host[64] = "", port[8] = "";
    bool v6 = listener->address.ss_family == AF_INET6;

    getnameinfo(address_of(listener), listener->address_size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(listener->name, sizeof listener->name, v6 ? "[%s]:%s" : "%s:%s", host, port);
}

static bool is_loopback(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

static enum status resolve_unix(struct listener *listener, const char *path, struct error *err)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};

    if (strlen(path) >= sizeof address.sun_path)
        return fail(err, ERR_USAGE, "--unix takes a path of at most %zu bytes",
                    sizeof address.sun_path - 1);
    memcpy(address.sun_path, path, strlen(path));
    memcpy(listener->name, path, strlen(path));
    memcpy(&listener->address, &address, sizeof address);
    listener->address_size = sizeof address;
    listener->local = true;
    return OK;
}

enum status listener_resolve(struct listener *listener, const struct options *options,
                             struct error *err)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    const char *given = options->host + (options->host[0] == '['); /* as in a URL: [::1] */
    char host[NI_MAXHOST], port[16];

    *listener = (struct listener){0};
    if (options->unix_path)
        return resolve_unix(listener, options->unix_path, err);

    snprintf(host, sizeof host, "%.*s", (int)strcspn(given, "]"), given);
    snprintf(port, sizeof port, "%u", options->port);
    int problem = getaddrinfo(host, port, &hints, &found);
    if (problem)
        return fail(err, ERR_USAGE, "cannot listen on --host %s: %s", options->host,
                    gai_strerror(problem));
    memcpy(&listener->address, found->ai_addr, found->ai_addrlen);
    listener->address_size = found->ai_addrlen;
    listener->local = is_loopback(found->ai_addr);
    freeaddrinfo(found);
    name_by_address(listener);
    return OK;
}

/* A killed daemon leaves its socket's file behind, with nobody listening on it. */
static void remove_stale_socket(struct listener *listener)
{
    struct stat file;

    if (lstat(listener->name, &file) != 0 || !S_ISSOCK(file.st_mode))
        return;
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (connect(probe, address_of(listener), listener->address_size) != 0 && errno == ECONNREFUSED)
        unlink(listener->name);
    close(probe);
}

enum status listener_open(struct listener *listener, struct error *err)
{
    int family = listener->address.ss_family, yes = 1, no = 0;

    if (family == AF_UNIX)
        remove_stale_socket(listener);

    int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return fail(err, ERR_SYSTEM, "cannot listen on %s: %s", listener->name, strerror(errno));
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    if (family == AF_INET6) /* so that :: takes IPv4 too */
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no);
    if (bind(fd, address_of(listener), listener->address_size) != 0 || listen(fd, INT_MAX) != 0) {
        error_set(err, "cannot listen on %s: %s", listener->name, strerror(errno));
        close(fd);
        return ERR_SYSTEM;
    }

    if (family != AF_UNIX && getsockname(fd, address_of(listener), &listener->address_size) == 0)
        name_by_address(listener);
    listener->fd = fd;
    listener->open = true;
    return OK;
}

void listener_close(struct listener *listener)
{
    if (!listener->open)
        return;
    if (listener->address.ss_family == AF_UNIX)
        unlink(listener->name);
    close(listener->fd);
    listener->open = false;
}
