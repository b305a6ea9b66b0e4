/* The forms that change a schedule, or run it. */
#include "web/schedules/schedules.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/jobs/schedules/schedules.h"
#include "web/form.h"

#include <string.h>

/* NULL for the form that adds one. */
static const char *name_in_path(const struct page *page)
{
    return query_get(&page->request->segments, "name");
}

void write_schedule_form(struct page *page, struct json schedule)
{
    struct html *out = &page->body;
    struct json run = schedule.text ? json_get(schedule, "run") : JSON_LITERAL("{\"task\": \"\"}");
    scoped_buf struct buf run_text = {0};

    json_put_text(&run_text, NULL, run.text, run.len);
    html(out, "<details class=\"card\"{}><summary>{}</summary>",
         MARKUP_IF(page->fault.code && !form_blank(page, "overlap"), " open"),
         schedule.text ? "Edit" : "New schedule");
    html(out, "<form method=\"post\" action=\"/schedules{}{}\">", MARKUP_IF(schedule.text, "/"),
         json_get(schedule, "name"));
    form_token(out, page);
    if (!schedule.text)
        field_line(page, (struct field){"name", "Name"});
    /* So that the server asks for them again. */
    if (json_count(json_get(schedule, "credentials")))
        html(out, "<input type=\"hidden\" name=\"credentials\" value=\"{}\">",
             json_get(schedule, "credentials"));
    field_line(page, (struct field){"cron", "Times",
                                    "Minute, hour, day of month, month and day of week, such as "
                                    "0 9 * * Mon-Fri.",
                                    json_get(schedule, "cron")});
    field_line(page, (struct field){"time_zone", "Time zone", "Such as Europe/Paris. UTC if blank.",
                                    json_get(schedule, "time_zone")});
    field_select(page,
                 (struct field){"overlap", "If its last run has not ended",
                                .initial = json_get(schedule, "overlap")},
                 FIELDS("allow", "Start another", "skip", "Skip the time", "queue", "Take turns"));
    field_select(page,
                 (struct field){"missed", "Of times that were missed",
                                .initial = json_get(schedule, "missed")},
                 FIELDS("latest", "Run the latest", "all", "Run each", "skip", "Run none"));
    field_area(page, (struct field){"run", "Run", "As the body of POST /v1/runs, in JSON.",
                                    json_of(&run_text), .rows = 4, .code = true});
    html(out, "<div class=\"actions\"><button class=\"primary\">Save</button></div></form>"
              "</details>");
}

int schedule_read(struct page *page, struct error *err)
{
    struct buf *order = &page->order;

    json_open(order, NULL, '{');
    for (const char *const *name = FIELDS("cron", "time_zone", "overlap", "missed"); *name; name++)
        form_put_text(page, order, *name);
    if (form_put_json(page, order, "run", err) < 0 ||
        form_put_json(page, order, "credentials", err) < 0)
        return -1;
    json_close(order, '}');
    return 0;
}

static void on_changed(void *page, struct buf *schedule, const struct error *err)
{
    if (err) {
        page_refuse_form(page, err);
        return;
    }
    scoped_free char *name = json_strdup(json_get(json_of(schedule), "name"));
    scoped_free char *location = xprintf("/schedules/%s", name);
    page_redirect(page, location);
}

static void on_deleted(void *page, struct buf *schedule, const struct error *err)
{
    if (err)
        page_refuse_form(page, err);
    else
        page_redirect(page, "/schedules");
}

static void change(struct page *page, enum schedule_change kind)
{
    const struct caller *caller = &page->request->caller;

    schedules_change(page->web->schedules, kind, name_in_path(page) ?: form_value(page, "name"),
                     &(struct run_request){.body = json_of(&page->order),
                                           .author = caller->name,
                                           .project = caller->project},
                     kind == SCHEDULE_DELETE ? on_deleted : on_changed, page);
}

void schedule_save(struct page *page)
{
    change(page, name_in_path(page) ? SCHEDULE_PUT : SCHEDULE_ADD);
}

void schedule_pause(struct page *page)
{
    change(page, SCHEDULE_PAUSE);
}

void schedule_resume(struct page *page)
{
    change(page, SCHEDULE_RESUME);
}

void schedule_delete(struct page *page)
{
    change(page, SCHEDULE_DELETE);
}

void schedule_run(struct page *page)
{
    const struct caller *caller = &page->request->caller;
    char once[DIGEST_SIZE];

    sha256_hex(form_value(page, "once"), strlen(form_value(page, "once")), once);
    schedules_run_now(
        page->web->schedules, name_in_path(page),
        &(struct run_request){.author = caller->name,
                              .idempotency_key = form_blank(page, "once") ? NULL : once,
                              .project = caller->project},
        page_lead_to_run, page);
}
