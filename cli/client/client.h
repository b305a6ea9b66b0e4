/* The server that a command talks to: finds one or starts one, and holds its key. */
#pragma once

#include "cli/args.h"
#include "cli/client/connection.h"

struct client;

/* --config, --data and --json, which every client command takes. */
extern const struct flag client_flags[];

/* What to do while another command's temporary server has the data directory. */
enum client_need {
    CLIENT_BRIEF,     /* Share it. Requests must be safe to send twice. Our own is paused. */
    CLIENT_RUNS_CODE, /* Wait: its models and tools are not ours, and it may stop at any time. */
    CLIENT_SCRATCH,   /* Likewise; but without --data, a temporary server's data is thrown away. */
    CLIENT_LASTING,   /* Use no temporary server at all. */
};

#define scoped_client __attribute__((cleanup(client_release)))

/* `args` must outlive the client. */
struct client *client_open(const struct args *args, enum client_need need, struct error *err);
/* Also stops the server, if it is the client's own. */
void client_release(struct client **client);

/* Without a slash at its end. */
const char *client_url(const struct client *client);
/* What to send as agent.model for --model, or NULL. It differs from the flag when that named a
 * provider's model, which the client's own server then has as its default. */
const char *client_model(const struct client *client);
/* "reprise SUBCOMMAND RUN", with the flags that lead to the same server, for the user to type.
 * The caller frees it. */
char *client_command(const struct client *client, const char *subcommand, const char *run);

/* As connection_request(). The path's arguments must be safe in a URL. A GET that finds a server
 * gone after it has once answered tries again for a while, since runs outlive a restart. */
int client_get(struct client *client, struct response *response, struct error *err,
               const char *path_format, ...) __attribute__((format(printf, 4, 5)));
int client_post(struct client *client, struct json body, struct response *response,
                struct error *err, const char *path_format, ...)
    __attribute__((format(printf, 5, 6)));

/* Later requests carry it. Borrows `key`. */
void client_set_idempotency_key(struct client *client, const char *key);

/* Adds to a path that has a query, unless `value` is NULL. */
void path_add_parameter(struct buf *path, const char *name, const char *value);
/* Writes an array of a paged list's items, until there are `enough`. `path` has a query. */
int client_list(struct client *client, const char *path, int64_t enough, struct buf *items,
                struct error *err);

/* For requests that are not JSON both ways. They are not tried again if no reply comes. */
struct connection *client_connection(const struct client *client);

/* The first operand, or NULL unless it has the form of a run's id, and so is safe in a URL. */
const char *run_operand(const struct args *args, struct error *err);
/* --data, or the default. The caller frees it. */
char *data_directory(const struct args *args, struct error *err);
