/* certificate.h - the TLS certificate and its private key. They follow their files as they change,
 * so that a renewal needs no restart. Connections that are open keep the certificate they had. */
#pragma once

#include <gnutls/gnutls.h>

#include "base/error.h"

struct certificate;

/* Reads and checks the two PEM files, whose paths are borrowed. Call certificate_destroy
 * afterwards, whatever the result, but not before every session has ended. */
MUST_CHECK enum status certificate_create(const char *chain_path, const char *key_path,
                                          struct certificate **certificate, struct error *err);
void certificate_destroy(struct certificate *certificate);

/* The two files' text, for libmicrohttpd to start with. It lasts until certificate_offer is called.
 */
char *certificate_chain_text(const struct certificate *certificate);
char *certificate_key_text(const struct certificate *certificate);

/* Gives a new session the latest certificate, before its handshake. It reads the files at most once
 * a second, and ignores them unless they hold a certificate and its own key. Any thread may call.
 */
void certificate_offer(struct certificate *certificate, gnutls_session_t session);
