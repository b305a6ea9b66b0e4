/* GET /v1/runs. */
#include "api/handlers.h"

#include "api/reply.h"
#include "base/clock.h"
#include "base/json/write.h"
#include "server/views/page.h"
#include "storage/tables/runs.h"

#include <stdio.h>
#include <string.h>

#define MAX_METADATA_FILTERS 16
#define METADATA "metadata."

static int read_time(const struct query *query, const char *name, int64_t *out, struct error *err)
{
    const char *text = query_get(query, name);

    if (!text || clock_parse(text, out))
        return 0;
    return error_field(err, "invalid_parameter", NULL, name,
                       "expected a time such as 2026-11-05T09:30:00Z; write a + as %%2B");
}

static int read_metadata(const struct query *query, struct buf *out, struct error *err)
{
    int count = 0;

    json_open(out, NULL, '{');
    for (size_t i = 0; i < query->count; i++) {
        const struct query_item *item = &query->items[i];
        if (strncmp(item->name, METADATA, strlen(METADATA)) != 0)
            continue;
        if (++count > MAX_METADATA_FILTERS)
            return error_field(err, "invalid_parameter", NULL, item->name,
                               "a list takes at most %d metadata filters", MAX_METADATA_FILTERS);
        json_put_str(out, item->name + strlen(METADATA), item->value);
    }
    json_close(out, '}');
    return 0;
}

static int list_with_project(void *arg, const struct run_row *row, struct error *err)
{
    struct list_page *page = arg;

    if (!page_takes(page, PAGE_BYTES))
        return 1;
    snprintf(page->last, sizeof(page->last), "%s", row->id);
    json_open(page->out, NULL, '{');
    json_put_str(page->out, "project", row->project);
    json_splice(page->out, row->head);
    json_splice(page->out, row->state);
    json_close(page->out, '}');
    return 0;
}

static int view_all_projects(struct db *db, const struct view_query *query, struct buf *out,
                             struct error *err)
{
    const struct run_filter filter = {.before = query->cursor};

    if (query->cursor && !id_valid("run", query->cursor))
        return page_bad_cursor(err);
    struct list_page page = page_begin(out, query, 100);
    return runs_list(db, &filter, list_with_project, &page, err) < 0 ? -1 : page_end(&page);
}

int runs_index(struct request *request, void *api, struct error *err)
{
    const struct query *given = &request->query;
    struct time_span created = {INT64_MIN, INT64_MAX};
    scoped_buf struct buf metadata = {0};
    struct view_query query = {.status = query_get(given, "status"),
                               .kind = query_get(given, "kind"),
                               .family = query_get(given, "family"),
                               .search = query_get(given, "search"),
                               .agent = query_get(given, "agent"),
                               .cursor = query_get(given, "cursor")};

    if (view_read_limit(request, &query, err) < 0 ||
        read_time(given, "created_after", &created.after, err) < 0 ||
        read_time(given, "created_before", &created.before, err) < 0 ||
        read_metadata(given, &metadata, err) < 0)
        return -1;
    if (request->all_projects && given->count > 1U + (query.limit != 0) + (query.cursor != NULL))
        return error_field(err, "invalid_parameter", NULL, "all_projects", "goes with no filter");
    query.created = created;
    query.created.set = true;
    query.body = json_of(&metadata);
    view_reply(api, request, request->all_projects ? view_all_projects : view_runs, &query);
    return 0;
}
