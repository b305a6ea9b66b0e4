/* Open failures by cause, one group's page, and dismissing it. */
#include "server/views/failures.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "web/access.h"
#include "web/form.h"
#include "web/overview/overview.h"
#include "web/pages.h"
#include "web/show.h"

#define GROUPS_PER_PAGE 50
#define RUNS_SHOWN 20

/* The page's parameters that select failures, whatever their cause. */
static struct html_value filters_of(const struct page *page)
{
    static const char *const others[] = {"cause", "cursor", NULL};

    return html_query(&page->request->query, others);
}

static int read_groups(struct page *page, int limit, struct buf *list, struct error *err)
{
    const struct query *given = &page->request->query;
    scoped_buf struct buf metadata = {0};
    struct view_query query = {.cause = query_get(given, "cause"),
                               .agent = query_get(given, "agent"),
                               .cursor = query_get(given, "cursor"),
                               .limit = limit};

    if (query_created(given, &query.created, err) < 0 || query_metadata(given, &metadata, err) < 0)
        return -1;
    query.body = json_of(&metadata);
    return access_view(page->db, &page->request->caller, view_failures, query, list, err);
}

static void write_times(struct html *out, struct json group)
{
    if (json_int(json_get(group, "count"), 0) > 1) {
        html(out, "First: ");
        show_time(out, json_get(group, "first_at"));
        html(out, " · latest: ");
    }
    show_time(out, json_get(group, "last_at"));
}

static void write_retry_link(struct page *page, struct json group, bool primary)
{
    if (page_may_write(page))
        html(&page->body, "<a class=\"button{}\" href=\"/retries/new?cause={}{}\">Retry…</a>",
             MARKUP_IF(primary, " primary"), json_get(group, "cause"), filters_of(page));
}

int write_failure_groups(struct page *page, int limit, struct buf *list, struct error *err)
{
    struct html *out = &page->body;

    if (read_groups(page, limit, list, err) < 0)
        return -1;
    struct json groups = json_get(json_of(list), "data");
    if (!json_count(groups)) {
        html(out, "<p class=\"card quiet\">{}</p>",
             page->request->query.count ? "No open failure matches." : "No failure is open.");
        return 0;
    }
    html(out, "<ol class=\"card rows groups\">");
    json_each (group, groups) {
        struct json cause = json_get(group, "cause");
        html(out, "<li><div class=\"state\"><span class=\"badge bad\">");
        show_count(out, json_int(json_get(group, "count"), 0), "run");
        html(out,
             "</span></div><div class=\"what\"><a class=\"title\" href=\"/failures?cause={}{}\">{}"
             "</a><p class=\"outcome\">",
             cause, filters_of(page), cause);
        write_times(out, group);
        html(out, "</p></div>");
        write_retry_link(page, group, false);
        html(out, "</li>\n");
    }
    html(out, "</ol>");
    return 0;
}

static void write_filters(struct page *page)
{
    const struct query *query = &page->request->query;
    struct html *out = &page->body;

    html(out,
         "<form class=\"filters\" action=\"/failures\" role=\"search\"><input type=\"search\" "
         "name=\"agent\" value=\"{}\" aria-label=\"Agent\" placeholder=\"Agent\">"
         "<input type=\"search\" name=\"created_after\" value=\"{}\" aria-label=\"Created after\" "
         "placeholder=\"After 2026-11-05T09:30:00Z\"><input type=\"search\" "
         "name=\"created_before\" value=\"{}\" aria-label=\"Created before\" "
         "placeholder=\"Before\"><button>Filter</button>",
         query_get(query, "agent"), query_get(query, "created_after"),
         query_get(query, "created_before"));
    if (write_kept_filters(page, FIELDS("agent", "created_after", "created_before", "cursor"),
                           true))
        html(out, "<a href=\"/failures\">Show all failures</a></p>");
    html(out, "</form>");
}

static int write_all_groups(struct page *page, struct error *err)
{
    scoped_buf struct buf list = {0};

    html(&page->body, "<h1>Failures</h1><p class=\"quiet\">Runs that failed or lost a write, by "
                      "first cause, until they are resolved or dismissed. "
                      "<a href=\"/retries\">Batches of retries</a></p>");
    write_filters(page);
    if (write_failure_groups(page, GROUPS_PER_PAGE, &list, err) < 0)
        return -1;
    struct json next = json_get(json_of(&list), "next_cursor");
    if (json_present(next))
        html(&page->body,
             "<p class=\"more\"><a class=\"button\" rel=\"next\" href=\"/failures?cursor={}{}\">"
             "Smaller groups</a></p>",
             next, filters_of(page));
    return 0;
}

static int write_runs(struct page *page, struct json ids, struct error *err)
{
    char id[ID_SIZE];
    int room = RUNS_SHOWN;

    html(&page->body, "<h2>{}</h2><ol class=\"card rows\">",
         json_count(ids) > RUNS_SHOWN ? "The latest runs" : "Runs");
    json_each (item, ids) {
        scoped_buf struct buf run = {0};
        if (room-- == 0)
            break;
        if (access_view(page->db, &page->request->caller, view_run,
                        (struct view_query){.run = json_copy(item, id, sizeof(id))}, &run, err) < 0)
            return -1;
        write_run_row(&page->body, json_of(&run));
    }
    html(&page->body, "</ol>");
    return 0;
}

/* `last_at` keeps it from dismissing a run that fails after the page was shown. */
static void write_dismissal_form(struct page *page, struct json group)
{
    struct html *out = &page->body;

    html(out,
         "<h2>Dismiss</h2><form class=\"card\" method=\"post\" action=\"/failures?cause={}{}\">"
         "<input type=\"hidden\" name=\"last_at\" value=\"{}\">",
         json_get(group, "cause"), filters_of(page), json_get(group, "last_at"));
    form_token(out, page);
    field_line(page, (struct field){"note", "Why do these need no retry?",
                                    "Each run keeps the note, with your name."});
    html(out, "<button>Dismiss ");
    show_count(out, json_int(json_get(group, "count"), 0), "run");
    html(out, "</button></form>");
}

static int write_group(struct page *page, const char *cause, struct error *err)
{
    struct html *out = &page->body;
    scoped_buf struct buf list = {0};

    if (read_groups(page, 1, &list, err) < 0)
        return -1;
    struct json group = json_at(json_get(json_of(&list), "data"), 0);
    html(out, "<div class=\"heading\"><div><p class=\"crumbs\"><a href=\"/failures\">Failures</a>"
              "</p>");
    if (!group.text) {
        html(out,
             "<h1>Nothing is open</h1></div></div><p class=\"card quiet\">No open failure has the "
             "cause <code>{}</code>.</p>",
             cause);
    } else {
        html(out, "<h1>{}</h1><p class=\"byline\"><span class=\"badge bad\">", cause);
        show_count(out, json_int(json_get(group, "count"), 0), "run");
        html(out, "</span> ");
        write_times(out, group);
        html(out, "</p>");
        if (write_kept_filters(page, FIELDS("cause", "cursor"), false))
            html(out, "<a href=\"/failures?cause={}\">Show the whole group</a></p>", cause);
        html(out, "</div><div class=\"actions\">");
        write_retry_link(page, group, true);
        html(out, "</div></div>");
        if (write_runs(page, json_get(group, "runs"), err) < 0)
            return -1;
    }
    html(out,
         "<p class=\"links\"><a href=\"/runs?cause={}{}\">Every run with this cause, resolved or "
         "not</a></p>",
         cause, filters_of(page));
    if (group.text && page_may_write(page))
        write_dismissal_form(page, group);
    return 0;
}

int failures_page(struct page *page, struct error *err)
{
    const char *cause = page_parameter(page, "cause");

    page->title = "Failures";
    page->section = "Overview";
    return cause ? write_group(page, cause, err) : write_all_groups(page, err);
}

int dismissal_read(struct page *page, struct error *err)
{
    const struct query *given = &page->request->query;
    scoped_buf struct buf metadata = {0};

    if (query_metadata(given, &metadata, err) < 0)
        return -1;
    json_open(&page->order, NULL, '{');
    json_open(&page->order, "filter", '{');
    for (const char *const *name = FIELDS("cause", "agent", "created_after", "created_before");
         *name; name++)
        json_put_str(&page->order, *name, query_get(given, *name));
    json_put(&page->order, "metadata", json_of(&metadata));
    json_close(&page->order, '}');
    json_put_str(&page->order, "note", form_value(page, "note"));
    form_put_text(page, &page->order, "last_at");
    json_close(&page->order, '}');
    return 0;
}

int dismissal_add(struct page *page, struct error *err)
{
    scoped_buf struct buf counts = {0};

    return access_view(page->db, &page->request->caller, dismissals_add,
                       (struct view_query){.body = json_of(&page->order)}, &counts, err);
}

void write_standing(struct page *page)
{
    struct json cause = json_get(page->run, "cause"), fork = json_get(page->run, "resolved_by");
    struct json dismissed = json_get(page->run, "dismissed");
    struct html *out = &page->body;

    if (!json_present(cause) && !json_present(fork))
        return;
    html(out, "<p class=\"notice{}{}\">", MARKUP_IF(json_present(fork), " good"),
         MARKUP_IF(!json_present(fork) && !json_present(dismissed), " warn"));
    if (json_present(cause))
        html(out, "{}: <a href=\"/failures?cause={}\">{}</a>. ",
             page->status == RUN_SUCCEEDED ? "A write went wrong" : "First cause", cause, cause);
    if (json_present(fork)) {
        html(out, "Resolved by ");
        show_run_link(out, fork);
        html(out, ". ");
    }
    if (json_present(dismissed))
        html(out, "Dismissed by {}: {}", json_get(dismissed, "author"),
             json_get(dismissed, "note"));
    html(out, "</p>");
}
