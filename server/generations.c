#include "server/generations.h"

#include "base/io/endpoint.h"
#include "base/io/timer.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/egress/egress.h"
#include "server/egress/oauth.h"
#include "server/request/projects.h"
#include "server/runner/environment.h"
#include "server/tool_inspector.h"
#include "server/tools/mcp/entry.h"
#include "server/tools/tools.h"

#include <event2/event.h>
#include <string.h>

#define CLOSE_POLL_MS 500

static const char *const reloaded[] = {"models",     "tools",   "mcp_servers",    "oauth_clients",
                                       "secrets",    "rules",   "policy_ceiling", "projects",
                                       "mcpServers", "servers", "public_url",     NULL};

/* A catalog borrows its texts, and any thread may hold one. So they outlast the closing. */
struct generation {
    struct generation *older;
    const struct config *config;
    struct config own_config; /* Of all but the first. */
    struct buf models_text, secrets_text;
    struct json described_models;

    /* NULL once it is closed. */
    struct models *models;
    struct egress *egress;
    struct oauth *oauth;
    struct tools *tools;
    struct secrets secrets; /* Of its tools' headers and its vault. */
};

struct generations {
    struct services *services;
    struct http_client *client;
    const char *model;
    const struct config *first_config;
    struct generation *newest;
    struct catalog fixed;
    struct projects *projects;
    struct event *closer;
};

static void close_generation(struct generation *generation)
{
    egress_free(generation->egress);
    tools_free(generation->tools);
    oauth_free(generation->oauth);
    models_free(generation->models);
    secrets_free(&generation->secrets);
    generation->egress = NULL;
    generation->tools = NULL;
    generation->oauth = NULL;
    generation->models = NULL;
}

static void free_generation(struct generation *generation)
{
    close_generation(generation);
    config_free(&generation->own_config);
    buf_free(&generation->models_text);
    buf_free(&generation->secrets_text);
    free(generation);
}

static void close_idle(evutil_socket_t fd, short what, void *arg)
{
    struct generations *generations = arg;

    for (struct generation *old = generations->newest->older; old; old = old->older) {
        if (old->models && (models_are_busy(old->models) || egress_is_busy(old->egress) ||
                            oauth_is_busy(old->oauth) || tools_are_busy(old->tools)))
            timer_start(generations->closer, CLOSE_POLL_MS);
        else
            close_generation(old);
    }
}

static void note_headers(struct generation *generation, struct json entry)
{
    for (const char *const *member = FIELDS("headers", "list_headers"); *member; member++) {
        scoped_endpoint struct endpoint endpoint = {.takes_credentials = true};
        endpoint_read_headers_at(&endpoint, entry, "", *member, IGNORE_ERROR);
        secrets_add_all(&generation->secrets, &endpoint.secrets);
    }
}

static void note_secrets(struct generation *generation)
{
    const struct config *config = generation->config;

    json_each_member (name, entry, config->tools)
        note_headers(generation, entry);
    json_each_member (name, entry, config->mcp_servers) {
        scoped_buf struct buf filled = {0};
        if (!mcp_entry_is_disabled(entry) &&
            mcp_entry_translate(&filled, entry, "", &generation->secrets, IGNORE_ERROR) == 0)
            note_headers(generation, json_of(&filled));
    }
    json_each_member (name, entry, config->secrets) {
        scoped_free char *value = NULL;
        if (field_secret(entry, "", "value", &value, IGNORE_ERROR) == 0 && value)
            secrets_add(&generation->secrets, value);
    }
}

struct tool_reading {
    struct generation *generation;
    struct http_client *client;
    struct error *err;
    bool ended;
};

static int read_tools(void *arg, struct error *unused)
{
    struct tool_reading *reading = arg;
    struct generation *generation = reading->generation;

    generation->tools = tools_new(reading->client, generation->config->tools, reading->err);
    note_secrets(generation);
    return 0;
}

static void on_tools_read(void *reading, const struct error *unused)
{
    ((struct tool_reading *)reading)->ended = true;
}

/* Documents may be large or far away, so a server that is serving reads them on another thread. */
static int open_tools(struct generations *generations, struct generation *generation,
                      struct error *err)
{
    const struct services *services = generations->services;
    struct tool_reading reading = {generation, generations->client, err};

    offload_if_large(services->pool, NULL, SIZE_MAX, read_tools, on_tools_read, &reading);
    while (!reading.ended)
        event_base_loop(services->base, EVLOOP_ONCE);
    return generation->tools ? tools_add_servers(generation->tools, services->base,
                                                 generation->config->mcp_servers, err)
                             : -1;
}

static int open_generation(struct generations *generations, struct generation *generation,
                           struct error *err)
{
    struct event_base *base = generations->services->base;
    const struct config *config = generation->config;

    generation->models =
        models_new(base, generations->client, config->models, generations->model, err);
    /* A model may come from the flag or the environment instead. */
    if (!generation->models)
        return strncmp(err->field, "models", strlen("models")) == 0 ? config_blame(config, err)
                                                                    : -1;
    generation->egress = egress_new(base, config->ceiling.allow_hosts, config->secrets, err);
    if (generation->egress)
        generation->oauth = oauth_new(generations->client, config->oauth_clients, err);
    if (!generation->oauth || open_tools(generations, generation, err) < 0)
        return config_blame(config, err);
    json_put(&generation->models_text, NULL, models_describe(generation->models));
    json_put(&generation->secrets_text, NULL, egress_secrets(generation->egress));
    generation->described_models = json_of(&generation->models_text);
    return 0;
}

static void make_newest(struct generations *generations, struct generation *generation)
{
    struct services *services = generations->services;

    generation->older = generations->newest;
    generations->newest = generation;
    services->models = generation->models;
    services->egress = generation->egress;
    services->oauth = generation->oauth;
    services->tools = generation->tools;
}

struct generations *generations_new(struct services *services, struct http_client *client,
                                    const struct config *config, const char *model,
                                    struct error *err)
{
    struct generations *generations = xnew(struct generations, services, client, model, config);
    struct generation *first = xnew(struct generation, .config = config);
    int status = open_generation(generations, first, err);

    generations->closer = evtimer_new(services->base, close_idle, generations);
    make_newest(generations, first);
    if (status == 0)
        return generations;
    generations_free(generations);
    return NULL;
}

void generations_free(struct generations *generations)
{
    if (!generations)
        return;
    projects_free(generations->projects);
    /* Before any is freed, as a newer one may share an MCP server that reads an older one's text.
     */
    for (struct generation *each = generations->newest; each; each = each->older)
        close_generation(each);
    for (struct generation *each = generations->newest, *older; each; each = older) {
        older = each->older;
        free_generation(each);
    }
    credentials_free(generations->services->former_secrets);
    event_free(generations->closer);
    free(generations);
}

/* `earlier` may be NULL. */
static int discover(struct generations *generations, struct generation *generation,
                    const struct tools *earlier, struct error *err)
{
    const struct tool_inspector inspector = {tool_inspect, generations->services};

    return tools_discover(generation->tools, &inspector, generation->oauth, earlier, err) < 0
               ? config_blame(generation->config, err)
               : 0;
}

int generations_discover(struct generations *generations, struct error *err)
{
    return discover(generations, generations->newest, NULL, err);
}

static struct toolset toolset_of(const struct tools *tools)
{
    return (struct toolset){tools_describe(tools), tools_servers(tools), tools_addresses(tools)};
}

static void on_tools_grown(void *arg)
{
    struct generations *generations = arg;
    const struct toolset whole = toolset_of(generations->newest->tools);

    projects_offer_tools(generations->projects, &whole);
}

static struct projects *make_projects(const struct generations *generations,
                                      const struct generation *generation, struct error *err)
{
    const struct toolset tools = toolset_of(generation->tools);
    struct catalog whole = generations->fixed;

    whole.ceiling = generation->config->ceiling;
    whole.models = generation->described_models;
    whole.first_tools = &tools;
    whole.rules = generation->config->rules;
    whole.public_url = generation->config->public_url;
    whole.secrets = json_of(&generation->secrets_text);
    struct projects *projects = projects_new(generation->config->projects, &whole, err);
    if (!projects)
        config_blame(generation->config, err);
    return projects;
}

struct projects *generations_open_projects(struct generations *generations,
                                           const struct catalog *fixed, struct error *err)
{
    generations->fixed = *fixed;
    generations->projects = make_projects(generations, generations->newest, err);
    if (generations->projects)
        tools_watch(generations->newest->tools, on_tools_grown, generations);
    return generations->projects;
}

const struct json *generations_models(const struct generations *generations)
{
    return &generations->newest->described_models;
}

static bool has_secret(const struct secrets *secrets, const char *value)
{
    for (size_t i = 0; i < secrets->count; i++)
        if (strcmp(secrets->values[i], value) == 0)
            return true;
    return false;
}

/* A service may echo a value that it was sent before the reload. */
static void keep_scrubbing(struct services *services, const struct generation *old,
                           const struct generation *fresh)
{
    scoped_free struct credential *items = NULL;
    size_t count = 0;

    for (size_t i = 0; i < old->secrets.count; i++)
        if (!has_secret(&fresh->secrets, old->secrets.values[i]))
            *array_push(items, count) = (struct credential){NULL, old->secrets.values[i]};
    scoped_credentials struct credentials *replaced = credentials_new(items, count);
    scoped_credentials struct credentials *tokens = oauth_tokens(old->oauth);
    scoped_credentials struct credentials *unnamed = credentials_inherit(tokens, NULL);
    scoped_credentials struct credentials *both = credentials_join(replaced, unnamed);
    scoped_credentials struct credentials *former = services->former_secrets;

    services->former_secrets = credentials_renew(both, former);
}

static bool differ(struct json a, struct json b)
{
    scoped_buf struct buf first = {0}, second = {0};

    json_minify(&first, json_or_null(a));
    json_minify(&second, json_or_null(b));
    return !json_same(json_of(&first), json_of(&second));
}

static void put_unapplied(struct buf *out, struct json running, struct json wanted)
{
    const struct json both[] = {wanted, running};
    scoped_map struct map seen = {0};

    json_open(out, NULL, '[');
    for (size_t i = 0; i < countof(both); i++) {
        json_each_member (key, value, both[i]) {
            scoped_free char *name = json_strdup(key);
            if (choice_index(key, reloaded) < 0 && map_count_up(&seen, name) == 1 &&
                differ(json_get(running, name), json_get(wanted, name)))
                json_put_str(out, NULL, name);
        }
    }
    json_close(out, ']');
}

int generations_reload(struct generations *generations, struct buf *needs_restart,
                       struct error *err)
{
    struct generation *old = generations->newest, *fresh = xalloc(sizeof(*fresh));
    struct projects *projects = NULL;

    fresh->config = &fresh->own_config;
    if (config_load(generations->first_config->path, &fresh->own_config, err) < 0 ||
        open_generation(generations, fresh, err) < 0 ||
        discover(generations, fresh, old->tools, err) < 0 ||
        !(projects = make_projects(generations, fresh, err))) {
        config_name_line(fresh->config, err);
        free_generation(fresh);
        return -1;
    }
    keep_scrubbing(generations->services, old, fresh);
    tools_watch(old->tools, NULL, NULL);
    tools_watch(fresh->tools, on_tools_grown, generations);
    make_newest(generations, fresh);
    projects_replace(generations->projects, projects);
    put_unapplied(needs_restart, generations->first_config->root, fresh->config->root);
    timer_start(generations->closer, 0);
    return 0;
}
