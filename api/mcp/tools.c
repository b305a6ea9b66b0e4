#include "api/mcp/tools.h"

#include "api/mcp/arguments.h"
#include "base/embedded.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/agent/prompt.h"
#include "server/request/agent_spec.h"
#include "server/request/stored_agents.h"

#include <stdio.h>
#include <string.h>

#define AGENTS_PER_PAGE 200

static struct json fixed(const char *key)
{
    const char *text = embedded_text("api/mcp/tools.json");

    return json_get((struct json){text, strlen(text)}, key);
}

struct json mcp_instructions(void)
{
    return fixed("instructions");
}

/* An API may have thousands of tools, so it is named in their place. */
static void put_every_tool(struct buf *out, const struct toolset *offered)
{
    scoped_tools_by_name struct map granted = tools_by_name(offered->tools);
    scoped_map struct map covered = {0};

    json_open(out, "tools", '[');
    json_each_member (key, server, offered->servers) {
        scoped_free char *name = json_strdup(key);
        struct json members = json_get(server, "tools");
        bool is_whole = !json_present(json_get(server, "error")) && !map_get(&granted, name) &&
                        json_at(members, 0).text;
        json_each (member, members) {
            scoped_free char *tool = json_strdup(member);
            is_whole = is_whole && map_get(&granted, tool);
        }
        if (!is_whole)
            continue;
        json_put(out, NULL, key);
        json_each (member, members) {
            scoped_free char *tool = json_strdup(member);
            map_put(&covered, tool, out);
        }
    }
    json_each_member (key, unused, offered->tools) {
        scoped_free char *name = json_strdup(key);
        if (!map_get(&covered, name))
            json_put(out, NULL, key);
    }
    json_close(out, ']');
}

void mcp_put_python_agent(struct buf *out, const char *key, const char *name,
                          const struct catalog *catalog)
{
    if (name) {
        json_put_str(out, key, name);
        return;
    }
    json_open(out, key, '{');
    put_every_tool(out, catalog_toolset(catalog));
    json_close(out, '}');
}

static int put_python(struct db *db, const struct view_query *query, struct buf *out,
                      struct error *err)
{
    scoped_buf struct buf named = {0}, agent = {0}, description = {0};
    scoped_agent_spec struct agent_spec spec = {0};

    mcp_put_python_agent(&named, NULL, query->agent, query->catalog);
    if (stored_agents_expand(db, query->project, json_of(&named), &agent, err) < 0 ||
        agent_spec_resolve(json_of(&agent), false, query->catalog, &spec, err) < 0)
        return -1;
    json_decode(json_get(fixed("run_python"), "description"), &description);
    prompt_sandbox(&description, json_of(&spec.agent), json_of(&spec.tools),
                   json_of(&spec.runtime));
    json_open(out, NULL, '{');
    json_put_str(out, "name", "run_python");
    json_put_buf(out, "description", &description);
    json_put(out, "inputSchema", json_get(fixed("run_python"), "inputSchema"));
    json_close(out, '}');
    return 0;
}

struct agent_page {
    struct buf *out;
    struct json schema;
    int count;
    char last[NAME_SIZE];
};

static int put_agent(void *arg, const struct agent_row *row)
{
    struct agent_page *page = arg;
    scoped_free char *name = xprintf(MCP_AGENT_PREFIX "%s", row->name);
    scoped_buf struct buf description = {0};

    if (++page->count > AGENTS_PER_PAGE)
        return 1;
    snprintf(page->last, NAME_SIZE, "%s", row->name);
    json_decode(json_get(row->definition, "description"), &description);
    if (!description.len)
        buf_printf(&description, "Gives a task to the agent %s, and returns its answer.",
                   row->name);
    json_open(page->out, NULL, '{');
    json_put_str(page->out, "name", name);
    json_put_buf(page->out, "description", &description);
    json_put(page->out, "inputSchema", page->schema);
    json_close(page->out, '}');
    return 0;
}

int mcp_put_tools(struct db *db, const struct view_query *query, struct buf *out, struct error *err)
{
    scoped_buf struct buf tools = {0}, line = {0};
    struct agent_page page = {&tools, json_get(fixed("agent"), "inputSchema")};
    struct json others = fixed("others");

    json_open(&tools, NULL, '[');
    if (!query->cursor) {
        if (put_python(db, query, &tools, err) < 0)
            return -1;
        json_each (tool, others)
            json_put(&tools, NULL, tool);
    }
    if (agents_list(db, query->project, query->cursor, put_agent, &page, err) < 0)
        return -1;
    json_close(&tools, ']');
    json_minify(&line, json_of(&tools));
    json_put(out, "tools", json_of(&line));
    if (page.count > AGENTS_PER_PAGE)
        json_put_str(out, "nextCursor", page.last);
    return 0;
}
