/* wire.h - HTTP over bare sockets, for clients that are slow, rude, or many at once. */
#pragma once

#include "tests/support/bodies.h"

/* To the daemon's Unix socket, or its port on 127.0.0.1; -1 if it refuses. */
int wire_connect(const struct daemon *daemon);

/* Whether all of it was sent. */
bool wire_send(int fd, const void *bytes, size_t size);
bool wire_send_text(int fd, const char *text);

/* Sends the head of a POST. headers is "", or whole lines with their CRLF. */
bool wire_send_head(int fd, const char *path, const char *headers, size_t body_size);

/* Sends a whole POST, and reads nothing. */
bool wire_send_post(int fd, const char *path, struct body body);

/* The same on a new connection, which it returns. */
int wire_post(const struct daemon *daemon, const char *path, struct body body);

/* The same, with that many random tokens of the slow model's width, as safetensors. */
int wire_post_slow(const struct daemon *daemon, const char *path, size_t tokens);

/* Reads one reply. Its code is 0 if the connection ends before the reply does. */
struct answer wire_read(int fd);

/* Reads one reply, and closes the connection. */
struct answer wire_finish(int fd);

/* Whether a reply, or the connection's end, arrives within that time. */
bool wire_readable(int fd, int milliseconds);
