/* listener.h - the listening socket: IPv4, IPv6 or Unix. */
#pragma once

#include <sys/socket.h>
#include <sys/stat.h>

#include "config/options.h"

struct listener {
    struct sockaddr_storage address;
    socklen_t address_size;
    bool local; /* on loopback or a Unix socket */
    bool open;
    int fd;
    struct stat file; /* of a Unix socket; all zeros once the file is gone */
    char name[128];   /* "127.0.0.1:8080", "[::1]:8080" or the Unix socket's path */
};

/* Works out the address to listen on from the options, and opens nothing yet. A failed lookup is
 * ERR_SYSTEM and not ERR_USAGE, because it may work later. */
MUST_CHECK enum status listener_resolve(struct listener *listener, const struct options *options,
                                        struct error *err);

/* Binds the address and listens, first removing a Unix socket's file that nobody listens on.
 * Afterwards the name has the real port, even if 0 was asked for. */
MUST_CHECK enum status listener_open(struct listener *listener, struct error *err);

/* Shuts the socket down, and removes a Unix socket's file. So new clients fail at once, and the
 * address is free for another daemon. The descriptor stays open. */
void listener_refuse(struct listener *listener);

/* Does what listener_refuse does, and closes the descriptor. A listener that is not open is left
 * alone. */
void listener_close(struct listener *listener);
