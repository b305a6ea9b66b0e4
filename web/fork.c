/* The form to fork a run: an editor for the step, beside what the fork would do about writes. */
#include "base/json/fields.h"
#include "base/json/write.h"
#include "web/access.h"
#include "web/form.h"
#include "web/pages.h"
#include "web/show.h"

#include <limits.h>

#define MAX_WRITES 50

static void write_writes(struct html *out, struct json writes, const char *title, const char *about)
{
    size_t count = 0;

    if (!json_count(writes))
        return;
    html(out, "<h3>{}</h3><p class=\"quiet\">{}</p><ul class=\"plain\">", title, about);
    json_each (write, writes) {
        if (++count > MAX_WRITES)
            continue;
        html(out, "<li><code><b>{}</b> ", json_get(write, "target"));
        show_excerpt(out, json_get(write, "arguments"), 300);
        html(out, "</code> <span class=\"quiet\">step {} of ", json_get(write, "step"));
        show_run_link(out, json_get(write, "run"));
        html(out, "</span></li>");
    }
    if (count > MAX_WRITES)
        html(out, "<li>and {} more</li>", count - MAX_WRITES);
    html(out, "</ul>");
}

static void write_plan(struct html *out, struct json plan, int from_step)
{
    html(out, "<aside><section><h2>What the fork will do</h2><p>");
    if (from_step > 1)
        html(out, "Steps before {} are rebuilt from the journal, and send nothing. ", from_step);
    html(out, "From step {} on it runs live.</p>", from_step);
    size_t before = out->markup.len;
    write_writes(out, json_get(plan, "kept"), "Kept", "Made by earlier steps; not sent again.");
    write_writes(out, json_get(plan, "reusable"), "Reusable",
                 "A call with the same arguments gets the recorded result, and is not sent.");
    write_writes(out, json_get(plan, "in_doubt"), "In doubt",
                 "Nobody knows whether these took place.");
    if (out->markup.len == before)
        html(out, "<p class=\"quiet\">No run of this family has made a write.</p>");
    html(out, "</section></aside>");
}

static void write_editor(struct page *page, struct json plan, int from_step, struct json code,
                         struct json error)
{
    struct html *out = &page->body;
    struct json traceback = json_get(error, "traceback");
    bool has_model = !json_present(json_get(page->created, "script"));
    bool asks = json_is(json_get(plan, "writes"), "ask");

    html(out,
         "<form class=\"card\" method=\"post\" action=\"/runs/{}/fork\"><h2>Step {}</h2>"
         "<input type=\"hidden\" name=\"from_step\" value=\"{}\"><div class=\"fault\">",
         page->id, from_step, from_step);
    show_text(out, "What went wrong",
              json_present(traceback) ? traceback : json_get(error, "message"), SHOW_BRIEF);
    html(out, "</div>");
    form_token(out, page);
    form_once(out);
    if (show_hides_something(code))
        show_code(out, "This code has characters that the editor below cannot show", code,
                  SHOW_FULL);
    field_area(page, (struct field){"code", "Code", NULL, code, .rows = 8, .code = true});
    if (has_model)
        field_area(page, (struct field){"message", "Message to the model (optional)",
                                        "The model reads it before this step."});
    field_select(page, (struct field){"writes", "A write that matches no recorded one"},
                 FIELDS("", asks ? "Ask me first (default)" : "Send it (default)", "ask",
                        "Always ask me first", "live", "Always send it", "deny", "Refuse it"));
    html(out, "<details{}><summary>More settings</summary>",
         MARKUP_IF(!form_blank(page, "agent"), " open"));
    field_area(page, (struct field){"agent", "Agent", AGENT_HINT, .code = true});
    html(out, "</details><div class=\"actions\"><button class=\"primary\" name=\"use\" "
              "value=\"code\">Fork with this code</button>");
    if (has_model)
        html(out, "<button name=\"use\" value=\"model\">Fork and let the model write it</button>");
    html(out, "</div></form>");
}

int fork_page(struct page *page, struct error *err)
{
    const struct query *fields = page->typed.count ? &page->typed : &page->request->query;
    scoped_buf struct buf body = {0};
    scoped_buf struct buf plan = {0}, holder = {0};
    scoped_part struct run_part part = {0};
    struct json code;
    int from_step = 0;

    if (page_load_run(page, err) < 0 ||
        query_int(fields, "from_step", 1, INT_MAX, &from_step, err) < 0)
        return -1;
    json_open(&body, NULL, '{');
    if (from_step)
        json_put_int(&body, "from_step", from_step);
    json_put_str(&body, "code", "");
    json_close(&body, '}');
    if (access_view(page->db, &page->request->caller, view_fork_plan,
                    (struct view_query){.run = page->id, .body = json_of(&body)}, &plan, err) < 0)
        return -1;
    from_step = (int)json_int(json_get(json_of(&plan), "from_step"), 1);
    bool has_step = from_step <= page->size.steps;
    if ((has_step && steps_read(page->db, page->id, from_step, &part, err) < 0) ||
        page_read_member(page, has_step ? step_code(&part.step) : json_get(page->created, "script"),
                         &holder, &code, err) < 0)
        return -1;
    if (!has_step)
        code = json_at(code, (size_t)from_step - 1);
    write_run_heading(page, "Fork");
    html(&page->body, "<div class=\"columns aside-first\">");
    write_plan(&page->body, json_of(&plan), from_step);
    html(&page->body,
         "<div><form class=\"filters\" action=\"/runs/{}/fork\"><label>Fork "
         "from step <input type=\"number\" name=\"from_step\" value=\"{}\" min=\"1\" max=\"{}\">"
         "</label><button>Show</button></form>",
         page->id, from_step, page->size.steps + 1);
    write_editor(page, json_of(&plan), from_step, code, json_get(part.step.outcome, "error"));
    html(&page->body, "</div></div>");
    return 0;
}

int fork_read(struct page *page, struct error *err)
{
    struct buf *order = &page->order;

    json_open(order, NULL, '{');
    form_put_number(page, order, "from_step");
    if (!form_has(page, "use", "model")) {
        if (form_blank(page, "code"))
            return error_field(err, "invalid_field", NULL, "code", "is empty");
        form_put_text(page, order, "code");
    }
    form_put_text(page, order, "message");
    form_put_text(page, order, "writes");
    if (form_put_json(page, order, "agent", err) < 0)
        return -1;
    json_close(order, '}');
    return 0;
}
