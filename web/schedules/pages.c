/* The list of schedules, and one schedule. */
#include "web/schedules/schedules.h"

#include "server/jobs/schedules/view.h"
#include "storage/jobs/schedules.h"
#include "web/access.h"
#include "web/form.h"
#include "web/show.h"

#include <time.h>

int write_failing_schedules(struct page *page, struct error *err)
{
    int64_t count = schedules_count_failing(page->db, page->request->caller.project, err);

    if (count > 0) {
        html(&page->body, "<p class=\"notice bad\"><a href=\"/schedules\">");
        show_count(&page->body, count, "schedule");
        html(&page->body, "</a> could not make a run.</p>");
    }
    return count < 0 ? -1 : 0;
}

/* As the clocks of the schedule's zone show it. */
static void write_local_time(struct html *out, struct json time)
{
    char given[TIME_TEXT_SIZE], text[TIME_TEXT_SIZE];
    struct tm local = {0};

    strptime(json_copy(time, given, sizeof(given)), "%Y-%m-%dT%H:%M", &local);
    strftime(text, sizeof(text), "%a %Y-%m-%d %H:%M", &local);
    html(out, "<time datetime=\"{}\" title=\"{}\">{}</time>", time, time, text);
}

static void write_byline(struct html *out, struct json schedule)
{
    struct json error = json_get(schedule, "error");

    html(out, "<p class=\"byline\">");
    if (json_true(json_get(schedule, "paused")))
        html(out, "<span class=\"badge warn\">paused by {}</span> ",
             json_get(schedule, "paused_by"));
    html(out, "<code>{}</code> in {}, with the key {}</p>", json_get(schedule, "cron"),
         json_get(schedule, "time_zone"), json_get(schedule, "author"));
    if (json_present(error))
        html(out, "<p class=\"notice bad\">It could not make a run: {}</p>",
             json_get(error, "message"));
}

static void write_entry(struct html *out, struct json entry)
{
    show_status(out, json_get(entry, "outcome"));
    write_local_time(out, json_get(entry, "time"));
    if (json_present(json_get(entry, "through"))) {
        html(out, " to ");
        write_local_time(out, json_get(entry, "through"));
    }
    html(out, " ");
    if (json_present(json_get(entry, "run")))
        show_run_link(out, json_get(entry, "run"));
    if (json_present(json_get(entry, "asked_by")))
        html(out, " <span class=\"quiet\">asked for by {}</span>", json_get(entry, "asked_by"));
    html(out, "{}", json_get(json_get(entry, "error"), "message"));
}

static void write_summary(struct html *out, struct json schedule)
{
    struct json name = json_get(schedule, "name");
    struct json next = json_at(json_get(schedule, "next_times"), 0);
    struct json last = json_at(json_get(schedule, "history"), 0);

    html(out, "<section class=\"card\"><h2><a href=\"/schedules/{}\">{}</a></h2>", name, name);
    write_byline(out, schedule);
    html(out, "<dl>");
    if (next.text && !json_true(json_get(schedule, "paused"))) {
        html(out, "<dt>Next</dt><dd>");
        write_local_time(out, next);
        html(out, "</dd>");
    }
    if (last.text) {
        html(out, "<dt>Last</dt><dd>");
        write_entry(out, last);
        html(out, "</dd>");
    }
    html(out, "</dl></section>");
}

int schedules_page(struct page *page, struct error *err)
{
    struct html *out = &page->body;
    scoped_buf struct buf list = {0};

    if (access_view(page->db, &page->request->caller, view_schedules,
                    (struct view_query){.cursor = page_parameter(page, "cursor")}, &list, err) < 0)
        return -1;
    struct json schedules = json_get(json_of(&list), "data");
    struct json next = json_get(json_of(&list), "next_cursor");
    page->title = page->section = "Schedules";
    html(out, "<div class=\"medium\"><h1>Schedules</h1>");
    if (page_may_write(page))
        write_schedule_form(page, (struct json){0});
    if (!json_count(schedules))
        html(out, "<p class=\"card empty\">Nothing is scheduled.</p>");
    json_each (schedule, schedules)
        write_summary(out, schedule);
    if (json_present(next))
        html(out, "<p class=\"more\"><a href=\"/schedules?cursor={}\">More</a></p>", next);
    html(out, "</div>");
    return 0;
}

static void open_action(struct page *page, struct json schedule, const char *action)
{
    html(&page->body, "<form method=\"post\" action=\"/schedules/{}/{}\">",
         json_get(schedule, "name"), action);
    form_token(&page->body, page);
}

static void write_actions(struct page *page, struct json schedule)
{
    struct html *out = &page->body;
    bool is_paused = json_true(json_get(schedule, "paused"));

    html(out, "<div class=\"actions\">");
    open_action(page, schedule, "run");
    form_once(out);
    html(out, "<button>Run now</button></form>");
    open_action(page, schedule, is_paused ? "resume" : "pause");
    html(out, "<button>{}</button></form></div>", is_paused ? "Resume" : "Pause");
}

static void write_times(struct html *out, struct json schedule)
{
    html(out, "<section class=\"card\"><h2>Next times{}</h2><ul class=\"plain\">",
         json_true(json_get(schedule, "paused")) ? ", if it is resumed" : "");
    json_each (time, json_get(schedule, "next_times")) {
        html(out, "<li>");
        write_local_time(out, time);
        html(out, "</li>");
    }
    html(out, "</ul></section><section class=\"card\"><h2>History</h2><ul class=\"plain\">");
    json_each (entry, json_get(schedule, "history")) {
        html(out, "<li>");
        write_entry(out, entry);
        html(out, "</li>");
    }
    html(out,
         "</ul><p class=\"links\"><a href=\"/runs?metadata.schedule={}\">All its runs</a></p>"
         "</section>",
         json_get(schedule, "name"));
}

int schedule_page(struct page *page, struct error *err)
{
    const struct view_query query = {query_get(&page->request->segments, "name"),
                                     page->request->caller.project};
    struct html *out = &page->body;
    scoped_buf struct buf text = {0};

    if (view_schedule(page->db, &query, &text, err) < 0)
        return -1;
    struct json schedule = json_of(&text);
    page->title = page->section = "Schedules";
    html(out,
         "<div class=\"medium\"><p class=\"crumbs\"><a href=\"/schedules\">Schedules</a></p>"
         "<h1>{}</h1>",
         query.run);
    write_byline(out, schedule);
    if (page_may_write(page)) {
        write_actions(page, schedule);
        write_schedule_form(page, schedule);
    }
    write_times(out, schedule);
    html(out,
         "<section class=\"card\"><h2>Each run</h2><dl><dt>Overlap</dt><dd>{}</dd>"
         "<dt>Missed times</dt><dd>{}</dd></dl>",
         json_get(schedule, "overlap"), json_get(schedule, "missed"));
    show_value(out, NULL, json_get(schedule, "run"), SHOW_FULL);
    show_chips(out, json_get(schedule, "credentials"));
    html(out, "</section>");
    if (page_may_write(page)) {
        html(out, "<details class=\"card\"><summary>Delete</summary>");
        open_action(page, schedule, "delete");
        html(out, "<p>The runs that it has made stay, and go on.</p>"
                  "<button class=\"danger\">Delete the schedule</button></form></details>");
    }
    html(out, "</div>");
    return 0;
}
