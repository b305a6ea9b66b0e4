#include "server/engine/projects.h"

#include "base/fields.h"
#include "base/json_write.h"
#include "base/map.h"
#include "base/mem.h"

#include <stdio.h>
#include <string.h>

#define USUAL_REQUESTS_PER_MINUTE 600000
#define USUAL_QUEUED_RUNS 1000000
#define MAX_LIMIT 1000000000
#define ALPHANUMERIC "abcdefghijklmnopqrstuvwxyz0123456789"

struct project {
    struct project *next;
    struct catalog catalog;
    struct buf models, tools, mcp_servers, secrets, corpora;
};

struct projects {
    struct project *all;
    struct map by_name;
    const struct catalog *removed;
};

/* As long as an id at most, since a name is also a cursor. */
bool is_plain_name(const char *name)
{
    return strspn(name, ALPHANUMERIC) && !name[strspn(name, ALPHANUMERIC "_-.@")] &&
           strlen(name) < ID_SIZE;
}

static int read_names(struct json settings, const char *path, const char *key, struct json *names,
                      struct error *err)
{
    if (field_get(settings, path, key, JSON_ARRAY, names, err) < 0)
        return -1;
    json_each (name, *names)
        if (json_type(name) != JSON_STRING)
            return error_field(err, "invalid_field", path, key, "expected an array of names");
    return 0;
}

/* Narrows `offered` to the members that the project's list `key` names. */
static int narrow(struct json settings, const char *path, const char *key, bool all_by_default,
                  struct json *offered, struct buf *kept, struct error *err)
{
    scoped_map struct map seen = {0};
    struct json names = {0};

    if (read_names(settings, path, key, &names, err) < 0)
        return -1;
    if (!names.text && all_by_default)
        return 0;
    json_open(kept, NULL, '{');
    json_each (item, names) {
        scoped_free char *name = json_strdup(item);
        struct json member = json_get(*offered, name);
        if (!member.text)
            return error_field(err, "invalid_field", path, key,
                               "\"%.100s\" is not among the server's %s", name, key);
        if (map_count_up(&seen, name) == 1)
            json_put(kept, name, member);
    }
    json_close(kept, '}');
    *offered = json_of(kept);
    return 0;
}

static bool a_server_failed(const struct catalog *catalog)
{
    json_each_member (name, server, catalog->mcp_servers)
        if (json_present(json_get(server, "error")))
            return true;
    return false;
}

/* An MCP server's name grants all of its tools. The tools of one that failed are not known, and
 * must not keep the server from starting. */
static int narrow_tools(struct project *project, struct json settings, const char *path,
                        bool all_by_default, struct error *err)
{
    struct catalog *own = &project->catalog;
    scoped_map struct map seen = {0};
    scoped_buf struct buf expanded = {0};
    struct json names = {0};

    if (read_names(settings, path, "tools", &names, err) < 0)
        return -1;
    if (!names.text && all_by_default)
        return 0;
    json_open(&project->mcp_servers, NULL, '{');
    json_open(&expanded, NULL, '{');
    json_open(&expanded, "tools", '[');
    json_each (item, names) {
        scoped_free char *name = json_strdup(item);
        struct json server = json_get(own->mcp_servers, name);
        if (json_get(own->tools, name).text || (!server.text && !a_server_failed(own))) {
            json_put(&expanded, NULL, item);
        } else if (server.text && map_count_up(&seen, name) == 1) {
            json_put(&project->mcp_servers, name, server);
            json_each (tool, json_get(server, "tools"))
                json_put(&expanded, NULL, tool);
        }
    }
    json_close(&expanded, ']');
    json_close(&expanded, '}');
    json_close(&project->mcp_servers, '}');
    own->mcp_servers = json_of(&project->mcp_servers);
    return narrow(json_of(&expanded), path, "tools", false, &own->tools, &project->tools, err);
}

static int configure(struct project *project, struct json settings, struct error *err)
{
    struct catalog *own = &project->catalog;
    struct project_limits *limits = &own->limits;
    scoped_free char *path = xprintf("projects.%s", own->project);
    bool all = strcmp(own->project, DEFAULT_PROJECT) == 0;

    *limits = (struct project_limits){USUAL_REQUESTS_PER_MINUTE, USUAL_QUEUED_RUNS, MAX_LIMIT};
    own->granted_runtimes = all ? (struct json){0} : JSON_LITERAL("[]");
    if (fields_check(settings, path,
                     FIELDS("models", "tools", "secrets", "corpora", "runtimes",
                            "requests_per_minute", "max_queued_runs", "max_active_runs"),
                     err) < 0 ||
        narrow(settings, path, "models", all, &own->models, &project->models, err) < 0 ||
        narrow_tools(project, settings, path, all, err) < 0 ||
        narrow(settings, path, "secrets", all, &own->secrets, &project->secrets, err) < 0 ||
        narrow(settings, path, "corpora", all, &own->corpora, &project->corpora, err) < 0 ||
        read_names(settings, path, "runtimes", &own->granted_runtimes, err) < 0 ||
        field_int(settings, path, "requests_per_minute", 1, MAX_LIMIT, &limits->requests_per_minute,
                  err) < 0 ||
        field_int(settings, path, "max_queued_runs", 1, MAX_LIMIT, &limits->max_queued_runs, err) <
            0)
        return -1;
    return field_int(settings, path, "max_active_runs", 1, MAX_LIMIT, &limits->max_active_runs,
                     err);
}

static int add(struct projects *projects, const char *name, struct json settings,
               const struct catalog *whole, struct error *err)
{
    struct project *project = xalloc(sizeof(*project));

    *project = (struct project){projects->all, *whole};
    projects->all = project;
    snprintf(project->catalog.project, NAME_SIZE, "%s", name);
    if (*name)
        map_put(&projects->by_name, name, &project->catalog);
    else
        projects->removed = &project->catalog;
    return configure(project, settings, err);
}

static int add_all(struct projects *projects, struct json section, const struct catalog *whole,
                   struct error *err)
{
    json_each_member (key, settings, section) {
        scoped_free char *name = json_strdup(key);
        if (!is_plain_name(name))
            return error_field(err, "invalid_field", "projects", name, PLAIN_NAME_RULE);
        if (projects_find(projects, name))
            return error_field(err, "duplicate_field", "projects", name, "appears twice");
        if (add(projects, name, settings, whole, err) < 0)
            return -1;
    }
    if (!projects_find(projects, DEFAULT_PROJECT) &&
        add(projects, DEFAULT_PROJECT, (struct json){0}, whole, err) < 0)
        return -1;
    return add(projects, "", (struct json){0}, whole, err);
}

struct projects *projects_new(struct json section, const struct catalog *whole, struct error *err)
{
    struct projects *projects = xalloc(sizeof(*projects));

    if (add_all(projects, section, whole, err) == 0)
        return projects;
    projects_free(projects);
    return NULL;
}

void projects_free(struct projects *projects)
{
    if (!projects)
        return;
    for (struct project *project = projects->all, *next; project; project = next) {
        next = project->next;
        buf_free(&project->models);
        buf_free(&project->tools);
        buf_free(&project->mcp_servers);
        buf_free(&project->secrets);
        buf_free(&project->corpora);
        free(project);
    }
    map_free(&projects->by_name);
    free(projects);
}

const struct catalog *projects_find(const struct projects *projects, const char *name)
{
    return map_get(&projects->by_name, name);
}

const struct catalog *projects_catalog(const struct projects *projects, const char *name)
{
    const struct catalog *catalog = projects_find(projects, name);

    return catalog ? catalog : projects->removed;
}

bool catalog_has_runtime(const struct catalog *catalog, const char *name)
{
    json_each (granted, catalog->granted_runtimes)
        if (json_is(granted, name))
            return true;
    return !catalog->granted_runtimes.text || strcmp(name, "default") == 0;
}
