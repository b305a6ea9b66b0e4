#include "server/request/projects.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/policy/rules/rules.h"

#include <stdio.h>
#include <string.h>

#define USUAL_REQUESTS_PER_MINUTE 600000
#define USUAL_QUEUED_RUNS 1000000
#define USUAL_UNFINISHED_RUNS 5000000
#define MAX_LIMIT 1000000000
#define ALPHANUMERIC "abcdefghijklmnopqrstuvwxyz0123456789"

/* Kept to the end, as other threads may be reading it. A server adds one at most. */
struct own_tools {
    struct toolset set;
    struct buf tools, servers, addresses;
    struct own_tools *older;
};

struct project {
    struct project *next;
    struct catalog catalog;
    struct buf models, secrets, corpora;
    struct json tool_names; /* Absent for all. */
    struct own_tools *tools;
};

struct projects {
    struct project *all;
    struct map by_name;
    const struct catalog *removed;
    struct projects *replaced;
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

/* Returns whether `offered` has a member of that name. */
static bool keep_member(struct buf *kept, struct map *seen, struct json offered, struct json item)
{
    scoped_free char *name = json_strdup(item);
    struct json member = json_get(offered, name);

    if (member.text && map_count_up(seen, name) == 1)
        json_put(kept, name, member);
    return member.text != NULL;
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
        if (!keep_member(kept, &seen, *offered, item))
            return error_field(err, "invalid_field", path, key,
                               "\"%.100s\" is not among the server's %s", name, key);
    }
    json_close(kept, '}');
    *offered = json_of(kept);
    return 0;
}

/* The tools of an MCP server that is down are not known, so until it is up any name will do. */
static int check_tool_names(const struct project *project, const struct toolset *whole,
                            struct error *err)
{
    scoped_free char *path = xprintf("projects.%s", project->catalog.project);

    json_each_member (name, server, whole->servers)
        if (json_present(json_get(server, "error")))
            return 0;
    json_each (item, project->tool_names) {
        scoped_free char *name = json_strdup(item);
        if (!json_get(whole->tools, name).text && !json_get(whole->servers, name).text)
            return error_field(err, "invalid_field", path, "tools",
                               "\"%.100s\" is not among the server's tools", name);
    }
    return 0;
}

/* An API's or an MCP server's name grants all of its tools. */
static void keep_named_tools(struct own_tools *own, struct json names, const struct toolset *whole)
{
    scoped_map struct map tools = {0};
    scoped_map struct map servers = {0};
    scoped_tools_by_name struct map by_name = tools_by_name(whole->tools);

    json_each (item, names) {
        if (keep_member(&own->tools, &tools, whole->tools, item) ||
            !keep_member(&own->servers, &servers, whole->servers, item))
            continue;
        scoped_free char *name = json_strdup(item);
        struct json members = json_get(json_get(whole->servers, name), "tools");
        json_each (member, members) {
            scoped_free char *tool_name = json_strdup(member);
            const struct json *tool = map_get(&by_name, tool_name);
            if (tool && map_count_up(&tools, tool_name) == 1)
                json_put(&own->tools, tool_name, *tool);
        }
    }
}

static void grant_tools(struct project *project, const struct toolset *whole)
{
    struct own_tools *own = xalloc(sizeof(*own));

    json_open(&own->tools, NULL, '{');
    json_open(&own->servers, NULL, '{');
    if (project->tool_names.text) {
        keep_named_tools(own, project->tool_names, whole);
    } else {
        json_splice(&own->tools, whole->tools);
        json_splice(&own->servers, whole->servers);
    }
    json_close(&own->tools, '}');
    json_close(&own->servers, '}');
    own->set.tools = json_of(&own->tools);
    own->set.servers = json_of(&own->servers);
    /* All of them: a rule holds for a tool's address even where the tool is not granted. */
    json_put_optional(&own->addresses, NULL, whole->addresses);
    own->set.addresses = json_of(&own->addresses);
    own->older = project->tools;
    project->tools = own;
    if (own->older)
        own->older->set.newer = &own->set;
}

static int configure(struct project *project, struct json settings, const struct toolset *whole,
                     struct error *err)
{
    struct catalog *own = &project->catalog;
    struct project_limits *limits = &own->limits;
    scoped_free char *path = xprintf("projects.%s", own->project);
    bool all = strcmp(own->project, DEFAULT_PROJECT) == 0;

    *limits = (struct project_limits){USUAL_REQUESTS_PER_MINUTE, USUAL_QUEUED_RUNS, MAX_LIMIT,
                                      USUAL_UNFINISHED_RUNS};
    own->granted_runtimes = all ? (struct json){0} : JSON_LITERAL("[]");
    project->tool_names = all ? (struct json){0} : JSON_LITERAL("[]");
    if (fields_check(settings, path,
                     FIELDS("models", "tools", "secrets", "corpora", "runtimes", "rules",
                            "requests_per_minute", "max_queued_runs", "max_active_runs",
                            "max_unfinished_runs"),
                     err) < 0 ||
        narrow(settings, path, "models", all, &own->models, &project->models, err) < 0 ||
        read_names(settings, path, "tools", &project->tool_names, err) < 0 ||
        check_tool_names(project, whole, err) < 0 || rules_check(settings, path, err) < 0 ||
        field_get(settings, path, "rules", JSON_ARRAY, &own->project_rules, err) < 0 ||
        rules_check_names(own->project_rules, path, whole, (struct json){0}, err) < 0 ||
        narrow(settings, path, "secrets", all, &own->secrets, &project->secrets, err) < 0 ||
        narrow(settings, path, "corpora", all, &own->corpora, &project->corpora, err) < 0 ||
        read_names(settings, path, "runtimes", &own->granted_runtimes, err) < 0 ||
        field_int(settings, path, "requests_per_minute", 1, MAX_LIMIT, &limits->requests_per_minute,
                  err) < 0 ||
        field_int(settings, path, "max_unfinished_runs", 1, MAX_LIMIT, &limits->max_unfinished_runs,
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
    struct project *project = xnew(struct project, projects->all, *whole);

    projects->all = project;
    snprintf(project->catalog.project, NAME_SIZE, "%s", name);
    if (*name)
        map_put(&projects->by_name, name, &project->catalog);
    else
        projects->removed = &project->catalog;
    if (configure(project, settings, whole->first_tools, err) < 0)
        return -1;
    grant_tools(project, whole->first_tools);
    project->catalog.first_tools = &project->tools->set;
    return 0;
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

    if (rules_check_names(whole->rules, "", whole->first_tools, (struct json){0}, err) == 0 &&
        add_all(projects, section, whole, err) == 0)
        return projects;
    projects_free(projects);
    return NULL;
}

void projects_offer_tools(struct projects *projects, const struct toolset *whole)
{
    struct error err;

    for (struct project *project = projects->all; project; project = project->next) {
        const struct catalog *own = &project->catalog;
        scoped_free char *path = xprintf("projects.%s", own->project);
        if (check_tool_names(project, whole, &err) < 0 ||
            rules_check_names(own->project_rules, path, whole, (struct json){0}, &err) < 0 ||
            (own == projects->removed &&
             rules_check_names(own->rules, "", whole, (struct json){0}, &err) < 0))
            log_warn(NULL, "%s", err.message);
        grant_tools(project, whole);
    }
}

void projects_replace(struct projects *projects, struct projects *fresh)
{
    const struct projects old = *projects;

    /* Nothing of the old ones can be freed, so a reload that leaves the tools alone shares them. */
    for (struct project *project = fresh->all; project; project = project->next) {
        struct own_tools *own = project->tools;
        struct json before =
            catalog_toolset(projects_catalog(projects, project->catalog.project))->tools;
        if (json_same(before, own->set.tools)) {
            own->set.tools = before;
            buf_free(&own->tools);
        }
    }
    *projects = *fresh;
    *fresh = old;
    projects->replaced = fresh;
}

static void free_tools(struct own_tools *own)
{
    for (struct own_tools *older; own; own = older) {
        older = own->older;
        buf_free(&own->tools);
        buf_free(&own->servers);
        buf_free(&own->addresses);
        free(own);
    }
}

static void free_projects(struct projects *projects)
{
    for (struct project *project = projects->all, *next; project; project = next) {
        next = project->next;
        buf_free(&project->models);
        free_tools(project->tools);
        buf_free(&project->secrets);
        buf_free(&project->corpora);
        free(project);
    }
    map_free(&projects->by_name);
    free(projects);
}

void projects_free(struct projects *projects)
{
    for (struct projects *replaced; projects; projects = replaced) {
        replaced = projects->replaced;
        free_projects(projects);
    }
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

void projects_list(const struct projects *projects, struct buf *names)
{
    for (const struct project *project = projects->all; project; project = project->next)
        if (*project->catalog.project)
            buf_printf(names, "%s%s", names->len ? " " : "", project->catalog.project);
}
