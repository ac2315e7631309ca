#include "server/http/certificate.h"

#include <gnutls/x509.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "server/http/watched_file.h"

enum { MAX_PEM_BYTES = 1 << 20 };

static const double reading_seconds = 1;

/* One certificate with its key. A session does not copy them, so each renewal's few kilobytes stay
 * until the daemon stops. */
struct renewal {
    gnutls_certificate_credentials_t credentials;
    struct renewal *earlier;
};

struct certificate {
    pthread_mutex_t lock;
    struct watched_file chain, key;
    bool untried; /* a file has changed since the two were last parsed */
    double next_reading;
    struct renewal *latest;
};

/* The file's text as GnuTLS takes it, not copied. */
static gnutls_datum_t datum_of(const struct watched_file *file)
{
    return (gnutls_datum_t){(unsigned char *)file->text, (unsigned)file->size};
}

/* Whether the chain's first certificate is for this key. GnuTLS checks that for RSA and ECDSA, but
 * not for Ed25519. */
static bool is_pair(const gnutls_datum_t *chain, const gnutls_datum_t *key)
{
    gnutls_x509_crt_t first = NULL;
    gnutls_x509_privkey_t secret = NULL;
    unsigned char ids[2][64] = {0};
    size_t sizes[2] = {sizeof ids[0], sizeof ids[1]};

    bool parsed = gnutls_x509_crt_init(&first) >= 0 && gnutls_x509_privkey_init(&secret) >= 0 &&
                  gnutls_x509_crt_import(first, chain, GNUTLS_X509_FMT_PEM) >= 0 &&
                  gnutls_x509_privkey_import2(secret, key, GNUTLS_X509_FMT_PEM, NULL, 0) >= 0 &&
                  gnutls_x509_crt_get_key_id(first, 0, ids[0], &sizes[0]) >= 0 &&
                  gnutls_x509_privkey_get_key_id(secret, 0, ids[1], &sizes[1]) >= 0;
    gnutls_x509_crt_deinit(first);
    gnutls_x509_privkey_deinit(secret);
    return parsed && memcmp(ids[0], ids[1], sizeof ids[0]) == 0;
}

/* Parses the files' text, and makes that the latest certificate. Fails, and changes nothing, unless
 * the files hold a PEM certificate and its own unencrypted key. */
static enum status add_renewal(struct certificate *c, struct error *err)
{
    const gnutls_datum_t chain = datum_of(&c->chain), key = datum_of(&c->key);
    struct renewal *renewal = malloc(sizeof *renewal);

    if (!renewal || gnutls_certificate_allocate_credentials(&renewal->credentials) < 0) {
        free(renewal);
        return fail(err, ERR_MEMORY, "out of memory");
    }
    int result = gnutls_certificate_set_x509_key_mem(renewal->credentials, &chain, &key,
                                                     GNUTLS_X509_FMT_PEM);
    if (result >= 0 && !is_pair(&chain, &key))
        result = GNUTLS_E_CERTIFICATE_KEY_MISMATCH;
    if (result < 0) {
        gnutls_certificate_free_credentials(renewal->credentials);
        free(renewal);
        return fail(err, ERR_INVALID,
                    "%s and %s are not a PEM certificate and its unencrypted key: %s",
                    c->chain.path, c->key.path, gnutls_strerror(result));
    }
    renewal->earlier = c->latest;
    c->latest = renewal;
    return OK;
}

/* Reads both files, and if either has changed, makes them the latest certificate. It also puts the
 * next reading off for a second. */
static enum status read_files(struct certificate *c, struct error *err)
{
    bool changed;

    c->next_reading = clock_now() + reading_seconds;
    TRY(watched_file_read(&c->chain, &changed, err));
    c->untried |= changed;
    TRY(watched_file_read(&c->key, &changed, err));
    if (!c->untried && !changed)
        return OK;
    c->untried = false;
    return add_renewal(c, err);
}

enum status certificate_create(const char *chain_path, const char *key_path,
                               struct certificate **certificate, struct error *err)
{
    struct certificate *c = *certificate = malloc(sizeof *c);

    if (!c)
        return fail(err, ERR_MEMORY, "out of memory");
    *c = (struct certificate){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .chain = {.path = chain_path, .max_bytes = MAX_PEM_BYTES},
        .key = {.path = key_path, .max_bytes = MAX_PEM_BYTES},
    };
    return read_files(c, err);
}

void certificate_destroy(struct certificate *c)
{
    if (!c)
        return;
    for (struct renewal *renewal; (renewal = c->latest);) {
        c->latest = renewal->earlier;
        gnutls_certificate_free_credentials(renewal->credentials);
        free(renewal);
    }
    free(c->chain.text);
    free(c->key.text);
    free(c);
}

char *certificate_chain_text(const struct certificate *c)
{
    return c->chain.text;
}

char *certificate_key_text(const struct certificate *c)
{
    return c->key.text;
}

void certificate_offer(struct certificate *c, gnutls_session_t session)
{
    struct error err;

    pthread_mutex_lock(&c->lock);
    const struct renewal *before = c->latest;
    if (clock_now() >= c->next_reading && read_files(c, &err) != OK)
        watched_file_complain(&c->chain, &err, "the old certificate");
    if (c->latest != before)
        log_line(LOG_INFO, "%s holds a new certificate", c->chain.path);
    gnutls_credentials_set(session, GNUTLS_CRD_CERTIFICATE, c->latest->credentials);
    pthread_mutex_unlock(&c->lock);
}
