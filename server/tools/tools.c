#include "server/tools/tools.h"

#include "base/io/offload.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/schema/schema.h"
#include "server/tools/kind.h"
#include "server/tools/mcp/entry.h"
#include "server/tools/mcp/server.h"
#include "server/tools/openapi/entry.h"

#include <event2/event.h>
#include <string.h>

struct tool {
    char *name;
    struct json config;
    const struct tool_kind *kind;
    void *state;
    int64_t timeout_ms;
};

struct tools {
    struct tool **all;
    size_t count;
    struct map by_name;
    struct buf definitions; /* An object that is left open. */
    struct buf description;
    struct buf addresses;
    struct http_client *client;
    struct event_base *base;
    struct mcp_server **servers;
    size_t server_count;
    struct openapi_entry **apis;
    size_t api_count;
    struct map api_names;
    struct buf server_summary;
    size_t calls;
    void (*grown)(void *arg);
    void *arg;
};

struct tool_call {
    const struct tool *tool;
    struct offload *pool;
    const char *project;
    bool write;
    void *state; /* NULL once the reply has come. */
    struct buf reply, result;
    tool_done *done; /* NULL once cancelled. */
    void *arg;
    struct tools *tools;
    struct credentials *credentials;
};

static const struct tool_kind *const kinds[] = {&http_tool_kind, &python_tool_kind,
                                                &search_tool_kind};

static int read_parameters(struct json config, const char *path, struct json *parameters,
                           struct error *err)
{
    scoped_free char *schema_path = xprintf("%s.parameters", path);

    if (field_get(config, path, "parameters", JSON_OBJECT, parameters, err) < 0 ||
        schema_check(*parameters, schema_path, err) < 0)
        return -1;
    struct json type = json_get(*parameters, "type");
    if (type.text && !json_is(type, "object"))
        return error_field(err, "invalid_field", schema_path, "type",
                           "expected \"object\", as arguments are passed by name");
    return 0;
}

static int describe(struct buf *out, const char *name, const char *type, struct json derived,
                    struct json config, const char *path, struct error *err)
{
    static const char *const effects[] = {"write", "read", NULL};
    struct json description = JSON_LITERAL("\"\"");
    struct json parameters = JSON_LITERAL("{\"type\":\"object\"}");
    scoped_buf struct buf one_line = {0};
    bool approval = false;
    int effect = 0;

    if (field_get(derived, path, "description", JSON_STRING, &description, err) < 0 ||
        field_get(config, path, "description", JSON_STRING, &description, err) < 0 ||
        read_parameters(json_present(json_get(config, "parameters")) ? config : derived, path,
                        &parameters, err) < 0 ||
        field_choice(derived, path, "effect", effects, &effect, err) < 0 ||
        field_choice(config, path, "effect", effects, &effect, err) < 0 ||
        write_settings_check(config, parameters, path, err) < 0 ||
        field_bool(config, path, "approval", &approval, err) < 0)
        return -1;
    json_minify(&one_line, parameters);
    json_open(out, name, '{');
    json_put_str(out, "name", name);
    json_put_str(out, "type", type);
    json_put(out, "description", description);
    json_put(out, "parameters", json_of(&one_line));
    json_put_str(out, "effect", effects[effect]);
    if (!json_present(json_get(config, "idempotent")))
        json_put_bool(out, "idempotent", false);
    write_settings_put(out, config);
    json_put_bool(out, "approval", approval);
    json_put_members(out, derived, FIELDS("description", "parameters", "effect"));
    json_close(out, '}');
    return 0;
}

int tools_check_settings(struct json config, const char *path, struct error *err)
{
    scoped_buf struct buf unused = {0};
    double seconds = 0;

    if (field_double(config, path, "timeout_seconds", 0.01, 86400, &seconds, err) < 0)
        return -1;
    return describe(&unused, NULL, "", (struct json){0}, config, path, err);
}

static void keep(struct tools *tools, const struct tool_offer *offer)
{
    double seconds = json_double(json_get(offer->config, "timeout_seconds"), offer->seconds);
    struct tool *tool = xnew(struct tool, xstrdup(offer->name), offer->config, offer->kind,
                             offer->state, (int64_t)(seconds * 1000));

    *array_push(tools->all, tools->count) = tool;
    map_put(&tools->by_name, offer->name, tool);
}

static int add_api(struct tools *tools, const char *name, struct json config, struct error *err)
{
    struct openapi_entry *api = openapi_entry_new(tools->client, name, config, err);

    if (!api)
        return -1;
    *array_push(tools->apis, tools->api_count) = api;
    map_put(&tools->api_names, name, api);
    return 0;
}

static bool is_configured(const struct tools *tools, const char *name)
{
    return map_get(&tools->by_name, name) || map_get(&tools->api_names, name);
}

static int add_tool(struct tools *tools, const char *name, struct json config, struct error *err)
{
    scoped_free char *path = xprintf("tools.%s", name);
    const char *types[countof(kinds) + 2] = {[countof(kinds)] = "openapi"};
    int index = 0;

    if (!is_python_name(name) || strcmp(name, "final_answer") == 0)
        return error_field(err, "invalid_field", path, NULL,
                           "a tool's name must be a Python name other than final_answer");
    if (is_configured(tools, name))
        return error_field(err, "duplicate_field", path, NULL, "appears twice");
    for (size_t i = 0; i < countof(kinds); i++)
        types[i] = kinds[i]->type;
    if (field_choice(config, path, "type", types, &index, err) < 0)
        return -1;
    if (index == countof(kinds))
        return add_api(tools, name, config, err);
    void *state = kinds[index]->open(tools->client, name, config, path, err);
    if (!state)
        return -1;
    keep(tools, &(struct tool_offer){name, kinds[index], state, .config = config,
                                     .seconds = TOOL_DEFAULT_SECONDS});
    return tools_check_settings(config, path, err);
}

/* A tool's name wins over a server's. So a late tool may not take that of a server which is up:
 * it would inherit the grants and the runs that name that server. */
static bool is_taken(const struct tools *tools, const char *name)
{
    struct json server = json_get(tools_servers(tools), name);

    return is_configured(tools, name) || (server.text && !json_present(json_get(server, "error")));
}

int tools_offer(struct tools *tools, const struct tool_offer *offer, struct error *err)
{
    if (is_taken(tools, offer->name))
        error_set(err, ERR_CONFLICT, "duplicate_field", "the name %s is taken", offer->name);
    else if (describe(&tools->definitions, offer->name, offer->kind->type, offer->derived,
                      offer->config, offer->name, err) == 0) {
        keep(tools, offer);
        return 0;
    }
    if (offer->state)
        offer->kind->close(offer->state);
    return -1;
}

int tools_add_servers(struct tools *tools, struct event_base *base, struct json config,
                      struct error *err)
{
    scoped_map struct map seen = {0};

    tools->base = base;
    json_each_member (key, item, config) {
        scoped_free char *name = json_strdup(key);
        if (mcp_entry_is_disabled(item))
            continue;
        if (map_count_up(&seen, name) > 1 || is_configured(tools, name))
            return error_field(err, "duplicate_field", "mcp_servers", name,
                               "is already the name of a server or a tool");
        struct mcp_server *server = mcp_server_new(base, tools->client, name, item, err);
        if (!server)
            return -1;
        *array_push(tools->servers, tools->server_count) = server;
    }
    return 0;
}

static int define(struct tools *tools, const struct tool *tool,
                  const struct tool_inspector *inspector, struct error *err)
{
    scoped_free char *path = xprintf("tools.%s", tool->name);
    scoped_buf struct buf derived = {0};

    json_open(&derived, NULL, '{');
    if (tool->kind->derive && tool->kind->derive(tool->state, inspector, &derived, err) < 0)
        return error_field(err, "invalid_field", path, NULL, "%s", err->message);
    json_close(&derived, '}');
    return describe(&tools->definitions, tool->name, tool->kind->type, json_of(&derived),
                    tool->config, path, err);
}

/* The operator's own tool of the same name takes its place. */
static void offer_built_in(struct tools *tools)
{
    scoped_buf struct buf derived = {0};
    struct error taken;

    python_tool_write_visit_webpage(&derived);
    tools_offer(tools,
                &(struct tool_offer){"visit_webpage", &python_tool_kind, NULL, json_of(&derived)},
                &taken);
}

static void offer_servers(struct tools *tools, struct oauth *oauth, const struct tools *earlier)
{
    for (size_t i = 0; i < tools->api_count; i++)
        openapi_entry_offer(tools->apis[i], tools);
    for (size_t i = 0; i < tools->server_count; i++) {
        for (size_t k = 0; earlier && k < earlier->server_count; k++)
            mcp_server_take_over(tools->servers[i], earlier->servers[k]);
        mcp_server_list(tools->servers[i], oauth);
    }
    for (size_t i = 0; i < tools->server_count; i++) {
        while (mcp_server_is_listing(tools->servers[i]))
            event_base_loop(tools->base, EVLOOP_ONCE);
        mcp_server_offer(tools->servers[i], tools);
    }
}

void tools_try_servers(struct tools *tools, struct oauth *oauth)
{
    json_open(&tools->definitions, NULL, '{');
    offer_servers(tools, oauth, NULL);
    tools_announce(tools);
}

int tools_discover(struct tools *tools, const struct tool_inspector *inspector, struct oauth *oauth,
                   const struct tools *earlier, struct error *err)
{
    json_open(&tools->definitions, NULL, '{');
    for (size_t i = 0; i < tools->count; i++)
        if (define(tools, tools->all[i], inspector, err) < 0)
            return -1;
    offer_servers(tools, oauth, earlier);
    offer_built_in(tools);
    tools_announce(tools);
    return 0;
}

static void list_addresses(struct tools *tools)
{
    struct buf *out = &tools->addresses;

    buf_free(out);
    json_open(out, NULL, '{');
    json_each_member (key, definition, tools_describe(tools)) {
        scoped_free char *name = json_strdup(key);
        const struct tool *tool = map_get(&tools->by_name, name);
        if (!tool || !tool->kind->put_address)
            continue;
        json_open(out, name, '{');
        tool->kind->put_address(tool->state, out);
        json_put_optional(out, "server", json_get(definition, "server"));
        json_close(out, '}');
    }
    json_close(out, '}');
}

void tools_announce(struct tools *tools)
{
    buf_free(&tools->description);
    buf_add(&tools->description, tools->definitions.data, tools->definitions.len);
    json_close(&tools->description, '}');
    list_addresses(tools);
    buf_free(&tools->server_summary);
    json_open(&tools->server_summary, NULL, '{');
    for (size_t i = 0; i < tools->server_count; i++)
        mcp_server_summarize(tools->servers[i], &tools->server_summary);
    for (size_t i = 0; i < tools->api_count; i++)
        openapi_entry_summarize(tools->apis[i], &tools->server_summary);
    json_close(&tools->server_summary, '}');
    if (tools->grown)
        tools->grown(tools->arg);
}

void tools_watch(struct tools *tools, void (*grown)(void *arg), void *arg)
{
    tools->grown = grown;
    tools->arg = arg;
}

struct tools *tools_new(struct http_client *client, struct json config, struct error *err)
{
    if (json_present(config) && json_type(config) != JSON_OBJECT) {
        error_field(err, "invalid_field", NULL, "tools", "expected an object, not %s",
                    json_type_name(json_type(config)));
        return NULL;
    }
    struct tools *tools = xnew(struct tools, .client = client);
    json_each_member (key, item, config) {
        scoped_free char *name = json_strdup(key);
        if (add_tool(tools, name, item, err) < 0) {
            tools_free(tools);
            return NULL;
        }
    }
    return tools;
}

void tools_free(struct tools *tools)
{
    if (!tools)
        return;
    for (size_t i = 0; i < tools->count; i++) {
        if (tools->all[i]->state)
            tools->all[i]->kind->close(tools->all[i]->state);
        free(tools->all[i]->name);
        free(tools->all[i]);
    }
    for (size_t i = 0; i < tools->server_count; i++)
        mcp_server_free(tools->servers[i]);
    free(tools->servers);
    for (size_t i = 0; i < tools->api_count; i++)
        openapi_entry_free(tools->apis[i]);
    free(tools->apis);
    map_free(&tools->api_names);
    buf_free(&tools->server_summary);
    free(tools->all);
    map_free(&tools->by_name);
    buf_free(&tools->addresses);
    buf_free(&tools->definitions);
    buf_free(&tools->description);
    free(tools);
}

bool tools_are_busy(const struct tools *tools)
{
    return tools->calls > 0;
}

struct json tools_describe(const struct tools *tools)
{
    return json_of(&tools->description);
}

struct json tools_servers(const struct tools *tools)
{
    return json_of(&tools->server_summary);
}

struct json tools_addresses(const struct tools *tools)
{
    return json_of(&tools->addresses);
}

static void free_call(struct tool_call *call)
{
    call->tools->calls--;
    credentials_free(call->credentials);
    free(call);
}

static int read_result(void *arg, struct error *err)
{
    struct tool_call *call = arg;
    const struct tool *tool = call->tool;
    const size_t most = (size_t)(int)TOOL_MAX_RESULT;

    /* First, as a kind may cut or encode what it reads. */
    if (call->reply.len <= most)
        credentials_scrub_reply(call->credentials, &call->reply);
    if (call->reply.len <= most &&
        tool->kind->read_result(tool->state, &call->reply, &call->result, err) < 0)
        return -1;
    if (call->reply.len > most || call->result.len > most)
        return error_set(err, ERR_TOO_LARGE, "tool_result_too_large",
                         "%s answered, but with more than 16 MiB", tool->name);
    return 0;
}

static void on_read(void *arg, const struct error *err)
{
    struct tool_call *call = arg;
    struct tool_outcome outcome = {TOOL_SUCCEEDED, json_of(&call->result), .write = WRITE_DONE};

    /* Such a write took place, so it must not look refused; but there is no result to give. */
    if (err && err->kind != ERR_UNPROCESSABLE)
        outcome = (struct tool_outcome){call->write ? TOOL_UNKNOWN : TOOL_FAILED, .error = *err};
    else if (err)
        outcome = (struct tool_outcome){TOOL_FAILED, .error = *err, .write = WRITE_REFUSED,
                                        .own_error = true};
    buf_free(&call->reply);
    if (call->done)
        call->done(call->arg, &outcome);
    buf_free(&call->result);
    free_call(call);
}

static void on_replied(void *arg, struct buf *reply, const struct tool_outcome *failure)
{
    struct tool_call *call = arg;

    if (!reply) {
        call->done(call->arg, failure);
        free_call(call);
        return;
    }
    call->state = NULL;
    call->reply = *reply;
    *reply = (struct buf){0};
    offload_if_large(call->pool, call->project, call->reply.len, read_result, on_read, call);
}

struct tool_call *tool_start(struct tools *tools, struct offload *pool, const char *project,
                             const char *name, struct json arguments, const char *effect_id,
                             const struct credentials *credentials, tool_done *done, void *arg)
{
    const struct tool *tool = map_get(&tools->by_name, name);

    if (!tool || !tool->kind->start)
        return NULL;
    struct tool_call *call = xalloc(sizeof(*call));
    struct tool_request request = {arguments, effect_id, tool->timeout_ms, credentials};
    *call = (struct tool_call){
        tool,         pool,       project,        effect_id != NULL,
        .done = done, .arg = arg, .tools = tools, .credentials = credentials_hold(credentials)};
    tools->calls++;
    call->state = tool->kind->start(tool->state, &request, on_replied, call);
    return call;
}

void tool_cancel(struct tool_call *call)
{
    if (call && call->state) {
        call->tool->kind->cancel(call->state);
        free_call(call);
    } else if (call) {
        call->done = NULL;
    }
}
