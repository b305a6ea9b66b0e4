/*
 * Requests to the Docker Engine API on its Unix socket. Errors are `sandbox_unavailable`, or of
 * the kind ERR_EXHAUSTED; a 404 has the kind ERR_NOT_FOUND, and a 409 ERR_CONFLICT.
 */
#pragma once

#include "base/json/tree.h"

struct http_client;
struct tar;

struct docker_engine {
    char *socket;
    int minor; /* Paths are sent under /v1.MINOR, once docker_negotiate() has set this. */
};

/* These four block. */

/* Agrees on a version, since no one is accepted by both Docker 20.10 and Docker 29. Refuses an
 * engine that cannot confine a sandbox. */
int docker_negotiate(struct docker_engine *engine, struct error *err);
/* Frees `body`, which may be NULL. If `reply` is set, it gets a tree for the caller to free. */
int docker_call(const struct docker_engine *engine, const char *method, const char *path,
                cJSON *body, cJSON **reply, struct error *err);
/* Posts the archive, and passes on each line of the reply. */
int docker_upload(const struct docker_engine *engine, const char *path, struct tar *tar,
                  tree_handler *on_line, void *arg, struct error *err);
/* Returns a connection, which does not block, to the standard streams of a container that has not
 * been started. */
int docker_attach(const struct docker_engine *engine, const char *container, struct error *err);

/* A reply that goes on, with a JSON object on each line. Its owner sets the first four members. */
struct docker_stream {
    const struct docker_engine *engine;
    tree_handler *on_line; /* Must not close the stream. */
    /* The last callback. `err` is set if Docker never accepted the request. */
    void (*on_end)(void *arg, const struct error *err);
    void *arg;
    struct http_transfer *transfer; /* NULL unless it is open. */
    struct buf text;
};

/* Reads it on the event loop. */
void docker_stream_open(struct docker_stream *stream, struct http_client *client, const char *path);
/* Accepts one that has ended, or was never opened. */
void docker_stream_close(struct docker_stream *stream);

/* Returns `path` followed by `value`, escaped for a query. Frees `value`; the caller frees the
 * result. */
char *docker_query(const char *path, cJSON *value);
