/* What retrying a group of failures would do, and the button that starts it. */
#include "web/retries/retries.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/jobs/retries.h"
#include "server/views/retries.h"
#include "web/access.h"
#include "web/form.h"
#include "web/show.h"

#define MAX_LISTED 20

static int64_t number(struct json object, const char *key)
{
    return json_int(json_get(object, key), 0);
}

void write_selection(struct html *out, struct json filter)
{
    struct json metadata = json_get(filter, "metadata");

    if (!json_present(filter))
        return;
    html(out, "<p>{}", json_count(filter) ? "" : "Every open failure");
    json_each_member (name, value, filter)
        if (json_type(value) == JSON_STRING)
            html(out, "<span class=\"quiet\">{}</span> <code class=\"chip\">{}</code> ", name,
                 value);
    json_each_member (name, value, metadata)
        html(out, "<span class=\"quiet\">{}</span> <code class=\"chip\">{}</code> ", name, value);
    html(out, "</p>");
}

void write_forecast(struct html *out, struct json forecast)
{
    struct json targets = json_get(forecast, "targets");
    int64_t denied = number(forecast, "denied");

    html(out, "<p class=\"forecast\">Writes: <b>{} reused</b>, <b>{} sent</b>, <b>{} asked</b>",
         number(forecast, "reused"), number(forecast, "sent"), number(forecast, "asked"));
    if (denied)
        html(out, ", <b>{} denied</b>", denied);
    html(out, "</p>");
    if (!json_count(targets))
        return;
    html(out,
         "<table class=\"fates\"><tr><th>Tool or host</th><th>Reused</th><th>Sent</th>"
         "<th>Asked</th>{}</tr>",
         MARKUP_IF(denied, "<th>Denied</th>"));
    json_each (target, targets) {
        html(out, "<tr><td><code>{}</code></td><td>{}</td><td>{}</td><td>{}</td>",
             json_get(target, "target"), number(target, "reused"), number(target, "sent"),
             number(target, "asked"));
        if (denied)
            html(out, "<td>{}</td>", number(target, "denied"));
        html(out, "</tr>");
    }
    html(out, "</table>");
}

/* Lists the runs that have that member, and for which it is not 0. */
static void write_exceptions(struct html *out, struct json runs, const char *key, const char *title)
{
    int count = 0;

    json_each (run, runs) {
        if (!json_get(run, key).text || !json_int(json_get(run, key), 1) || ++count > MAX_LISTED)
            continue;
        if (count == 1)
            html(out, "<section class=\"card\"><h2>{}</h2><ul class=\"plain\">", title);
        html(out, "<li>");
        show_run_link(out, json_get(run, "run"));
        if (json_get(run, "error").text)
            html(out, " {}</li>", json_get(json_get(run, "error"), "message"));
        else
            html(out, " from step {}</li>", json_get(run, "from_step"));
    }
    if (count > MAX_LISTED)
        html(out, "<li>and {} more</li>", count - MAX_LISTED);
    if (count)
        html(out, "</ul></section>");
}

static void write_credentials_notice(struct html *out, struct json runs)
{
    json_each (run, runs) {
        if (!json_present(json_get(run, "subject")))
            continue;
        html(out, "<p class=\"quiet\">If a run's tools need its user's token, the retry has "
                  "it only if your key supplied it and it is still stored. Otherwise that retry "
                  "waits for a new one. The API can start the batch with new tokens.</p>");
        return;
    }
}

/* The form names the runs, so that none is retried which failed after the forecast was made. */
static void write_form(struct page *page, struct json plan, struct json filter)
{
    struct html *out = &page->body;
    struct json runs = json_get(plan, "runs");
    scoped_buf struct buf ids = {0};

    json_open(&ids, NULL, '[');
    json_each (run, runs)
        if (!json_get(run, "error").text)
            json_put(&ids, NULL, json_get(run, "run"));
    json_close(&ids, ']');
    html(out,
         "<form method=\"post\" action=\"/retries\"><input type=\"hidden\" name=\"runs\" "
         "value=\"{}\"><input type=\"hidden\" name=\"filter\" value=\"{}\">",
         &ids, filter);
    form_token(out, page);
    html(out, "<details><summary>More settings</summary>");
    field_line(page, (struct field){"extends", "Agent",
                                    "A stored agent to go on with, such as clerk or clerk@4."});
    field_line(page, (struct field){"model", "Model", "For the steps after the retried one."});
    field_line(page, (struct field){"rate", "Retries a second", "10 by default."});
    html(out, "</details><div class=\"actions\"><button class=\"primary\">Retry ");
    show_count(out, number(plan, "total"), "run");
    html(out, "</button></div></form>");
}

static int put_selection(struct buf *body, const struct query *query, struct error *err)
{
    scoped_buf struct buf metadata = {0};

    if (query_metadata(query, &metadata, err) < 0)
        return -1;
    json_open(body, NULL, '{');
    if (query_get(query, "run")) {
        json_open(body, "runs", '[');
        json_put_str(body, NULL, query_get(query, "run"));
        json_close(body, ']');
    } else {
        json_open(body, "filter", '{');
        for (const char *const *key = FIELDS("cause", "agent", "created_after", "created_before");
             *key; key++)
            if (query_get(query, *key))
                json_put_str(body, *key, query_get(query, *key));
        if (json_count(json_of(&metadata)))
            json_put(body, "metadata", json_of(&metadata));
        json_close(body, '}');
    }
    json_close(body, '}');
    return 0;
}

int retry_preview_page(struct page *page, struct error *err)
{
    struct html *out = &page->body;
    scoped_buf struct buf body = {0}, text = {0};

    if (put_selection(&body, &page->request->query, err) < 0 ||
        access_view(page->db, &page->request->caller, view_retry_plan,
                    (struct view_query){.catalog = page->catalog, .body = json_of(&body)}, &text,
                    err) < 0)
        return -1;
    struct json plan = json_of(&text), filter = json_get(json_of(&body), "filter");
    page->title = "Retry";
    page->section = "Failures";
    html(out, "<div class=\"medium\"><p class=\"crumbs\"><a href=\"/retries\">Retries</a></p>"
              "<h1>Retry ");
    show_count(out, number(plan, "total"), "run");
    html(out, "</h1>");
    write_selection(out, filter);
    if (number(plan, "total")) {
        html(out, "<section class=\"card\"><h2>Forecast</h2>");
        write_forecast(out, plan);
        html(out, "<p class=\"quiet\">Each run goes on from its first step that went wrong, with "
                  "the recorded code. A write that may repeat or replace an earlier one waits for "
                  "approval. Writes of steps that have never run are not counted, and are sent. "
                  "The batch stops if its first retries fail as before.</p>");
        if (number(plan, "remaining"))
            html(out, "<p class=\"notice warn\">{} more are left for another batch.</p>",
                 number(plan, "remaining"));
        write_credentials_notice(out, json_get(plan, "runs"));
        write_form(page, plan, filter);
        html(out, "</section>");
    } else {
        html(out, "<p class=\"card empty\">There is nothing to retry. A run is retried only "
                  "once.</p>");
    }
    write_exceptions(out, json_get(plan, "runs"), "asked", "These will wait for a decision");
    write_exceptions(out, json_get(plan, "runs"), "denied", "A rule will deny a write of these");
    write_exceptions(out, json_get(plan, "runs"), "error", "These cannot be retried");
    html(out, "</div>");
    return 0;
}

int retry_read(struct page *page, struct error *err)
{
    struct buf *order = &page->order;

    json_open(order, NULL, '{');
    if (form_put_json(page, order, "runs", err) < 0 ||
        form_put_json(page, order, "filter", err) < 0)
        return -1;
    form_put_number(page, order, "rate");
    if (!form_blank(page, "extends") || !form_blank(page, "model")) {
        json_open(order, "agent", '{');
        form_put_text(page, order, "extends");
        form_put_text(page, order, "model");
        json_close(order, '}');
    }
    json_close(order, '}');
    return 0;
}

static void on_started(void *page, struct buf *batch, const struct error *err)
{
    if (err) {
        page_fail(page, err);
        return;
    }
    scoped_free char *id = json_strdup(json_get(json_of(batch), "id"));
    scoped_free char *location = xprintf("/retries/%s", id);
    page_redirect(page, location);
}

void retry_start(struct page *page)
{
    const struct caller *caller = &page->request->caller;

    retries_start(page->web->retries,
                  &(struct run_request){.body = json_of(&page->order),
                                        .author = caller->name,
                                        .project = caller->project},
                  on_started, page);
}
