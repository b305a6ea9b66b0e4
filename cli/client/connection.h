/* Blocking HTTP requests to one server. client.h decides which. */
#pragma once

#include "base/json/json.h"

struct connection;

/* A reply's body, and the JSON in it. `{0}` is empty, and each request replaces the last. */
struct response {
    struct buf body;
    struct json json;
};

#define scoped_response __attribute__((cleanup(response_free)))
void response_free(struct response *response);

/* Checks the URL; sends nothing. */
struct connection *connection_new(const char *url, struct error *err);
/* Accepts NULL. */
void connection_free(struct connection *connection);
const char *connection_url(const struct connection *connection);
bool connection_is_loopback(const struct connection *connection);
/* Requests then carry the key, and the project that this variable names, if it is set. */
#define PROJECT_VARIABLE "REPRISE_PROJECT"
void connection_set_key(struct connection *connection, const char *key);
/* Later requests carry it too, until the key is set again. */
void connection_add_header(struct connection *connection, const char *name, const char *value);
/* The headers that requests carry, and then `more`. Both lists end with NULL. The caller frees the
 * array, whose strings are borrowed. Any thread may call this. */
const char **connection_headers(const struct connection *connection, const char *const *more);
/* Whether anything listens there. Sends no key. */
bool connection_answers(struct connection *connection);

/* A POST of `body`, or a GET if that is absent. Fails with `unreachable` if no whole reply came,
 * and with `refused` and the server's words for any status but 2xx. After a 503 with
 * Retry-After it is first sent again for a while, if that is safe. */
int connection_request(struct connection *connection, const char *path, struct json body,
                       struct response *response, struct error *err);
/* The same with any method and any bytes. */
int connection_send(struct connection *connection, const char *method, const char *path,
                    const struct buf *bytes, struct response *response, struct error *err);
/* A GET whose body is written to `fd`, which the user knows as `name`, as it arrives. */
int connection_download(struct connection *connection, const char *path, int fd, const char *name,
                        struct error *err);
