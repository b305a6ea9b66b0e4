/* Requests to the Docker Engine API on its Unix socket. Paths carry no version, since no one
 * version is accepted by both Docker 20.10 and Docker 29. */
#pragma once

#include "base/json/json.h"

/* Does not block. The descriptor does not either. */
int client_connect(const char *socket_path, struct error *err);
/* Appends the head of a request whose body has `length` bytes. It is HTTP/1.0, so the reply is
 * never chunked, and ends with the connection. */
void client_write_head(struct buf *out, const char *method, const char *path, const char *type,
                       size_t length);
/* The status in a reply's first line, or 0. */
int client_status(const char *line);

/* The rest block. Those that return a status fail if there is no reply, and for a status of 400 or
 * more return it and fill `err` with what the engine said. */

/* Sends a request's head, and returns the connection, on which each read and write may wait for
 * `patience_seconds`. */
int client_begin(const char *socket_path, const struct buf *head, int patience_seconds,
                 struct error *err);
int client_send(int fd, const void *bytes, size_t len, struct error *err);
/* Returns the status, and appends the body to `reply`. */
int client_finish(int fd, struct buf *reply, struct error *err);
/* A whole exchange. Returns the status. `body` may be absent, and `reply` NULL. */
int client_call(const char *socket_path, const char *method, const char *path, struct json body,
                struct buf *reply, struct error *err);
/* Returns a connection, which does not block, to a container's standard streams. */
int client_attach(const char *socket_path, const char *container, struct error *err);

static inline bool client_ok(int status)
{
    return status >= 200 && status < 300;
}
