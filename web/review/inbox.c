/* The runs that wait, with forms to decide many approvals or doubts at once. */
#include "base/json/write.h"
#include "web/access.h"
#include "web/form.h"
#include "web/pages.h"
#include "web/show.h"

#include <string.h>

#define RUNS_PER_PAGE 200
#define TITLE_BYTES 160
#define MAX_COMMENT (4 * KIB)

enum group {
    APPROVALS,
    DOUBTS,
    OTHERS,
};

static const char *const headings[] = {"Approvals", "Writes in doubt", "On their own pages"};

/* What the decision is about. */
static struct json subject_of(struct json waiting)
{
    struct json earlier = json_get(json_get(waiting, "earlier"), "arguments");

    if (!json_present(json_get(waiting, "target")))
        return json_get(waiting, "code");
    return json_is(json_get(waiting, "reason"), "effect_in_doubt") && earlier.text
               ? earlier
               : json_get(waiting, "arguments");
}

/* Nothing is decided here that the list cannot show whole. */
static enum group group_of(struct json run)
{
    struct json waiting = json_get(run, "waiting"), reason = json_get(waiting, "reason");

    if (subject_of(waiting).len > SHOW_BRIEF)
        return OTHERS;
    return json_is(reason, "approval")          ? APPROVALS
           : json_is(reason, "effect_in_doubt") ? DOUBTS
                                                : OTHERS;
}

static void write_subject(struct html *out, struct json waiting, enum group group)
{
    struct json target = json_get(waiting, "target"), earlier = json_get(waiting, "earlier");

    if (group == DOUBTS)
        html(out, "<p>Did this take place? <code>{}</code></p>", target);
    else if (json_present(target))
        html(out, "<p>Approve <code>{}</code></p>", target);
    else
        html(out, "<p>Approve step {}</p>", json_get(waiting, "step"));
    (json_present(target) ? show_value : show_code)(out, NULL, subject_of(waiting), SHOW_BRIEF);
    html(out, "<p class=\"quiet\">");
    show_excerpt(out, json_get(waiting, "message"), SHOW_BRIEF);
    html(out, "</p>");
    if (group == DOUBTS && json_present(earlier))
        html(out, "<p class=\"quiet\">First sent <time>{}</time> under the key <code>{}</code></p>",
             json_get(earlier, "sent_at"), json_get(earlier, "key"));
    write_differences(out, json_get(waiting, "differences"));
}

static void write_wait(struct page *page, struct json run, enum group group, bool chosen)
{
    struct html *out = &page->body;
    struct json waiting = json_get(run, "waiting"), id = json_get(run, "id");
    char wait[ID_SIZE];

    chosen |= page->fault.code &&
              form_has(page, "wait", json_copy(json_get(waiting, "id"), wait, sizeof(wait)));
    html(out, "<li><label class=\"pick\">");
    if (page_may_review(page))
        html(out, "<input type=\"checkbox\" name=\"wait\" value=\"{}\" aria-label=\"Select {}\"{}>",
             json_get(waiting, "id"), id, MARKUP_IF(chosen, " checked"));
    html(out, "</label><div><a class=\"title\" href=\"/runs/{}\">", id);
    show_run_title(out, run, TITLE_BYTES);
    html(out, "</a>");
    write_subject(out, waiting, group);
    html(out, "</div><div class=\"when\">");
    if (json_present(json_get(waiting, "expires_at"))) {
        html(out, "<span>expires ");
        show_time(out, json_get(waiting, "expires_at"));
        html(out, "</span> ");
    }
    html(out, "<span>");
    show_run_link(out, id);
    html(out, "</span></div></li>\n");
}

static void write_buttons(struct page *page, enum group group)
{
    struct html *out = &page->body;

    html(out, "<div class=\"card bulk\"><details><summary>Add a comment</summary>");
    field_area(page,
               (struct field){"comment", "Comment", "Each run's model sees it.", .fresh = true});
    /* Enter on a checkbox presses the form's first button, so that one decides nothing. */
    html(out, "</details><div class=\"actions\"><button hidden></button>");
    if (group == APPROVALS)
        html(out,
             "<button class=\"primary\" name=\"decision\" value=\"approve\">Approve selected"
             "</button><button class=\"danger\" name=\"decision\" value=\"reject\">Reject selected"
             "</button>");
    else
        html(out,
             "<button name=\"decision\" value=\"happened\">They happened</button>"
             "<button name=\"decision\" value=\"did_not_happen\">They did not happen</button>"
             "<button name=\"decision\" value=\"retry\">Send them again</button>"
             "<button class=\"danger\" name=\"decision\" value=\"fail\">Fail the runs</button>");
    html(out, "</div></div>");
}

static void write_group(struct page *page, struct json runs, enum group group)
{
    struct html *out = &page->body;
    const char *name = group == APPROVALS ? "approvals" : "doubts";
    const char *selected = page_parameter(page, "select");
    bool chosen = selected && strcmp(selected, name) == 0;
    bool has_form = group != OTHERS && page_may_review(page);
    int count = 0;

    json_each (run, runs)
        count += group_of(run) == group;
    if (!count)
        return;
    html(out, "<section><h2>{} <span class=\"quiet\">{}</span></h2>", headings[group], count);
    if (has_form && group == DOUBTS)
        html(out, "<p class=\"quiet\">Look each up at its service. A write that happened gives the "
                  "code <code>None</code>; to give a result, open the run. Sending again uses the "
                  "first key, and is safe only if the service still honours it.</p>");
    if (has_form) {
        html(out,
             "<p><a href=\"/inbox?select={}&amp;cursor={}\">{}</a></p>"
             "<form method=\"post\" action=\"/inbox\">",
             chosen ? "" : name, page_parameter(page, "cursor"),
             chosen ? "Select none" : "Select all");
        form_token(out, page);
    }
    html(out, "<ol class=\"card rows{}\">", MARKUP_IF(group != OTHERS, " waits"));
    json_each (run, runs) {
        if (group_of(run) == group && group == OTHERS)
            write_run_row(out, run);
        else if (group_of(run) == group)
            write_wait(page, run, group, chosen);
    }
    html(out, "</ol>");
    if (has_form) {
        write_buttons(page, group);
        html(out, "</form>");
    }
    html(out, "</section>");
}

static void write_report(struct html *out, struct json results)
{
    int64_t decided = 0, all = (int64_t)json_count(results);

    if (!all)
        return;
    json_each (result, results)
        decided += json_is(json_get(result, "status"), "decided");
    html(out, "<div class=\"notice {}\" role=\"status\"><strong>Decided {} of ",
         decided == all ? "good" : "warn", decided);
    show_count(out, all, "wait");
    html(out, ".</strong><ul class=\"plain\">");
    json_each (result, results) {
        if (json_is(json_get(result, "status"), "decided"))
            continue;
        html(out, "<li>");
        show_run_link(out, json_get(result, "run"));
        if (json_is(json_get(result, "status"), "stale"))
            html(out, " no longer waits for that, so nothing was changed.</li>");
        else
            html(out, " {}</li>", json_get(result, "message"));
    }
    html(out, "</ul></div>");
}

int inbox_page(struct page *page, struct error *err)
{
    const struct view_query query = {.waiting_for = "decision",
                                     .cursor = page_parameter(page, "cursor"),
                                     .limit = RUNS_PER_PAGE};
    struct html *out = &page->body;
    scoped_buf struct buf list = {0};

    page->title = page->section = "Inbox";
    if (access_view(page->db, &page->request->caller, view_runs, query, &list, err) < 0)
        return -1;
    struct json runs = json_get(json_of(&list), "data");
    struct json next = json_get(json_of(&list), "next_cursor");
    html(out, "<h1>Inbox</h1><p class=\"quiet\">Runs that wait for a decision.</p>");
    write_report(out, json_get(json_of(&page->report), "data"));
    if (!json_at(runs, 0).text)
        html(out, "<p class=\"card empty\">Nothing is waiting.</p>");
    for (enum group group = APPROVALS; group <= OTHERS; group++)
        write_group(page, runs, group);
    if (json_present(next))
        html(out,
             "<p class=\"more\"><a class=\"button\" rel=\"next\" href=\"/inbox?cursor={}\">Older "
             "runs</a></p>",
             next);
    return 0;
}

int inbox_read(struct page *page, struct error *err)
{
    struct buf *order = &page->order;

    if (form_blank(page, "wait"))
        return error_set(err, ERR_INVALID, "missing_field", "Select at least one run.");
    if (form_blank(page, "decision"))
        return error_set(err, ERR_INVALID, "missing_field", "Press the button for your decision.");
    /* It is copied for each. */
    if (strlen(form_value(page, "comment")) + strlen(form_value(page, "decision")) > MAX_COMMENT)
        return error_field(err, "invalid_field", "", "comment", "is longer than %zu KiB",
                           MAX_COMMENT / KIB);
    json_open(order, NULL, '{');
    json_open(order, "decisions", '[');
    for (size_t i = 0; i < page->typed.count; i++) {
        if (strcmp(page->typed.items[i].name, "wait") != 0)
            continue;
        json_open(order, NULL, '{');
        json_put_str(order, "id", page->typed.items[i].value);
        form_put_text(page, order, "decision");
        form_put_text(page, order, "comment");
        json_close(order, '}');
    }
    json_close(order, ']');
    json_close(order, '}');
    return 0;
}
