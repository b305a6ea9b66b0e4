/* A batch of retries as it goes, and the list of batches. */
#include "web/retries/retries.h"

#include "base/json/fields.h"
#include "server/views/retries.h"
#include "web/access.h"
#include "web/form.h"
#include "web/show.h"

#include <stdio.h>

#define MAX_LISTED 20

static int64_t count_of(struct json batch, const char *state)
{
    return json_int(json_get(json_get(batch, "counts"), state), 0);
}

static void write_progress(struct html *out, struct json batch)
{
    const char *const *states =
        FIELDS("succeeded", "failed", "waiting", "cancelled", "skipped", "running", "pending");
    int64_t at = 0;

    html(out,
         "<div class=\"timeline\"><svg viewBox=\"0 0 {} 1\" preserveAspectRatio=\"none\" "
         "aria-hidden=\"true\">",
         json_get(batch, "total"));
    for (const char *const *state = states; *state; at += count_of(batch, *state++))
        html(out, "<rect class=\"is-{}\" x=\"{}\" width=\"{}\" height=\"1\"></rect>", *state, at,
             count_of(batch, *state));
    html(out, "</svg><ul>");
    for (const char *const *state = states; *state; state++)
        if (count_of(batch, *state))
            html(out, "<li class=\"is-{}\"><b>{}</b> {}</li>", *state, count_of(batch, *state),
                 *state);
    html(out, "</ul></div>");
}

static void write_byline(struct html *out, struct json batch)
{
    html(out, "<p class=\"byline\">");
    show_status(out, json_get(batch, "status"));
    html(out, "Started by {} ", json_get(batch, "author"));
    show_time(out, json_get(batch, "created_at"));
    if (json_present(json_get(batch, "cancelled_by")))
        html(out, ", cancelled by {}", json_get(batch, "cancelled_by"));
    html(out, "</p>");
    write_selection(out, json_get(batch, "filter"));
}

static int write_runs(struct page *page, struct json batch, const char *state, const char *title,
                      struct error *err)
{
    const struct view_query query = {query_get(&page->request->segments, "batch"),
                                     page->request->caller.project, .status = state,
                                     .limit = MAX_LISTED};
    struct html *out = &page->body;
    scoped_buf struct buf list = {0};

    if (!count_of(batch, state))
        return 0;
    if (view_retry_batch_runs(page->db, &query, &list, err) < 0)
        return -1;
    struct json runs = json_get(json_of(&list), "data");
    html(out, "<section class=\"card\"><h2>{}</h2><ul class=\"plain\">", title);
    json_each (run, runs) {
        html(out, "<li>");
        if (json_present(json_get(run, "retry"))) {
            show_run_link(out, json_get(run, "retry"));
            html(out, " <span class=\"quiet\">retry of</span> ");
        }
        show_run_link(out, json_get(run, "run"));
        html(out, " {}{}{}</li>", json_get(json_get(run, "error"), "message"),
             MARKUP_IF(json_true(json_get(run, "failed_as_before")),
                       "<span class=\"badge bad\">as before</span> "),
             MARKUP_IF(json_true(json_get(run, "departed")),
                       "<span class=\"badge warn\">not as forecast</span>"));
    }
    if (count_of(batch, state) > MAX_LISTED)
        html(out, "<li>and {} more</li>", count_of(batch, state) - MAX_LISTED);
    html(out, "</ul></section>");
    return 0;
}

static void write_state(struct page *page, struct json batch)
{
    struct html *out = &page->body;
    int64_t departed = json_int(json_get(batch, "departed"), 0);

    html(out, "<section class=\"card\"><h2>{} of {} succeeded</h2>", count_of(batch, "succeeded"),
         json_get(batch, "total"));
    write_progress(out, batch);
    if (json_is(json_get(batch, "status"), "stopped"))
        html(out, "<p class=\"notice bad\">The first retries failed as before, so the rest were "
                  "not started. Once the cause is gone, retry the group again.</p>");
    if (departed)
        html(out, "<p class=\"notice warn\">{} departed from the forecast, and had to ask.</p>",
             departed);
    if (json_is(json_get(batch, "status"), "running") && page_may_write(page)) {
        html(out, "<form class=\"actions\" method=\"post\" action=\"/retries/{}/cancel\">",
             json_get(batch, "id"));
        form_token(out, page);
        html(out, "<button class=\"danger\">Start no more</button></form>");
    }
    html(out, "</section>");
}

/* Reads the batch in the path, or changes it. */
static int load_batch(struct page *page, view_function *view, struct buf *batch, struct error *err)
{
    const struct caller *caller = &page->request->caller;
    const char *id = query_get(&page->request->segments, "batch");

    if (view(page->db, &(struct view_query){id, caller->project, caller->name}, batch, err) < 0)
        return -1;
    snprintf(page->address, sizeof(page->address), "/retries/%s", id);
    return 0;
}

int batch_page(struct page *page, struct error *err)
{
    struct html *out = &page->body;
    scoped_buf struct buf text = {0};

    if (load_batch(page, view_retry_batch, &text, err) < 0)
        return -1;
    struct json batch = json_of(&text);
    page->title = "Retries";
    page->section = "Failures";
    page->refreshes = json_is(json_get(batch, "status"), "running") || count_of(batch, "running");
    html(out,
         "<div class=\"medium\"><p class=\"crumbs\"><a href=\"/retries\">Retries</a> / "
         "<span class=\"id\">{}</span></p><h1>Retry of ",
         json_get(batch, "id"));
    show_count(out, json_int(json_get(batch, "total"), 0), "run");
    html(out, "</h1>");
    write_byline(out, batch);
    write_state(page, batch);
    if (write_runs(page, batch, "waiting", "Waiting", err) < 0 ||
        write_runs(page, batch, "failed", "Failed again", err) < 0 ||
        write_runs(page, batch, "skipped", "Skipped", err) < 0)
        return -1;
    html(out, "<section class=\"card\"><h2>What was forecast</h2>");
    write_forecast(out, json_get(batch, "forecast"));
    show_value(out, "Changes to the agent", json_get(batch, "agent"), SHOW_BRIEF);
    html(out, "</section></div>");
    return 0;
}

int batch_cancel(struct page *page, struct error *err)
{
    scoped_buf struct buf batch = {0};

    return load_batch(page, retry_batch_cancel, &batch, err);
}

int batches_page(struct page *page, struct error *err)
{
    struct html *out = &page->body;
    scoped_buf struct buf list = {0};

    if (access_view(page->db, &page->request->caller, view_retry_batches,
                    (struct view_query){.cursor = page_parameter(page, "cursor")}, &list, err) < 0)
        return -1;
    struct json batches = json_get(json_of(&list), "data");
    struct json next = json_get(json_of(&list), "next_cursor");
    page->title = "Retries";
    page->section = "Failures";
    html(out, "<div class=\"medium\"><h1>Retries</h1>");
    if (!json_count(batches))
        html(out, "<p class=\"card empty\">No batch of retries has been started.</p>");
    json_each (batch, batches) {
        html(out, "<section class=\"card\"><h2><a href=\"/retries/{}\">Retry of ",
             json_get(batch, "id"));
        show_count(out, json_int(json_get(batch, "total"), 0), "run");
        html(out, "</a></h2>");
        write_byline(out, batch);
        write_progress(out, batch);
        html(out, "</section>");
    }
    if (json_present(next))
        html(out, "<p class=\"more\"><a href=\"/retries?cursor={}\">Older</a></p>", next);
    html(out, "</div>");
    return 0;
}
