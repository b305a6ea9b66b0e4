/* The routes that select runs: their list, and the failures among them. */
#include "api/handlers.h"

#include "api/reply.h"
#include "base/json/write.h"
#include "server/views/failures.h"
#include "server/views/page.h"
#include "server/views/run_state.h"
#include "storage/tables/runs.h"

#include <stdio.h>

struct listing {
    struct db *db;
    struct list_page page;
};

static int list_with_project(void *arg, const struct run_row *row, struct error *err)
{
    struct listing *listing = arg;
    struct list_page *page = &listing->page;

    if (!page_takes(page, PAGE_BYTES))
        return 1;
    snprintf(page->last, sizeof(page->last), "%s", row->id);
    json_open(page->out, NULL, '{');
    json_put_str(page->out, "project", row->project);
    json_splice(page->out, row->head);
    int status = run_state_put(listing->db, row, page->out, err);
    json_close(page->out, '}');
    return status;
}

static int view_all_projects(struct db *db, const struct view_query *query, struct buf *out,
                             struct error *err)
{
    const struct run_filter filter = {.before = query->cursor};

    if (query->cursor && !id_valid("run", query->cursor))
        return page_bad_cursor(err);
    struct listing listing = {db, page_begin(out, query, 100)};
    return runs_list(db, &filter, list_with_project, &listing, err) < 0 ? -1
                                                                        : page_end(&listing.page);
}

/* `query` borrows `metadata`. The route's table says which parameters may be there. */
static int read_filters(const struct request *request, struct view_query *query,
                        struct buf *metadata, struct error *err)
{
    const struct query *given = &request->query;

    *query = (struct view_query){.status = query_get(given, "status"),
                                 .waiting_for = query_get(given, "waiting_for"),
                                 .kind = query_get(given, "kind"),
                                 .family = query_get(given, "family"),
                                 .search = query_get(given, "search"),
                                 .agent = query_get(given, "agent"),
                                 .cause = query_get(given, "cause"),
                                 .tool = query_get(given, "tool"),
                                 .write_outcome = query_get(given, "write_outcome"),
                                 .cursor = query_get(given, "cursor")};
    if (view_read_limit(request, query, err) < 0 ||
        query_created(given, &query->created, err) < 0 || query_metadata(given, metadata, err) < 0)
        return -1;
    query->body = json_of(metadata);
    return 0;
}

int runs_index(struct request *request, void *api, struct error *err)
{
    const struct query *given = &request->query;
    scoped_buf struct buf metadata = {0};
    struct view_query query;

    if (read_filters(request, &query, &metadata, err) < 0)
        return -1;
    if (request->all_projects && given->count > 1U + (query.limit != 0) + (query.cursor != NULL))
        return error_field(err, "invalid_parameter", NULL, "all_projects", "goes with no filter");
    view_reply(api, request, request->all_projects ? view_all_projects : view_runs, &query);
    return 0;
}

int failures_index(struct request *request, void *api, struct error *err)
{
    scoped_buf struct buf metadata = {0};
    struct view_query query;

    if (read_filters(request, &query, &metadata, err) < 0)
        return -1;
    view_reply(api, request, view_failures, &query);
    return 0;
}

int dismissals_create(struct request *request, void *api, struct error *err)
{
    struct view_query query = {0};

    if (request_json(request, &query.body, err) < 0)
        return -1;
    change_reply(api, request, dismissals_add, &query, 200);
    return 0;
}
