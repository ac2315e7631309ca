/* wire.h - HTTP over bare sockets, for clients that are slow, rude, or many at once. */
#pragma once

#include "tests/support/bodies.h"

/* Returns a socket that is connected to the daemon, or -1 if the daemon refuses the connection. */
int wire_connect(const struct daemon *daemon);

/* These return whether every byte was sent. */
bool wire_send(int fd, const void *bytes, size_t size);
bool wire_send_text(int fd, const char *text);

/* Sends the head of a POST. headers is "", or whole lines with their CRLF. */
bool wire_send_head(int fd, const char *path, const char *headers, size_t body_size);

/* Sends a whole POST, and reads nothing. */
bool wire_send_post(int fd, const char *path, struct body body);

/* Opens a new connection, sends a whole POST on it, and returns the socket. */
int wire_post(const struct daemon *daemon, const char *path, struct body body);

/* Like wire_post, with a safetensors body of random tokens for SLOW_MODEL. */
int wire_post_slow(const struct daemon *daemon, const char *path, size_t tokens);

/* Reads one reply. Its code is 0 if the connection ends before the reply does. */
struct answer wire_read(int fd);

/* Reads one reply, and closes the connection. */
struct answer wire_finish(int fd);

/* Waits up to so many milliseconds, and returns whether a reply or the connection's end arrived. */
bool wire_readable(int fd, int milliseconds);
