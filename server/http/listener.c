#include "server/http/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <netdb.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/file.h>
#include <sys/un.h>
#include <unistd.h>

static struct sockaddr *address_of(struct listener *listener)
{
    return (struct sockaddr *)&listener->address;
}

/* Sets the listener's name to its IP address and port. */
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

/* Sets the listener's address and name to a Unix socket's path, and marks the listener as local. A
 * path that is too long is ERR_USAGE. */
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
        return fail(err, ERR_SYSTEM, "cannot listen on --host %s: %s", options->host,
                    gai_strerror(problem));
    memcpy(&listener->address, found->ai_addr, found->ai_addrlen);
    listener->address_size = found->ai_addrlen;
    listener->local = is_loopback(found->ai_addr);
    freeaddrinfo(found);
    name_by_address(listener);
    return OK;
}

/* Removes the Unix socket's file if nobody is listening on it, as when a daemon has been killed. */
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

/* Opens the listener's non-blocking socket on its address. An IPv6 socket takes IPv4 too, and an IP
 * listener's name is updated with the real port. */
static enum status bind_and_listen(struct listener *listener, struct error *err)
{
    int family = listener->address.ss_family, yes = 1, no = 0;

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

/* Locks the folder of the Unix socket, and returns a descriptor whose closing unlocks it.
 *
 * Without the lock, one of two daemons that start together could find the other's socket between
 * its bind and its listen, judge it stale, and remove it. Any program may hold a lock on a folder
 * such as /tmp, so after a second this goes on without the lock. */
static int lock_folder_of(const struct listener *listener)
{
    char path[sizeof listener->name];
    int folder = open(dirname(memcpy(path, listener->name, sizeof path)),
                      O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    for (int ms = 0; ms < 1000 && flock(folder, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
         ms++)
        usleep(1000);
    return folder;
}

enum status listener_open(struct listener *listener, struct error *err)
{
    if (listener->address.ss_family != AF_UNIX)
        return bind_and_listen(listener, err);

    int folder = lock_folder_of(listener);
    remove_stale_socket(listener);
    enum status status = bind_and_listen(listener, err);
    if (status == OK)
        lstat(listener->name, &listener->file);
    if (folder >= 0)
        close(folder);
    return status;
}

/* Removes the Unix socket's file, if it is still the file that this daemon made. If someone has
 * removed that file, the path may lead to another daemon's socket by now. */
static void remove_own_socket(struct listener *listener)
{
    struct stat file;

    if (S_ISSOCK(listener->file.st_mode) && lstat(listener->name, &file) == 0 &&
        file.st_dev == listener->file.st_dev && file.st_ino == listener->file.st_ino)
        unlink(listener->name);
    listener->file = (struct stat){0};
}

/* Removes the socket's file before the shutdown. A socket that refuses clients looks stale, so a
 * new daemon may replace its file at any moment after the shutdown. */
void listener_refuse(struct listener *listener)
{
    remove_own_socket(listener);
    shutdown(listener->fd, SHUT_RDWR);
}

void listener_close(struct listener *listener)
{
    if (!listener->open)
        return;
    listener_refuse(listener);
    close(listener->fd);
    listener->open = false;
}
