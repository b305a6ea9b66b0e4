#include "server/tools/mcp/server.h"

#include "base/clock.h"
#include "base/io/timer.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/map.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/egress/oauth.h"
#include "server/tools/mcp/client.h"
#include "server/tools/mcp/entry.h"
#include "server/tools/mcp/sessions.h"
#include "server/tools/mcp/shapes.h"

#include <event2/event.h>
#include <string.h>

#define DEFAULT_START_SECONDS 10
#define FIRST_RETRY_MS 250
#define LONGEST_RETRY_MS 30000
#define MAX_TOOLS 1024
#define MAX_ERROR_TEXT 800
#define MAX_SHOWN_SCHEMA 1000

struct mcp_server {
    char *name, *path, *prefix;
    char *url; /* NULL for a command. */
    struct buf config;
    struct json chosen, excluded, overrides;
    bool trusts_hint;
    double seconds, start_seconds;
    struct event_base *base;
    struct mcp_sessions *sessions;
    struct mcp_client *client; /* Their first. */
    struct oauth *oauth;
    struct credentials *tokens; /* The operator's, for the listing. */
    struct oauth_wait *token_wait;
    struct mcp_request *listing;
    int64_t list_by;
    struct buf listed; /* An array of the server's definitions, once the listing has ended. */
    size_t listed_count;
    char *fault;        /* Why it has no tools. */
    struct buf offered; /* An array of their names here. */
    struct tools *late; /* Set once it has missed the start. */
    struct event *retry;
    int64_t retry_ms;
};

/* The slices are in the server's `listed`. */
struct mcp_tool {
    struct mcp_server *server;
    struct json name, schema;
};

struct mcp_call {
    const struct mcp_tool *tool;
    struct mcp_request *request;
    struct event *refusal; /* In place of that, if a credential is missing. */
    struct credential_use use;
    bool write;
    tool_replied *done;
    void *arg;
};

static int read_result(const void *tool, struct buf *reply, struct buf *value, struct error *err)
{
    const struct mcp_server *server = ((const struct mcp_tool *)tool)->server;
    const struct secrets *secrets = mcp_client_secrets(server->client);
    struct json result = json_of(reply), type = json_get(result, "resultType");
    scoped_buf struct buf raw = {0};
    scoped_buf struct buf text = {0};

    if (json_present(type) && !json_is(type, "complete"))
        return error_set(err, ERR_UNPROCESSABLE, "tool_error",
                         "The MCP server %s asked for more input, which Reprise does not give",
                         server->name);
    if (json_true(json_get(result, "isError"))) {
        mcp_add_text(&raw, result);
        secrets_scrub(secrets, SECRET_SHORTEST, &raw);
        text_shorten(&text, buf_str(&raw), raw.len, MAX_ERROR_TEXT);
        return error_set(err, ERR_UNPROCESSABLE, "tool_error", "%s",
                         text.len ? text.data : "The tool failed, and gave no reason");
    }
    mcp_put_value(&raw, result);
    secrets_scrub_json(secrets, json_of(&raw), &text);
    json_minify(value, json_of(&text));
    return 0;
}

static void on_called(void *arg, const struct mcp_reply *reply)
{
    scoped_free struct mcp_call *call = arg;
    const struct mcp_server *server = call->tool->server;
    struct json result = mcp_result(reply->message);
    scoped_buf struct buf copy = {0};

    if (result.text) {
        buf_add(&copy, result.text, result.len);
        call->done(call->arg, &copy, NULL);
        return;
    }
    bool in_doubt = reply->in_doubt || mcp_broke_off(reply->message);
    struct tool_outcome failure = {in_doubt && call->write ? TOOL_UNKNOWN : TOOL_FAILED,
                                   .write = in_doubt ? WRITE_UNKNOWN : WRITE_REFUSED,
                                   .http_status = reply->http_status,
                                   .own_error = reply->message.text != NULL};
    if (reply->http_status)
        failure.write = write_outcome_of_status(reply->http_status, false);
    scoped_free char *fault = mcp_reply_fault(server->client, reply);
    error_set(&failure.error, ERR_UNAVAILABLE,
              reply->message.text ? "tool_error" : reply->error.code,
              "The MCP server %s gave no result: %s", server->name, fault);
    credential_use_judge(&call->use, &failure);
    call->done(call->arg, NULL, &failure);
}

static void on_refused(evutil_socket_t fd, short what, void *arg)
{
    scoped_free struct mcp_call *call = arg;
    struct tool_outcome failure = {0};

    event_free(call->refusal);
    credential_use_judge(&call->use, &failure);
    call->done(call->arg, NULL, &failure);
}

static void *start_call(void *state, const struct tool_request *request, tool_replied *done,
                        void *arg)
{
    const struct mcp_tool *tool = state;
    struct mcp_call *call = xalloc(sizeof(*call));
    scoped_buf struct buf arguments = {0};
    scoped_buf struct buf params = {0};

    json_minify(&arguments, request->arguments);
    json_open(&params, NULL, '{');
    json_put(&params, "name", tool->name);
    json_put(&params, "arguments", json_of(&arguments));
    json_close(&params, '}');
    struct mcp_ask ask = {"tools/call", json_of(&params), tool->schema, request->effect_id,
                          request->timeout_ms};
    *call = (struct mcp_call){
        .tool = tool, .write = request->effect_id != NULL, .done = done, .arg = arg};
    const struct endpoint *endpoint = mcp_client_endpoint(tool->server->client);
    for (size_t i = 0; endpoint && i < endpoint->credential_count; i++)
        credentials_lend(request->credentials, endpoint->credentials[i].credential, &call->use);
    if (*call->use.missing.text) {
        call->refusal = evtimer_new(tool->server->base, on_refused, call);
        timer_start(call->refusal, 0);
    } else {
        call->request = mcp_request_start(
            mcp_sessions_client(tool->server->sessions, request->credentials, false), &ask,
            on_called, call);
    }
    return call;
}

static void cancel_call(void *state)
{
    scoped_free struct mcp_call *call = state;

    if (call->refusal)
        event_free(call->refusal);
    else
        mcp_request_cancel(call->request);
}

static void put_address(const void *state, struct buf *out)
{
    const struct mcp_tool *tool = state;

    json_put_str(out, "method", "POST");
    json_put_str(out, "url", tool->server->url);
}

const struct tool_kind mcp_tool_kind = {
    .type = "mcp",
    .close = free,
    .start = start_call,
    .cancel = cancel_call,
    .read_result = read_result,
    .put_address = put_address,
};

static bool is_chosen(const struct mcp_server *server, const char *name)
{
    json_each (choice, server->excluded)
        if (json_is(choice, name))
            return false;
    json_each (choice, server->chosen)
        if (json_is(choice, name))
            return true;
    return !server->chosen.text;
}

static void on_listed(void *arg, const struct mcp_reply *reply);
static void offer_all(struct mcp_server *server, struct tools *tools);

static void retry_later(struct mcp_server *server)
{
    timer_start(server->retry, server->retry_ms);
    server->retry_ms =
        server->retry_ms < LONGEST_RETRY_MS / 2 ? 2 * server->retry_ms : LONGEST_RETRY_MS;
}

/* Takes `fault`, which is NULL if the list is whole. */
static void end_listing(struct mcp_server *server, char *fault)
{
    scoped_free char *earlier = server->fault;

    server->fault = fault;
    if (fault)
        buf_free(&server->listed);
    else
        json_close(&server->listed, ']');
    if (!server->late)
        return;
    if (fault) {
        if (strcmp(fault, earlier) != 0)
            log_warn(NULL, "%s: its tools are still unavailable: %s", server->path, fault);
        retry_later(server);
        return;
    }
    offer_all(server, server->late);
    tools_announce(server->late);
    log_info(NULL, "%s: its tools are now available", server->path);
}

static void ask_for_page(struct mcp_server *server, struct json cursor)
{
    scoped_buf struct buf params = {0};

    json_open(&params, NULL, '{');
    json_put_optional(&params, "cursor", cursor);
    json_close(&params, '}');
    struct mcp_ask ask = {"tools/list", json_of(&params),
                          .timeout_ms = server->list_by - clock_monotonic_ms()};
    server->listing = mcp_request_start(mcp_sessions_client(server->sessions, server->tokens, true),
                                        &ask, on_listed, server);
}

/* The next OAuth client that a header names, or NULL. `*at` starts at 0. */
static const char *next_oauth_client(const struct mcp_server *server, size_t *at)
{
    const struct endpoint *endpoint = mcp_client_endpoint(server->client);

    while (endpoint && *at < endpoint->credential_count) {
        const char *name = endpoint->credentials[(*at)++].credential;
        if (oauth_has(server->oauth, name))
            return name;
    }
    return NULL;
}

/* Fetches each token that the listing lacks, and then begins it. */
static void on_token(void *arg, const struct credentials *token, const struct error *err)
{
    struct mcp_server *server = arg;
    scoped_credentials struct credentials *others = server->tokens;
    const char *name;

    server->token_wait = NULL;
    server->tokens = credentials_join(token, others);
    if (err) {
        end_listing(server, xstrdup(err->message));
        return;
    }
    for (size_t at = 0; !server->token_wait && (name = next_oauth_client(server, &at));)
        if (!credentials_value(server->tokens, name))
            server->token_wait = oauth_fetch(server->oauth, name, on_token, server);
    if (!server->token_wait)
        ask_for_page(server, (struct json){0});
}

static void on_listed(void *arg, const struct mcp_reply *reply)
{
    struct mcp_server *server = arg;
    struct json result = mcp_result(reply->message);
    struct json page = json_get(result, "tools"), cursor = json_get(result, "nextCursor");
    const char *client;

    server->listing = NULL;
    for (size_t at = 0; reply->http_status == 401 && (client = next_oauth_client(server, &at));)
        oauth_discard(server->oauth, client, credentials_value(server->tokens, client));
    json_each (tool, page) {
        scoped_free char *name = json_strdup(json_get(tool, "name"));
        if (name && is_chosen(server, name)) {
            json_put(&server->listed, NULL, tool);
            server->listed_count++;
        }
    }
    if (!result.text)
        end_listing(server, mcp_reply_fault(server->client, reply));
    else if (server->listed_count > MAX_TOOLS || server->listed.len > MCP_MAX_MESSAGE)
        end_listing(server,
                    xprintf("it lists more than %d tools or 16 MiB; choose some with \"tools\"",
                            MAX_TOOLS));
    else if (json_type(cursor) != JSON_STRING)
        end_listing(server, NULL);
    else if (clock_monotonic_ms() < server->list_by)
        ask_for_page(server, cursor);
    else
        end_listing(server, xstrdup("its list of tools did not end in time"));
}

void mcp_server_list(struct mcp_server *server, struct oauth *oauth)
{
    scoped_credentials struct credentials *tokens = oauth_tokens(oauth);

    server->oauth = oauth;
    credentials_free(server->tokens);
    server->tokens = NULL;
    server->list_by = clock_monotonic_ms() + (int64_t)(server->start_seconds * 1000);
    server->listed_count = 0;
    json_open(&server->listed, NULL, '[');
    on_token(server, tokens, NULL);
}

static void on_retry(evutil_socket_t fd, short what, void *arg)
{
    struct mcp_server *server = arg;

    mcp_server_list(server, server->oauth);
}

bool mcp_server_is_listing(const struct mcp_server *server)
{
    return server->listing || server->token_wait;
}

/* Only the server's words are scrubbed, since a password may be the server's own name. */
static void write_definition(struct buf *out, const struct mcp_server *server, struct json listed,
                             const char *name, bool renamed)
{
    bool reads =
        server->trusts_hint && json_true(json_get(json_get(listed, "annotations"), "readOnlyHint"));
    const struct secrets *secrets = mcp_client_secrets(server->client);
    scoped_buf struct buf description = {0};
    scoped_buf struct buf returns = {0};
    scoped_buf struct buf schema = {0};
    struct error err;

    if (renamed)
        buf_printf(&description, "%.500s: ", name);
    json_decode(json_get(listed, "description"), &description);
    if (json_present(json_get(listed, "outputSchema")))
        json_minify(&returns, json_get(listed, "outputSchema"));
    if (returns.len && returns.len <= MAX_SHOWN_SCHEMA)
        buf_printf(&description, "\nReturns a value of this schema: %s", returns.data);
    secrets_scrub(secrets, SECRET_SHORTEST, &description);
    if (json_present(json_get(listed, "inputSchema")))
        secrets_scrub_json(secrets, json_get(listed, "inputSchema"), &schema);
    json_open(out, NULL, '{');
    json_put_buf(out, "description", &description);
    json_put_str(out, "effect", reads ? "read" : "write");
    json_put_str(out, "server", server->name);
    if (mcp_put_parameters(out, "parameters", json_of(&schema), &err) < 0)
        log_warn(NULL, "%s: only the outline of the arguments of %.200s is checked here: %s",
                 server->path, name, err.message);
    json_close(out, '}');
}

/* Collects the Python names that several of its tools would get. */
static void find_clashes(const struct mcp_server *server, struct map *clashes)
{
    scoped_map struct map seen = {0};

    json_each (tool, json_of(&server->listed)) {
        scoped_free char *own_name = json_strdup(json_get(tool, "name"));
        scoped_free char *name = mcp_python_name(server->prefix, own_name);
        if (map_count_up(&seen, name) > 1)
            map_put(clashes, name, clashes);
    }
}

/* The order of the list decides nothing, so a name never passes from one tool to another by it. */
static bool needs_digest(const struct mcp_server *server, const char *own_name,
                         const struct map *clashes)
{
    scoped_free char *name = mcp_python_name(server->prefix, own_name);

    return mcp_name_is_lossy(server->prefix, own_name) ||
           (map_get(clashes, name) && !is_python_name(own_name));
}

static void offer_tool(struct mcp_server *server, struct json listed, const struct map *clashes,
                       struct tools *tools)
{
    scoped_free char *own_name = json_strdup(json_get(listed, "name"));
    bool renamed = needs_digest(server, own_name, clashes);
    scoped_free char *name =
        (renamed ? mcp_distinct_name : mcp_python_name)(server->prefix, own_name);
    scoped_buf struct buf definition = {0};
    struct mcp_tool *tool = xalloc(sizeof(*tool));
    struct error err;

    *tool = (struct mcp_tool){server, json_get(listed, "name"), json_get(listed, "inputSchema")};
    write_definition(&definition, server, listed, own_name, renamed);
    struct tool_offer offer = {.name = name,
                               .kind = &mcp_tool_kind,
                               .state = tool,
                               .derived = json_of(&definition),
                               .config = json_get(server->overrides, own_name),
                               .seconds = server->seconds};
    if (tools_offer(tools, &offer, &err) == 0)
        json_put_str(&server->offered, NULL, name);
    else
        log_warn(NULL, "%s: %.200s is left out%s: %s", server->path, own_name,
                 err.kind == ERR_CONFLICT ? "; a \"prefix\" may help" : "", err.message);
}

static void warn_if_missing(const struct mcp_server *server, struct json wanted)
{
    scoped_free char *name = json_strdup(wanted);

    json_each (tool, json_of(&server->listed))
        if (json_is(json_get(tool, "name"), name))
            return;
    log_warn(NULL, "%s: names the tool %.200s, which is not offered", server->path, name);
}

static void offer_all(struct mcp_server *server, struct tools *tools)
{
    scoped_map struct map clashes = {0};

    find_clashes(server, &clashes);
    json_open(&server->offered, NULL, '[');
    json_each (tool, json_of(&server->listed))
        offer_tool(server, tool, &clashes, tools);
    json_close(&server->offered, ']');
    json_each (name, server->chosen)
        warn_if_missing(server, name);
    json_each_member (name, unused, server->overrides)
        warn_if_missing(server, name);
}

void mcp_server_offer(struct mcp_server *server, struct tools *tools)
{
    if (!server->fault) {
        offer_all(server, tools);
        return;
    }
    log_warn(NULL, "%s: its tools are unavailable, and it will be tried again: %s", server->path,
             server->fault);
    server->late = tools;
    retry_later(server);
}

void mcp_server_summarize(const struct mcp_server *server, struct buf *summary)
{
    json_open(summary, server->name, '{');
    json_put_str(summary, "error", server->fault);
    json_put(summary, "tools", server->fault ? JSON_LITERAL("[]") : json_of(&server->offered));
    json_close(summary, '}');
}

static int check_choices(const struct mcp_server *server, struct error *err)
{
    json_each (name, server->chosen)
        if (json_type(name) != JSON_STRING)
            return error_field(err, "invalid_field", server->path, "tools", "expected names");
    json_each (name, server->excluded)
        if (json_type(name) != JSON_STRING)
            return error_field(err, "invalid_field", server->path, "excluded_tools",
                               "expected names");
    json_each_member (key, settings, server->overrides) {
        scoped_free char *name = json_strdup(key);
        scoped_free char *path = xprintf("%s.overrides.%s", server->path, name);
        if (fields_check(settings, path,
                         FIELDS("description", "effect", "approval", "timeout_seconds",
                                WRITE_SETTING_FIELDS),
                         err) < 0 ||
            tools_check_settings(settings, path, err) < 0)
            return -1;
    }
    return 0;
}

static int read_settings(struct mcp_server *server, struct error *err)
{
    struct json config = json_of(&server->config);
    const char *path = server->path;

    if (field_double(config, path, "timeout_seconds", 0.01, 86400, &server->seconds, err) < 0 ||
        field_double(config, path, "start_timeout_seconds", 0.01, 600, &server->start_seconds,
                     err) < 0 ||
        field_str(config, path, "prefix", &server->prefix, err) < 0 ||
        field_bool(config, path, "trust_read_only_hint", &server->trusts_hint, err) < 0 ||
        field_get(config, path, "tools", JSON_ARRAY, &server->chosen, err) < 0 ||
        field_get(config, path, "excluded_tools", JSON_ARRAY, &server->excluded, err) < 0 ||
        field_get(config, path, "overrides", JSON_OBJECT, &server->overrides, err) < 0 ||
        field_secret(config, path, "url", &server->url, err) < 0)
        return -1;
    return check_choices(server, err);
}

struct mcp_server *mcp_server_new(struct event_base *base, struct http_client *http,
                                  const char *name, struct json config, struct error *err)
{
    struct mcp_server *server = xalloc(sizeof(*server));
    struct secrets filled_in = {0};

    *server = (struct mcp_server){.name = xstrdup(name),
                                  .path = xprintf("mcp_servers.%s", name),
                                  .prefix = xstrdup(""),
                                  .base = base,
                                  .seconds = TOOL_DEFAULT_SECONDS,
                                  .start_seconds = DEFAULT_START_SECONDS,
                                  .retry = evtimer_new(base, on_retry, server),
                                  .retry_ms = FIRST_RETRY_MS};
    if (mcp_entry_translate(&server->config, config, server->path, &filled_in, err) == 0 &&
        read_settings(server, err) == 0)
        server->client = mcp_client_new(base, http, json_of(&server->config), server->path,
                                        (int64_t)(server->start_seconds * 1000), err);
    for (size_t i = 0; server->client && i < filled_in.count; i++)
        secrets_add(mcp_client_secrets(server->client), filled_in.values[i]);
    secrets_free(&filled_in);
    if (!server->client) {
        mcp_server_free(server);
        return NULL;
    }
    server->sessions = mcp_sessions_new(base, server->client);
    return server;
}

void mcp_server_take_over(struct mcp_server *server, const struct mcp_server *earlier)
{
    const struct secrets *ours = mcp_client_secrets(server->client);
    const struct secrets *theirs = mcp_client_secrets(earlier->client);
    scoped_buf struct buf now = {0}, before = {0};

    json_minify(&now, json_of(&server->config));
    json_minify(&before, json_of(&earlier->config));
    if (strcmp(server->name, earlier->name) != 0 || !json_same(json_of(&now), json_of(&before)) ||
        ours->count != theirs->count)
        return;
    for (size_t i = 0; i < ours->count; i++)
        if (strcmp(ours->values[i], theirs->values[i]) != 0)
            return;
    mcp_sessions_free(server->sessions);
    server->sessions = mcp_sessions_hold(earlier->sessions);
    server->client = earlier->client;
}

void mcp_server_free(struct mcp_server *server)
{
    if (server->listing)
        mcp_request_cancel(server->listing);
    if (server->token_wait)
        oauth_cancel(server->token_wait);
    credentials_free(server->tokens);
    mcp_sessions_free(server->sessions);
    event_free(server->retry);
    buf_free(&server->config);
    buf_free(&server->listed);
    buf_free(&server->offered);
    free(server->name);
    free(server->path);
    free(server->prefix);
    free(server->url);
    free(server->fault);
    free(server);
}
