/* The list of runs. */
#include "base/json/fields.h"
#include "web/access.h"
#include "web/form.h"
#include "web/pages.h"
#include "web/show.h"

#define TITLE_BYTES 160
#define OUTCOME_BYTES 200

static void write_waiting(struct html *out, struct json waiting)
{
    struct json target = json_get(waiting, "target");

    if (waits_for_caller(waiting)) {
        html(out, "Waiting for the program that started it");
        return;
    }
    if (wait_need_of(json_get(waiting, "reason")) != NEEDS_DECISION) {
        show_excerpt(out, json_get(waiting, "message"), OUTCOME_BYTES);
        return;
    }
    if (json_get(waiting, "question").text) {
        show_excerpt(out, json_get(waiting, "question"), OUTCOME_BYTES);
        return;
    }
    struct json subject = json_is(json_get(waiting, "cause"), "other_unknown")
                              ? json_get(waiting, "earlier")
                              : waiting;
    if (json_is(json_get(waiting, "reason"), "effect_in_doubt"))
        html(out, "Did this take place? <code>{} ", target);
    else if (json_present(target))
        html(out, "Approve <code>{} ", target);
    else
        html(out, "Approve step {}: <code>", json_get(waiting, "step"));
    show_excerpt(out, json_get(subject, json_present(target) ? "arguments" : "code"),
                 OUTCOME_BYTES);
    html(out, "</code>");
}

static void write_outcome(struct html *out, struct json run)
{
    struct json waiting = json_get(run, "waiting"), error = json_get(run, "error");

    html(out, "<p class=\"outcome\">");
    if (json_present(waiting))
        write_waiting(out, waiting);
    else if (!json_present(error) && json_present(json_get(run, "cause")))
        html(out, "A write went wrong: {}", json_get(run, "cause"));
    else if (!show_holdup(out, run))
        show_excerpt(out,
                     json_present(error) ? json_get(error, "message") : json_get(run, "answer"),
                     OUTCOME_BYTES);
    html(out, "</p>");
}

void write_run_row(struct html *out, struct json run)
{
    struct json id = json_get(run, "id"), kind = json_get(run, "kind");
    struct json verdict = json_get(json_get(run, "replay"), "verdict");
    struct json expiry = json_get(json_get(run, "waiting"), "expires_at");
    bool is_asleep = json_is(json_get(json_get(run, "waiting"), "reason"), "sleep");

    html(out, "<li><div class=\"state\">");
    show_status(out, json_get(run, "status"));
    html(out, "</div><div class=\"what\"><a class=\"title\" href=\"/runs/{}\">", id);
    show_run_title(out, run, TITLE_BYTES);
    html(out, "</a> ");
    if (!json_is(kind, "run"))
        html(out, "<span class=\"badge plain\">{}</span> ", kind);
    if (json_present(verdict))
        show_status(out, verdict);
    if (json_present(json_get(run, "resolved_by")))
        html(out, "<span class=\"badge good\">resolved</span>");
    else if (json_present(json_get(run, "dismissed")))
        html(out, "<span class=\"badge\">dismissed</span>");
    write_outcome(out, run);
    html(out, "</div><div class=\"when\"><span>{}",
         json_present(expiry) ? is_asleep ? "wakes " : "expires " : "");
    show_time(out, json_present(expiry) ? expiry : json_get(run, "created_at"));
    html(out, "</span> <span>");
    show_count(out, json_int(json_get(run, "step_count"), 0), "step");
    html(out, " · ");
    show_run_link(out, id);
    html(out, "</span></div></li>\n");
}

/* Leaves the view in `list`. */
static int write_list(struct page *page, struct view_query query, const char *if_empty,
                      struct buf *list, struct error *err)
{
    query.cursor = page_parameter(page, "cursor");
    if (access_view(page->db, &page->request->caller, view_runs, query, list, err) < 0)
        return -1;
    struct json runs = json_get(json_of(list), "data");
    if (!json_at(runs, 0).text) {
        html(&page->body, "<p class=\"card empty\">{}</p>", if_empty);
        return 0;
    }
    html(&page->body, "<ol class=\"card rows\">");
    json_each (run, runs)
        write_run_row(&page->body, run);
    html(&page->body, "</ol>");
    return 0;
}

bool write_kept_filters(struct page *page, const char *const *except, bool in_form)
{
    const struct query *query = &page->request->query;
    bool any = false;

    for (size_t i = 0; i < query->count; i++) {
        const struct query_item *item = &query->items[i];
        if (query_item_among(item, except))
            continue;
        html(&page->body, "{}{} <code class=\"chip\">{}</code> ",
             MARKUP_IF(!any, "<p class=\"quiet\">Only with "), item->name, item->value);
        if (in_form)
            html(&page->body, "<input type=\"hidden\" name=\"{}\" value=\"{}\">", item->name,
                 item->value);
        any = true;
    }
    return any;
}

static void write_filters(struct page *page, const struct view_query *query)
{
    struct html *out = &page->body;

    html(out,
         "<form class=\"filters\" action=\"/runs\" role=\"search\"><input type=\"search\" "
         "name=\"search\" value=\"{}\" aria-label=\"Search\" placeholder=\"Search the runs\">"
         "<select name=\"status\" aria-label=\"Status\">",
         query->search);
    field_options(out,
                  FIELDS("", "Any status", "queued", "Queued", "running", "Running", "waiting",
                         "Waiting", "succeeded", "Succeeded", "failed", "Failed", "cancelled",
                         "Cancelled"),
                  query->status);
    html(out, "</select><select name=\"kind\" aria-label=\"Kind\">");
    field_options(out,
                  FIELDS("", "Any kind", "run", "First runs", "fork", "Forks", "replay", "Replays",
                         "follow_up", "Follow-ups", "child", "Sub-agents"),
                  query->kind);
    html(out, "</select><button>Search</button>");
    if (write_kept_filters(page, FIELDS("search", "status", "kind", "cursor"), true))
        html(out, "<a href=\"/runs\">Show all runs</a></p>");
    html(out, "</form>");
}

int runs_page(struct page *page, struct error *err)
{
    const struct query *given = &page->request->query;
    struct view_query query = {.search = query_get(given, "search"),
                               .status = query_get(given, "status"),
                               .kind = query_get(given, "kind"),
                               .family = query_get(given, "family"),
                               .agent = query_get(given, "agent"),
                               .cause = query_get(given, "cause"),
                               .tool = query_get(given, "tool"),
                               .write_outcome = query_get(given, "write_outcome")};
    scoped_buf struct buf list = {0}, metadata = {0};

    if (query_created(given, &query.created, err) < 0 || query_metadata(given, &metadata, err) < 0)
        return -1;
    query.body = json_of(&metadata);
    page->title = page->section = "Runs";
    html(&page->body, "<h1>Runs</h1>");
    write_filters(page, &query);
    if (write_list(page, query,
                   page->request->query.count ? "No run matches." : "There are no runs yet.", &list,
                   err) < 0)
        return -1;
    struct json next = json_get(json_of(&list), "next_cursor");
    if (json_present(next))
        html(&page->body,
             "<p class=\"more\"><a class=\"button\" rel=\"next\" href=\"/runs?cursor={}{}\">"
             "Older runs</a></p>",
             next, html_query(given, FIELDS("cursor")));
    return 0;
}
