#include "server/views/agents.h"

#include "base/clock.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/request/agent_spec.h"
#include "server/request/stored_agents.h"
#include "server/views/page.h"

#include <stdio.h>
#include <string.h>

#define MAX_NAME (ID_SIZE - 1) /* A name is also a cursor. */
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

static int put_row(void *out, const struct agent_row *row)
{
    json_open(out, NULL, '{');
    json_put_str(out, "name", row->name);
    json_put_int(out, "version", row->version);
    json_put_str(out, "author", row->author);
    json_put_time(out, "created_at", row->at);
    json_put(out, "agent", row->definition);
    json_close(out, '}');
    return 0;
}

int view_agent(struct db *db, const struct view_query *query, struct buf *out, struct error *err)
{
    return stored_agent_find(db, query->project, query->run, put_row, out, err);
}

static int list_row(void *arg, const struct agent_row *row)
{
    struct list_page *page = arg;

    if (!page_takes(page, PAGE_BYTES))
        return 1;
    snprintf(page->last, sizeof(page->last), "%s", row->name);
    return put_row(page->out, row);
}

int view_agents(struct db *db, const struct view_query *query, struct buf *out, struct error *err)
{
    struct list_page page = page_begin(out, query, 100);

    return agents_list(db, query->project, query->cursor, list_row, &page, err) < 0
               ? -1
               : page_end(&page);
}

int stored_agent_check(struct db *db, const struct view_query *query, struct buf *out,
                       struct error *err)
{
    /* What view_agent() gives can be put back as it is, here or on another server. */
    struct json agent =
        json_get(query->body, "agent").text ? json_get(query->body, "agent") : query->body;
    const char *name = query->run;
    scoped_agent_spec struct agent_spec spec = {0};
    scoped_buf struct buf expanded = {0};

    if (strlen(name) > MAX_NAME || name[strspn(name, NAME_CHARACTERS)])
        return error_field(err, "invalid_parameter", "", "name",
                           "expected at most %d letters, digits, _, - and .", MAX_NAME);
    if (agent.text != query->body.text &&
        fields_check(query->body, "", FIELDS("name", "version", "author", "created_at", "agent"),
                     err) < 0)
        return -1;
    if (stored_agents_expand(db, query->project, agent, &expanded, err) < 0 ||
        agent_spec_resolve(json_of(&expanded), false, query->catalog, &spec, err) < 0 ||
        agent_spec_check_bound_names(json_of(&expanded), query->catalog, err) < 0)
        return -1;
    scoped_buf struct buf members = {0};
    json_put_except(&members, NULL, json_of(&expanded), FIELDS("name", "version"));
    json_minify(out, json_of(&members));
    return 0;
}

int stored_agent_put(struct db *db, const struct view_query *query, struct buf *out,
                     struct error *err)
{
    if (agents_put(db, query->project,
                   &(struct agent_row){query->run, 0, query->author, clock_unix_ms(), query->body},
                   err) < 0)
        return -1;
    return view_agent(db, query, out, err);
}

int stored_agent_delete(struct db *db, const struct view_query *query, struct buf *out,
                        struct error *err)
{
    return agents_get(db, query->project, query->run, 0, put_row, out, err) < 0
               ? -1
               : agents_delete(db, query->project, query->run, err);
}
