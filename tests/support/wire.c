#include "tests/support/wire.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/support/test.h"

int wire_connect(const struct daemon *daemon)
{
    struct sockaddr_in address = {AF_INET, htons((uint16_t)daemon->port),
                                  .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_un path = {.sun_family = AF_UNIX};
    struct timeval patience = {60, 0};
    int fd = socket(*daemon->unix_path ? AF_UNIX : AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), yes = 1;

    assert_true(fd >= 0);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    memcpy(path.sun_path, daemon->unix_path, sizeof path.sun_path - 1);
    if (*daemon->unix_path ? connect(fd, (struct sockaddr *)&path, sizeof path) == 0
                           : connect(fd, (struct sockaddr *)&address, sizeof address) == 0)
        return fd;
    close(fd);
    return -1;
}

bool wire_send(int fd, const void *bytes, size_t size)
{
    return send(fd, bytes, size, MSG_NOSIGNAL) == (ssize_t)size;
}

bool wire_send_text(int fd, const char *text)
{
    return wire_send(fd, text, strlen(text));
}

bool wire_send_head(int fd, const char *path, const char *headers, size_t body_size)
{
    char head[1024];

    snprintf(head, sizeof head, "POST %s HTTP/1.1\r\nHost: moed\r\n%sContent-Length: %zu\r\n\r\n",
             path, headers, body_size);
    return wire_send_text(fd, head);
}

bool wire_send_post(int fd, const char *path, struct body body)
{
    char type[128];

    snprintf(type, sizeof type, "%s\r\n", body.content_type);
    return wire_send_head(fd, path, type, body.size) && wire_send(fd, body.bytes, body.size);
}

int wire_post(const struct daemon *daemon, const char *path, struct body body)
{
    int fd = wire_connect(daemon);

    assert_true(wire_send_post(fd, path, body));
    return fd;
}

int wire_post_slow(const struct daemon *daemon, const char *path, size_t tokens)
{
    float *x = random_floats(tokens, tokens * SLOW_WIDTH);
    struct body body = tokens_as_safetensors(x, tokens, SLOW_WIDTH);
    int fd = wire_post(daemon, path, body);

    free(body.bytes);
    free(x);
    return fd;
}

/* Reads a reply's status line and headers, and not one byte of its body. head starts as zeros. */
static bool read_head(int fd, char *head, size_t room)
{
    for (size_t size = 0; !strstr(head, "\r\n\r\n");) {
        ssize_t seen = recv(fd, head + size, room - 1 - size, MSG_PEEK);
        if (seen <= 0)
            return false;
        char *end = strstr(head, "\r\n\r\n");
        size_t wanted = end ? (size_t)(end + 4 - head) - size : (size_t)seen;
        size += (size_t)recv(fd, head + size, wanted, 0);
        head[size] = '\0';
    }
    return true;
}

struct answer wire_read(int fd)
{
    struct answer answer = {0};
    bool whole = read_head(fd, answer.head, sizeof answer.head);
    const char *length = strstr(answer.head, "Content-Length: ");

    answer.size = length ? strtoull(length + strlen("Content-Length: "), NULL, 10) : 0;
    answer.body = calloc(answer.size + 1, 1);
    if (whole && answer.size)
        whole = recv(fd, answer.body, answer.size, MSG_WAITALL) == (ssize_t)answer.size;
    answer.code = whole ? strtol(answer.head + strlen("HTTP/1.1"), NULL, 10) : 0;
    return answer;
}

struct answer wire_finish(int fd)
{
    struct answer answer = wire_read(fd);

    close(fd);
    return answer;
}

bool wire_readable(int fd, int milliseconds)
{
    struct pollfd socket = {fd, POLLIN, 0};

    return poll(&socket, 1, milliseconds) == 1;
}
