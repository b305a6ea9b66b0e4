/* What waits for a person, what fails, and how each agent is doing. */
#include "web/overview/overview.h"

#include "web/access.h"
#include "web/pages.h"
#include "web/schedules/schedules.h"

#define WAITS_SHOWN 5
#define GROUPS_SHOWN 8

static int write_waits(struct page *page, struct error *err)
{
    const struct view_query query = {
        .waiting_for = "decision", .for_person = true, .limit = WAITS_SHOWN};
    struct html *out = &page->body;
    scoped_buf struct buf list = {0};

    if (access_view(page->db, &page->request->caller, view_runs, query, &list, err) < 0)
        return -1;
    struct json runs = json_get(json_of(&list), "data");
    html(out, "<section><h2>Waiting for a decision</h2>");
    if (!json_count(runs)) {
        html(out, "<p class=\"card quiet\">Nothing is waiting.</p></section>");
        return 0;
    }
    html(out, "<ol class=\"card rows\">");
    json_each (run, runs)
        write_run_row(out, run);
    html(out, "</ol><p class=\"links\"><a href=\"/inbox\">{}</a></p></section>",
         json_present(json_get(json_of(&list), "next_cursor")) ? "More are in the inbox"
                                                               : "Open the inbox");
    return 0;
}

int overview_page(struct page *page, struct error *err)
{
    struct html *out = &page->body;
    scoped_buf struct buf groups = {0};

    page->title = page->section = "Overview";
    html(out, "<h1>Overview</h1>");
    if (write_failing_schedules(page, err) < 0 || write_waits(page, err) < 0)
        return -1;
    html(out, "<section><h2>Failures</h2>");
    if (write_failure_groups(page, GROUPS_SHOWN, &groups, err) < 0)
        return -1;
    if (json_count(json_get(json_of(&groups), "data")))
        html(out, "<p class=\"links\"><a href=\"/failures\">{}</a></p>",
             json_present(json_get(json_of(&groups), "next_cursor")) ? "More causes"
                                                                     : "Filter the failures");
    html(out, "</section>");
    return write_agent_charts(page, err);
}
