/* Beside a run's steps: its figures, whether its record is sound, its inputs, grants and family. */
#include "web/access.h"
#include "web/pages.h"
#include "web/show.h"

#include <sys/param.h>

#define MAX_INPUTS 50
#define MAX_RELATIVES 12

static void write_verification(struct page *page, const struct verification *found)
{
    struct html *out = &page->body;

    html(out, "<dt>Journal</dt><dd>");
    if (!found)
        html(out, "{} events, not checked as a whole. <a href=\"/runs/{}?verify=1\">Verify</a>",
             page->size.events, page->id);
    else if (found->problem.code)
        html(out, "<span class=\"badge bad\">not valid</span> {}", found->problem.message);
    else if (found->sealed)
        html(out, "<span class=\"badge good\">verified</span> {} events, signed", found->events);
    else
        html(out, "{} events; signed when the run ends", found->events);
    html(out, "</dd>");
}

static void write_names(struct html *out, const char *term, struct json names)
{
    if (!json_count(names))
        return;
    html(out, "<dt>{}</dt><dd>", term);
    json_each (name, names)
        html(out, "<code>{}</code> ", name);
    html(out, "</dd>");
}

static void write_resumed(struct html *out, struct json resumed)
{
    struct json checkpoint = json_get(resumed, "checkpoint_step");
    int64_t steps = json_int(json_get(resumed, "steps_run"), 0);

    if (!json_present(resumed))
        return;
    html(out, "<dt>Resumed</dt><dd>At step {}, ", json_get(resumed, "step"));
    if (json_is(json_get(resumed, "way"), "kept")) {
        html(out, "in the sandbox of the turn before</dd>");
        return;
    }
    if (json_present(checkpoint))
        html(out, "from the checkpoint of step {}, ", checkpoint);
    if (steps)
        html(out, "with {} {} run again, ", steps, steps == 1 ? "step" : "steps");
    html(out, "in ");
    show_duration(out, json_int(json_get(resumed, "ms"), 0));
    html(out, "</dd>");
    write_names(out, "Lost", json_get(resumed, "lost"));
    write_names(out, "May have changed", json_get(resumed, "changed"));
}

static void write_queueing(struct html *out, struct json run)
{
    if (json_int(json_get(run, "priority"), 0))
        html(out, "<dt>Priority</dt><dd>{}</dd>", json_get(run, "priority"));
    if (json_present(json_get(run, "start_at")))
        html(out, "<dt>Start at</dt><dd>{}</dd>", json_get(run, "start_at"));
    if (json_present(json_get(run, "concurrency_key")))
        html(out, "<dt>Concurrency key</dt><dd><code>{}</code></dd>",
             json_get(run, "concurrency_key"));
}

static void write_figures(struct page *page)
{
    struct html *out = &page->body;
    struct json run = page->run, agent = json_get(run, "agent"), usage = json_get(run, "usage");
    struct json sandbox = json_get(run, "sandbox"), imported = json_get(run, "imported");

    if (json_present(json_get(run, "finished_at"))) {
        html(out, "<dt>Took</dt><dd>");
        show_duration(out, json_time(json_get(run, "finished_at")) -
                               MAX(json_time(json_get(run, "created_at")),
                                   json_time(json_get(run, "start_at"))));
        html(out, "</dd>");
    }
    write_queueing(out, run);
    if (!json_present(json_get(page->created, "script")))
        html(out, "<dt>Model</dt><dd>{}</dd><dt>Tokens</dt><dd>{} in, {} out</dd>",
             json_get(agent, "model"), json_get(usage, "input_tokens"),
             json_get(usage, "output_tokens"));
    if (json_present(json_get(usage, "cost_usd")))
        html(out, "<dt>Cost</dt><dd>${}</dd>", json_get(usage, "cost_usd"));
    html(out, "<dt>Runtime</dt><dd>{}</dd>", json_get(agent, "runtime"));
    if (json_present(sandbox))
        html(out, "<dt>Sandbox</dt><dd>{}, Python {}</dd>", json_get(sandbox, "backend"),
             json_get(sandbox, "python"));
    write_resumed(out, json_get(run, "resumed"));
    if (json_present(imported)) {
        html(out, "<dt>Imported</dt><dd>");
        show_time(out, json_get(imported, "at"));
        html(out, " by {}</dd>", json_get(imported, "by"));
    }
}

static void write_input_files(struct html *out, struct json files)
{
    size_t count = 0;

    html(out, "<p class=\"caption\">Files</p><ul class=\"plain\">");
    json_each (file, files) {
        if (++count > MAX_INPUTS)
            continue;
        html(out, "<li><code title=\"{}\">{}</code> <span class=\"quiet\">",
             json_get(file, "digest"), json_get(file, "path"));
        show_size(out, json_int(json_get(file, "size"), 0));
        html(out, "</span></li>");
    }
    if (count > MAX_INPUTS)
        html(out, "<li>and {} more</li>", count - MAX_INPUTS);
    html(out, "</ul>");
}

static void write_filled(struct html *out, const char *caption, struct json value)
{
    if (json_count(value) || json_type(value) == JSON_STRING) /* A placeholder. */
        show_value(out, caption, value, SHOW_BRIEF);
}

static void write_inputs(struct page *page)
{
    struct html part = {0};
    struct json files = json_get(page->run, "inputs");

    write_filled(&part, "Variables", json_get(page->first_turn, "variables"));
    if (json_count(files))
        write_input_files(&part, files);
    write_filled(&part, "Corpora", json_get(page->run, "corpora"));
    show_text(&part, "Instructions", json_get(json_get(page->run, "agent"), "instructions"),
              SHOW_BRIEF);
    write_filled(&part, "Metadata", json_get(page->run, "metadata"));
    if (part.markup.len) {
        html(&page->body, "<section><h2>Inputs</h2>");
        html_append(&page->body, &part);
        html(&page->body, "</section>");
    }
    html_free(&part);
}

static int write_family(struct page *page, struct error *err)
{
    scoped_free char *family = json_strdup(json_get(page->run, "family"));
    const struct view_query query = {.family = family, .limit = MAX_RELATIVES};
    scoped_buf struct buf list = {0};
    struct html *out = &page->body;

    if (access_view(page->db, &page->request->caller, view_runs, query, &list, err) < 0)
        return -1;
    struct json runs = json_get(json_of(&list), "data");
    if (json_count(runs) < 2)
        return 0;
    html(out, "<section><h2>Family</h2><ul class=\"plain\">");
    json_each (run, runs) {
        struct json id = json_get(run, "id");
        html(out, "<li>");
        show_status(out, json_get(run, "status"));
        html(out, "{} ", json_get(run, "kind"));
        if (json_is(id, page->id))
            html(out, "<span class=\"quiet\">(this one)</span>");
        else
            show_run_link(out, id);
        html(out, "</li>");
    }
    if (json_present(json_get(json_of(&list), "next_cursor")))
        html(out, "<li><a href=\"/runs?family={}\">The whole family</a></li>", query.family);
    html(out, "</ul></section>");
    return 0;
}

int write_facts(struct page *page, const struct verification *found, struct error *err)
{
    html(&page->body, "<section><h2>Details</h2><dl>");
    write_figures(page);
    write_verification(page, found);
    html(&page->body, "</dl></section>");
    if (write_family(page, err) < 0)
        return -1;
    write_inputs(page);
    html(&page->body, "<section><h2>Policy</h2>");
    write_grants(&page->body, page->run);
    html(&page->body, "</section>");
    return 0;
}
