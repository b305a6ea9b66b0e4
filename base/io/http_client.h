/*
 * Outgoing HTTP, on the event loop but for http_perform(). Only http and https; no redirect is
 * followed. Proxy variables are honoured, except for loopback addresses. No callback runs before
 * its start call returns.
 */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct Curl_URL;
struct event_base;
struct http_client;
struct http_transfer;
struct ip;

/* What signs a request with AWS Signature Version 4. */
struct aws_signer {
    char *scope; /* "aws:amz:REGION:SERVICE", or NULL for no signature. */
    char *key_id, *secret;
};

/* Everything is copied. */
struct http_outgoing {
    const char *method;
    const char *url;
    const char *const *headers; /* "Name: value", NULL-terminated; may be NULL. */
    const char *body;
    size_t body_len;
    int64_t timeout_ms;
    /* The body is not copied, and must last until it has been sent. */
    bool borrows_body;
    /* While the process has no descriptor for it, it waits up to `timeout_ms` instead of failing.
     */
    bool patient;
    /* Otherwise libcurl silently sends a request again when a reused connection dies. */
    bool fresh_connection;
    /* In place of that: it may reuse a connection, and fails if that dies. */
    bool at_most_once;
    /* Has a fresh connection. It waits for the write gate, and its time starts only then. */
    bool is_write;
    /* Asks for no Content-Encoding, undoes one that comes anyway, and fails if it cannot. */
    bool decompress;
    /* "/./" and "/../" are sent as they stand, since a signature may cover them. */
    bool exact_path;
    struct aws_signer aws;
    /* If set, nothing is sent, and `done` fails with these words, which are not copied. */
    const char *refusal;
    /* No proxy is used. */
    bool direct;
    /* A file of the only certificate authorities to trust, or NULL for the system's. */
    const char *authority;
    /* If set, the server is trusted for having this key, as CURLOPT_PINNEDPUBLICKEY takes it, and
     * neither its certificate's issuer nor its name counts. */
    const char *pinned_key;
    /* If set, it is asked about each address before a connection is made, and no proxy is used.
     * A connection that is used again is not checked, so give such requests their own client. */
    bool (*may_connect)(void *arg, const struct ip *ip);
    /* If set, the path of the socket to connect to, whatever host the URL names. */
    const char *unix_socket;
    /* If set, the transfer fails once nothing has moved for so long. */
    int silence_seconds;
    /* If set, the body is read from `body_source` as by read(2), and is sent in chunks. */
    ssize_t (*read_body)(void *body_source, char *bytes, size_t size);
    void *body_source;
    /* If set, a 101 or a 200 ends the transfer after its headers, and the connection is stored here
     * for the caller to close. The peer must send nothing more until it has been told to. */
    int *upgraded;
};

struct http_handlers {
    /* A piece of the body. Return false to stop: `done` is then called with an error. */
    bool (*data)(void *arg, struct http_transfer *transfer, const char *bytes, size_t len);
    /* Called once, unless cancelled. `err` is NULL if a whole response came, whatever its status.
     * Its kind is ERR_EXHAUSTED if this machine had no socket to spare.
     * The transfer is freed when this returns. */
    void (*done)(void *arg, struct http_transfer *transfer, const struct error *err);
    /* The response's headers have come. May be NULL. */
    void (*head)(void *arg, struct http_transfer *transfer);
};

struct http_client *http_client_new(struct event_base *base);
/* Every transfer must be done or cancelled. */
void http_client_free(struct http_client *client);

/* Never fails: a bad request is reported to `done`. `handlers` must outlive the transfer. */
struct http_transfer *http_start(struct http_client *client, const struct http_outgoing *request,
                                 const struct http_handlers *handlers, void *arg);
/* Blocks, on any thread and with a connection of its own. Returns the status, or -1 if no whole
 * response came. `done` may be NULL. */
int http_perform(const struct http_outgoing *request, const struct http_handlers *handlers,
                 void *arg, struct error *err);
/* No callback follows. Not to be called from this transfer's own callbacks. */
void http_cancel(struct http_transfer *transfer);
/* No `data` follows until http_resume(), which may call it, and is not for a transfer's callbacks.
 */
void http_pause(struct http_transfer *transfer);
void http_resume(struct http_transfer *transfer);

/* 0 before a status line has come. */
int http_status(const struct http_transfer *transfer);
/* NULL if the response has no such header. */
const char *http_response_header(const struct http_transfer *transfer, const char *name);
/* Steps to the response's next header, starting from a NULL `*name`. */
bool http_next_header(const struct http_transfer *transfer, const char **name, const char **value);
/* The address that the response came from. */
bool http_peer(const struct http_transfer *transfer, struct ip *ip);
/* False only when it is certain that no byte of the request left this machine. */
bool http_may_have_sent(const struct http_transfer *transfer);

/* These two return text for the caller to free. */
/* Percent-encodes all but letters, digits and "-._~". */
char *url_escape(const char *text);
/* A part of a parsed URL, as by curl_url_get(); "" if it has no such part. */
char *url_part(struct Curl_URL *url, int part, unsigned flags);
