/* TLS 1.2 and later for the listener. */
#pragma once

#include "base/json/json.h"

struct bufferevent;
struct event_base;
struct tls;

/* `config` is the configuration's "tls" object. Reads its files, and so blocks. */
struct tls *tls_new(struct json config, struct error *err);
/* Accepts NULL. */
void tls_free(struct tls *tls);
/* Reads the files again, for later connections. After a failure the old ones stay in use. */
int tls_reload(struct tls *tls, struct error *err);
/* Appends the digest of the certificate's key, as CURLOPT_PINNEDPUBLICKEY takes it. */
void tls_put_key_digest(const struct tls *tls, struct buf *out);

/* The rest is for server/http/. A stream that awaits a handshake, and has no socket yet. */
struct bufferevent *tls_accept(struct tls *tls, struct event_base *base);
/* Call once evhttp has been given the last of a reply, with a reference to the stream held. */
void tls_end_reply(struct bufferevent *stream);
/* Tells the client that nothing more will be sent, if that needs no waiting. */
void tls_finish(struct bufferevent *stream);
/* For a stream that is not reading, but whose socket is readable. Returns as recv() would: above 0
 * if the client has sent more, which is kept as input, 0 if it has left, or -1 with EAGAIN. */
int tls_look_ahead(struct bufferevent *stream);
