/* Findings: searching them all, and listing and adding those of a run. */
#include "server/views/findings.h"

#include "base/json/write.h"
#include "web/access.h"
#include "web/form.h"
#include "web/pages.h"
#include "web/show.h"

#include <stdio.h>

#define PER_PAGE 50

static void write_finding(struct html *out, struct json finding, bool with_run)
{
    struct json step = json_get(finding, "step"), run = json_get(finding, "run");

    html(out, "<article class=\"card\">");
    show_prose(out, json_get(finding, "text"), SHOW_FULL);
    html(out, "<p class=\"quiet\">{}, ", json_get(finding, "author"));
    show_time(out, json_get(finding, "created_at"));
    if (with_run) {
        html(out, " · run ");
        show_run_link(out, run);
    }
    if (json_present(step))
        html(out, " · <a href=\"/runs/{}/steps/{}\">step {}</a>", run, step, step);
    html(out, "</p></article>");
}

/* Returns how many there were. */
static int write_list(struct page *page, struct view_query query, struct error *err)
{
    scoped_buf struct buf list = {0};

    query.limit = PER_PAGE;
    if (access_view(page->db, &page->request->caller, view_findings, query, &list, err) < 0)
        return -1;
    struct json findings = json_get(json_of(&list), "data");
    struct json next = json_get(json_of(&list), "next_cursor");
    json_each (finding, findings)
        write_finding(&page->body, finding, !page->id);
    if (json_present(next))
        html(&page->body,
             "<p class=\"more\"><a class=\"button\" rel=\"next\" href=\"/findings?run={}&amp;"
             "search={}&amp;cursor={}\">Older findings</a></p>",
             query.run, query.search, next);
    return (int)json_count(findings);
}

int findings_page(struct page *page, struct error *err)
{
    const struct view_query query = {.run = page_parameter(page, "run"),
                                     .search = page_parameter(page, "search"),
                                     .cursor = page_parameter(page, "cursor")};

    page->title = page->section = "Findings";
    html(&page->body,
         "<h1>Findings</h1><form class=\"filters\" action=\"/findings\" role=\"search\"><input "
         "type=\"search\" name=\"search\" value=\"{}\" aria-label=\"Search\" placeholder=\"Search "
         "what earlier runs taught\"><button>Search</button></form>",
         query.search);
    int count = write_list(page, query, err);
    if (count == 0)
        html(&page->body, "<p class=\"card empty\">{}</p>",
             query.search ? "No finding matches."
                          : "There are no findings yet. Add one at the foot of a run's page.");
    return count < 0 ? -1 : 0;
}

int write_findings(struct page *page, bool with_form, struct error *err)
{
    struct html *out = &page->body;

    html(out, "<section id=\"findings\"><h2>Findings</h2>");
    if (write_list(page, (struct view_query){.run = page->id}, err) < 0)
        return -1;
    if (page_may_write(page) && with_form) {
        html(out, "<form class=\"card\" method=\"post\" action=\"/runs/{}/findings\">", page->id);
        form_token(out, page);
        field_area(page, (struct field){"text", "What should the next person know?"});
        html(out, "<div class=\"inline\">");
        field_line(page, (struct field){"step", "Step (optional)"});
        html(out, "<button>Add finding</button></div></form>");
    } else if (page_may_write(page)) {
        html(out, "<p><a href=\"/runs/{}?paused=1#findings\">Pause this page to add one</a></p>",
             page->id);
    }
    html(out, "</section>");
    return 0;
}

int finding_read(struct page *page, struct error *err)
{
    json_open(&page->order, NULL, '{');
    json_put_str(&page->order, "text", form_value(page, "text"));
    form_put_number(page, &page->order, "step");
    json_close(&page->order, '}');
    snprintf(page->anchor, sizeof(page->anchor), "#findings");
    return 0;
}

int finding_add(struct page *page, struct error *err)
{
    const struct view_query query = {.run = page->id, .body = json_of(&page->order)};
    scoped_buf struct buf added = {0};

    return access_view(page->db, &page->request->caller, findings_add, query, &added, err);
}
