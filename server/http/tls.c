#include "server/http/tls.h"

#include "base/base64.h"
#include "base/json/fields.h"
#include "base/mem.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/bufferevent_ssl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>

/* For TLS 1.2: forward secrecy and authenticated encryption, which is all that 1.3 has. */
#define CIPHERS "ECDHE+AESGCM:ECDHE+CHACHA20"

struct tls {
    char *certificate;
    char *key;
    SSL_CTX *context;
};

static int unusable(const char *field, const char *path, struct error *err)
{
    unsigned long cause = ERR_peek_error();
    const char *reason =
        ERR_SYSTEM_ERROR(cause) ? strerror(ERR_GET_REASON(cause)) : ERR_reason_error_string(cause);

    ERR_clear_error();
    return error_field(err, "invalid_field", "tls", field, "cannot use %s: %s (expected %s)", path,
                       reason ? reason : "it is unreadable",
                       strcmp(field, "key") == 0 ? "the certificate's key as PEM, not encrypted"
                                                 : "a certificate and its chain as PEM");
}

static int load_files(const struct tls *tls, SSL_CTX *context, struct error *err)
{
    /* Without a passphrase to try, OpenSSL would ask at the terminal. */
    SSL_CTX_set_default_passwd_cb_userdata(context, "");
    if (SSL_CTX_use_certificate_chain_file(context, tls->certificate) != 1)
        return unusable("certificate", tls->certificate, err);
    if (SSL_CTX_use_PrivateKey_file(context, tls->key, SSL_FILETYPE_PEM) != 1 ||
        SSL_CTX_check_private_key(context) != 1)
        return unusable("key", tls->key, err);
    return 0;
}

int tls_reload(struct tls *tls, struct error *err)
{
    ERR_clear_error();
    SSL_CTX *context = SSL_CTX_new(TLS_server_method());

    if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION) ||
        !SSL_CTX_set_cipher_list(context, CIPHERS)) {
        SSL_CTX_free(context);
        return error_set(err, ERR_INTERNAL, "system_error", "OpenSSL does not offer TLS 1.2");
    }
    SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION);
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
    if (load_files(tls, context, err) < 0) {
        SSL_CTX_free(context);
        return -1;
    }
    SSL_CTX_free(tls->context);
    tls->context = context;
    return 0;
}

struct tls *tls_new(struct json config, struct error *err)
{
    struct tls *tls = xalloc(sizeof(*tls));

    if (fields_check(config, "tls", FIELDS("certificate", "key"), err) == 0 &&
        field_require(config, "tls", "certificate", err) == 0 &&
        field_require(config, "tls", "key", err) == 0 &&
        field_str(config, "tls", "certificate", &tls->certificate, err) == 0 &&
        field_str(config, "tls", "key", &tls->key, err) == 0 && tls_reload(tls, err) == 0)
        return tls;
    tls_free(tls);
    return NULL;
}

void tls_free(struct tls *tls)
{
    if (!tls)
        return;
    SSL_CTX_free(tls->context);
    free(tls->certificate);
    free(tls->key);
    free(tls);
}

void tls_put_key_digest(const struct tls *tls, struct buf *out)
{
    unsigned char *key = NULL, digest[SHA256_DIGEST_LENGTH];
    int len = i2d_X509_PUBKEY(X509_get_X509_PUBKEY(SSL_CTX_get0_certificate(tls->context)), &key);

    /* Out of memory. With no digest, other servers would not check whom they reach. */
    if (len <= 0 || !SHA256(key, (size_t)len, digest))
        abort();
    OPENSSL_free(key);
    buf_puts(out, "sha256//");
    base64_encode(out, digest, sizeof(digest));
}

struct bufferevent *tls_accept(struct tls *tls, struct event_base *base)
{
    SSL *ssl = SSL_new(tls->context);
    struct bufferevent *stream =
        ssl ? bufferevent_openssl_socket_new(base, -1, ssl, BUFFEREVENT_SSL_ACCEPTING,
                                             BEV_OPT_CLOSE_ON_FREE)
            : NULL;

    /* Out of memory. Given NULL, evhttp would serve the connection in plain text. */
    if (!stream)
        abort();
    bufferevent_openssl_set_allow_dirty_shutdown(stream, 1);
    return stream;
}

static bufferevent_data_cb evhttp_on_written;

/* libevent defers this callback for TLS. So that of an earlier piece can come after the last has
 * been queued, and evhttp would close the connection with it unsent. */
static void on_written(struct bufferevent *stream, void *http)
{
    if (!evbuffer_get_length(bufferevent_get_output(stream)))
        evhttp_on_written(stream, http);
}

void tls_end_reply(struct bufferevent *stream)
{
    struct evbuffer *output = bufferevent_get_output(stream);
    bufferevent_data_cb on_read, on_write;
    bufferevent_event_cb on_event;
    void *http;

    bufferevent_getcb(stream, &on_read, &on_write, &on_event, &http);
    if (!on_write || on_write == on_written || !evbuffer_get_length(output))
        return;
    evhttp_on_written = on_write;
    bufferevent_setcb(stream, on_read, on_written, on_event, http);
    /* As one record. A client that hangs up with another unread resets the connection, and then
     * nothing tells that it had the reply. */
    if (evbuffer_get_length(output) <= SSL3_RT_MAX_PLAIN_LENGTH)
        evbuffer_pullup(output, -1);
}

void tls_finish(struct bufferevent *stream)
{
    SSL *ssl = bufferevent_openssl_get_ssl(stream);

    if (SSL_is_init_finished(ssl) && !(SSL_get_shutdown(ssl) & SSL_SENT_SHUTDOWN))
        SSL_shutdown(ssl);
    /* The queue is the thread's, so what is left there would be blamed on another connection. */
    ERR_clear_error();
}

/* A whole record is taken, as the loop would never hear of bytes left inside OpenSSL. */
int tls_look_ahead(struct bufferevent *stream)
{
    SSL *ssl = bufferevent_openssl_get_ssl(stream);
    char record[SSL3_RT_MAX_PLAIN_LENGTH];

    ERR_clear_error();
    int got = SSL_read(ssl, record, sizeof(record));
    if (got > 0)
        return evbuffer_add(bufferevent_get_input(stream), record, (size_t)got) == 0 ? got : 0;
    int cause = SSL_get_error(ssl, got);
    ERR_clear_error();
    errno = EAGAIN;
    return cause == SSL_ERROR_WANT_READ || cause == SSL_ERROR_WANT_WRITE ? -1 : 0;
}
