#include "cli/client/client.h"

#include "base/clock.h"
#include "base/env.h"
#include "base/id.h"
#include "base/io/http_client.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "cli/client/own_server.h"
#include "cli/terminal.h"
#include "server/config.h"
#include "storage/directory/directory.h"

#include <errno.h>
#include <ftw.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_URL "http://" CONFIG_DEFAULT_LISTEN
#define RESTART_PATIENCE_MS 30000
#define RETRY_MICROSECONDS 100000
/* A turn that lasts this many tries is worth a word to the user. */
#define TRIES_BEFORE_NOTICE 10

const struct flag client_flags[] = {
    {"json", NULL, "Print the result as JSON"},
    {"config", "FILE", "Use a temporary server with this configuration"},
    {"data", "DIR", "Use the runs in this data directory"},
    {0},
};

struct client {
    const struct args *args;
    enum client_need need;
    struct connection *connection;
    struct own_server *own;
    char *scratch;               /* A data directory to remove at the end, or NULL. */
    bool shared;                 /* The server is another command's temporary one. */
    bool answered;               /* It has replied at least once. */
    bool model_is_default;       /* --model went to our own server. */
    const char *idempotency_key; /* Or NULL. */
};

char *data_directory(const struct args *args, struct error *err)
{
    const char *given = args_value(args, "data");

    return given ? xstrdup(given) : config_default_data_directory(err);
}

static char *directory_of(struct client *client, struct error *err)
{
    return client->scratch ? xstrdup(client->scratch) : data_directory(client->args, err);
}

static int make_scratch(struct client *client, struct error *err)
{
    const char *parent = env_get("TMPDIR") ? env_get("TMPDIR") : P_tmpdir;
    scoped_free char *pattern = xprintf("%s/reprise-XXXXXX", parent);

    if (!mkdtemp(pattern))
        return error_errno(err, "cannot create a directory in %s", parent);
    client->scratch = xstrdup(pattern);
    return 0;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    return remove(path);
}

static int aim(struct client *client, const char *url, struct error *err)
{
    connection_free(client->connection);
    client->connection = connection_new(url, err);
    return client->connection ? 0 : -1;
}

static int load_key(struct client *client, struct error *err)
{
    const char *url = connection_url(client->connection);
    bool from_file = !env_get("REPRISE_API_KEY");

    /* The key on this disk is this machine's, and another host has no business seeing it. */
    if (from_file && !connection_is_loopback(client->connection))
        return error_set(err, ERR_UNAUTHORIZED, "no_key", "set REPRISE_API_KEY to a key of %s",
                         url);
    scoped_free char *directory = from_file ? directory_of(client, err) : xstrdup("");
    scoped_free char *key = directory ? config_admin_key(directory, err) : NULL;
    if (!key)
        return error_set(err, ERR_UNAUTHORIZED, "no_key",
                         "no key for %s: %s; set REPRISE_API_KEY, or name the server's data "
                         "directory with --data",
                         url, err->message);
    connection_set_key(client->connection, key);
    if (client->idempotency_key)
        client_set_idempotency_key(client, client->idempotency_key);
    return 0;
}

static bool default_server_answers(struct client *client)
{
    return aim(client, DEFAULT_URL, IGNORE_ERROR) == 0 && connection_answers(client->connection);
}

static bool is_served(const char *directory)
{
    struct error err;
    scoped_fd int lock = directory_lock(directory, &err);

    return lock < 0 && strcmp(err.code, "data_locked") == 0;
}

/* --model names one of the configuration's models if it can, and otherwise a provider's. */
static int classify_model(struct client *client, struct error *err)
{
    scoped_config struct config config = {0};
    const char *model = args_value(client->args, "model");

    if (config_load(args_value(client->args, "config"), &config, err) < 0)
        return -1;
    client->model_is_default =
        model && strcmp(model, "default") != 0 && !json_get(config.models, model).text;
    return 0;
}

static int start_or_share(struct client *client, const char *directory, struct error *err)
{
    const char *config = args_value(client->args, "config");

    if (classify_model(client, err) < 0)
        return -1;
    const char *model = client->model_is_default ? args_value(client->args, "model") : NULL;
    bool paused = client->need == CLIENT_BRIEF;
    for (int tries = 1; !(client->own = own_server_start(directory, config, model, paused, err));
         tries++) {
        if (strcmp(err->code, "data_borrowed") != 0)
            return -1;
        scoped_free char *url = own_server_of_another(directory);
        if (url && client->need == CLIENT_BRIEF) {
            client->shared = true;
            return aim(client, url, err);
        }
        if (tries == TRIES_BEFORE_NOTICE)
            say(stderr, "reprise: waiting, as %s; `reprise serve` runs many at once\n",
                err->message);
        usleep(RETRY_MICROSECONDS);
    }
    return aim(client, own_server_url(client->own), err);
}

static int find_server(struct client *client, struct error *err)
{
    const char *url = env_get("REPRISE_URL");
    bool has_config = args_value(client->args, "config");
    bool has_data = args_value(client->args, "data");

    client->shared = false;
    if (url && has_config)
        return usage_error(err, "--config is for a temporary server, but REPRISE_URL is set");
    if (url && aim(client, url, err) < 0)
        return error_set(err, err->kind, err->code, "REPRISE_URL: %s", err->message);
    if (url || (!has_config && !has_data && default_server_answers(client)))
        return 0;
    if (client->need == CLIENT_LASTING)
        return default_server_answers(client)
                   ? 0
                   : error_set(err, ERR_UNAVAILABLE, "unreachable",
                               "no server answers at " DEFAULT_URL
                               "; start one with `reprise serve`, or set REPRISE_URL");
    /* It would join the others, and take projects that it has no configuration for. */
    if (config_database_url())
        return !has_config && default_server_answers(client)
                   ? 0
                   : error_set(err, ERR_UNAVAILABLE, "unreachable",
                               "with REPRISE_DATABASE_URL, no temporary server is started; set "
                               "REPRISE_URL to one of the servers. `reprise check` needs none");
    if (client->need == CLIENT_SCRATCH && !has_data && make_scratch(client, err) < 0)
        return -1;
    scoped_free char *directory = directory_of(client, err);
    if (!directory)
        return -1;
    if (start_or_share(client, directory, err) == 0)
        return 0;
    client->model_is_default = false;
    if (strcmp(err->code, "cannot_start") != 0 || !is_served(directory))
        return -1;
    if (has_data && !has_config && default_server_answers(client))
        return 0;
    return error_set(err, ERR_CONFLICT, "data_locked",
                     "a server is using %s: %s, or choose another directory with --data", directory,
                     has_config ? "leave out --config to use that server"
                                : "set REPRISE_URL to its address");
}

static int connect_client(struct client *client, struct error *err)
{
    return find_server(client, err) < 0 ? -1 : load_key(client, err);
}

struct client *client_open(const struct args *args, enum client_need need, struct error *err)
{
    struct client *client = xnew(struct client, .args = args, .need = need);

    if (connect_client(client, err) < 0)
        client_release(&client);
    return client;
}

void client_release(struct client **client)
{
    if (!*client)
        return;
    connection_free((*client)->connection);
    own_server_stop((*client)->own);
    if ((*client)->scratch && nftw((*client)->scratch, remove_entry, 4, FTW_DEPTH | FTW_PHYS) != 0)
        say(stderr, "reprise: cannot remove %s\n", (*client)->scratch);
    free((*client)->scratch);
    free(*client);
    *client = NULL;
}

void path_add_parameter(struct buf *path, const char *name, const char *value)
{
    if (!value)
        return;
    scoped_free char *escaped_name = url_escape(name);
    scoped_free char *escaped = url_escape(value);
    buf_printf(path, "&%s=%s", escaped_name, escaped);
}

int client_list(struct client *client, const char *path, int64_t enough, struct buf *items,
                struct error *err)
{
    scoped_response struct response page = {0};

    json_open(items, NULL, '[');
    do {
        scoped_free char *cursor = json_strdup(json_get(page.json, "next_cursor"));
        if (client_get(client, &page, err, "%s%s%s", path, cursor ? "&cursor=" : "",
                       cursor ? cursor : "") < 0)
            return -1;
        struct json data = json_get(page.json, "data");
        json_each (item, data)
            if (enough-- > 0)
                json_put(items, NULL, item);
    } while (enough > 0 && json_present(json_get(page.json, "next_cursor")));
    json_close(items, ']');
    return 0;
}

struct connection *client_connection(const struct client *client)
{
    return client->connection;
}

const char *client_url(const struct client *client)
{
    return connection_url(client->connection);
}

const char *client_model(const struct client *client)
{
    return client->model_is_default ? "default" : args_value(client->args, "model");
}

char *client_command(const struct client *client, const char *subcommand, const char *run)
{
    const char *names[] = {"config", "data", client->model_is_default ? "model" : NULL};
    struct buf line = {0};

    add_shell_word(&line, program_invocation_name);
    add_shell_word(&line, subcommand);
    for (size_t i = 0; i < countof(names) && names[i]; i++) {
        const char *value = args_value(client->args, names[i]);
        if (value) {
            buf_printf(&line, " --%s", names[i]);
            add_shell_word(&line, value);
        }
    }
    add_shell_word(&line, run);
    buf_drop(&line, 1);
    return buf_take(&line);
}

void client_set_idempotency_key(struct client *client, const char *key)
{
    client->idempotency_key = key;
    connection_add_header(client->connection, "Idempotency-Key", key);
}

static int request(struct client *client, struct json body, struct response *response,
                   struct error *err, const char *path_format, va_list values)
{
    int64_t deadline = 0;
    char path[KIB];

    vsnprintf(path, sizeof(path), path_format, values);
    while (connection_request(client->connection, path, body, response, err) < 0) {
        bool restarting = client->answered && !client->own && !body.text;
        if (strcmp(err->code, "unreachable") != 0 || !(client->shared || restarting))
            return -1;
        if (!deadline && !client->shared)
            say(stderr, "reprise: %s; trying again\n", err->message);
        if (!deadline)
            deadline = clock_monotonic_ms() + RESTART_PATIENCE_MS;
        if (clock_monotonic_ms() > deadline)
            return -1;
        usleep(RETRY_MICROSECONDS);
        if (client->shared && connect_client(client, err) < 0)
            return -1;
    }
    client->answered = true;
    return 0;
}

int client_get(struct client *client, struct response *response, struct error *err,
               const char *path_format, ...)
{
    va_list values;

    va_start(values, path_format);
    int status = request(client, (struct json){0}, response, err, path_format, values);
    va_end(values);
    return status;
}

int client_post(struct client *client, struct json body, struct response *response,
                struct error *err, const char *path_format, ...)
{
    va_list values;

    va_start(values, path_format);
    int status = request(client, body, response, err, path_format, values);
    va_end(values);
    return status;
}

const char *run_operand(const struct args *args, struct error *err)
{
    if (id_valid("run", args->operands[0]))
        return args->operands[0];
    usage_error(err, "'%s' is not a run's id, as `reprise list` shows them", args->operands[0]);
    return NULL;
}
