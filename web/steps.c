/* Steps: many in brief on a run's page, or one in full on its own. */
#include "server/policy/identity.h"
#include "server/views/render.h"
#include "storage/index/outlines.h"
#include "web/pages.h"
#include "web/show.h"

#include <limits.h>
#include <sys/param.h>

/* No further step or call is begun on a page of this size. */
#define PAGE_BYTES (2 * MIB)
#define BRIEF_CALLS 20
/* In a longer run, only the last steps start unfolded. */
#define ALL_OPEN 12
#define LAST_OPEN 2

struct shown {
    struct page *page;
    const struct step *step;
    bool sent;
    struct json proposal;
    struct json json; /* As the API gives it. */
    size_t limit;
    bool whole;
};

struct json step_code(const struct step *step)
{
    return json_get(step->start.text ? step->start : step->proposal, "code");
}

/* The record that answered a write, the rules that asked, and the names that it goes by. */
static void write_provenance(struct html *out, struct json call)
{
    struct json earlier = json_get(call, "earlier"), id = json_get(call, "effect_id");
    scoped_free char *own_key =
        identity_own_key(json_get(call, "target"), json_get(call, "arguments"));

    if (json_present(earlier)) {
        html(out, "<p>Answered from the record of call {} of ", json_get(earlier, "call"));
        show_run_link(out, json_get(earlier, "run"));
        html(out, ".</p>");
        write_differences(out, json_get(call, "differences"));
    }
    if (!json_is(json_get(call, "status"), "denied"))
        json_each (rule, json_get(call, "rules"))
            html(out, "<p>The rule <code>{}</code> asked for approval.</p>", rule);
    if (json_present(id))
        html(out, "<p class=\"quiet\">{} <code>{}</code></p>",
             own_key ? "Write id" : "Idempotency key", id);
}

static bool write_call(struct html *out, struct json call, size_t limit)
{
    struct json status = json_get(call, "status"), error = json_get(call, "error");
    struct json finished = json_get(call, "finished_at"), outcome = json_get(call, "outcome");
    bool write = json_is(json_get(call, "effect"), "write");
    bool recorded = json_is(json_get(call, "source"), "journal");
    bool reused = recorded && json_is(outcome, "done");

    html(out, "<details class=\"call\"{}><summary><code><b>{}</b> ",
         MARKUP_IF(json_present(error), " open"), json_get(call, "target"));
    show_excerpt(out, json_get(call, "arguments"), 100);
    html(out, "</code> <span class=\"tags\">");
    if (write && json_present(json_get(call, "trial")))
        html(out, "<span class=\"badge info\">write, not sent in a trial</span> ");
    else if (reused)
        html(out, "<span class=\"badge info\">write reused, not sent again</span> ");
    else
        html(out, "<span class=\"badge {}\">{}{}</span> ", write ? "warn" : "plain",
             write ? "write" : "read", recorded ? ", from the journal" : "");
    if (!json_is(status, "succeeded") && !json_is(status, "unknown"))
        show_status(out, status);
    if (json_is(outcome, "unknown"))
        html(out, "<span class=\"badge bad\">outcome unknown</span> ");
    else if (json_is(outcome, "refused") && !json_present(json_get(call, "trial")))
        html(out, "<span class=\"badge plain\">refused</span> ");
    if (!recorded && json_present(finished))
        show_duration(out, json_time(finished) - json_time(json_get(call, "started_at")));
    html(out, "</span></summary>");
    bool whole = show_value(out, "Arguments", json_get(call, "arguments"), limit);
    whole &= show_value(out, "Result", json_get(call, "result"), limit);
    whole &= show_text(out, "Error", json_get(error, "message"), limit);
    if (json_present(json_get(call, "child"))) {
        html(out, "<p>Sub-agent ");
        show_run_link(out, json_get(call, "child"));
        html(out, "</p>");
    }
    write_provenance(out, call);
    html(out, "</details>");
    return whole;
}

/* In brief, what the outlines hold is enough. */
static int complete(const struct shown *shown, struct buf *object, struct error *err)
{
    return shown->limit == SHOW_BRIEF
               ? 0
               : outlines_expand(shown->page->db, shown->page->id, object, SHOW_MAX_READ, err);
}

static int write_calls(struct shown *shown, struct error *err)
{
    struct page *page = shown->page;
    struct html *out = &page->body;
    const struct step *step = shown->step;
    int room = shown->limit == SHOW_BRIEF ? BRIEF_CALLS : INT_MAX, count = 0;

    if (step->call_count)
        html(out, "<p class=\"caption\">Calls</p>");
    while (count < step->call_count && count < room && (!count || out->markup.len <= PAGE_BYTES)) {
        scoped_part struct run_part part = {0};
        scoped_buf struct buf call = {0};
        count++;
        if (steps_read_call(page->db, page->id, step->first_call + count, &part, err) < 0)
            return -1;
        render_call(&call, &part.call);
        if (complete(shown, &call, err) < 0)
            return -1;
        shown->whole &= write_call(out, json_of(&call), shown->limit);
    }
    if (count < step->call_count) {
        html(out, "<p class=\"quiet\">And {} more.</p>", step->call_count - count);
        shown->whole = false;
    }
    return 0;
}

static void write_summary(const struct shown *shown)
{
    struct html *out = &shown->page->body;
    const struct step *step = shown->step;
    struct json usage = json_get(step->reply, "usage");

    html(out, "<summary><h3>Step {}</h3> ", step->number);
    if (step->from_journal)
        html(out, "<span class=\"badge plain\">from the journal</span> ");
    if (step->failed || step->killed)
        html(out, "<span class=\"badge bad\">{}</span> ", step->killed ? "killed" : "error");
    if (step->final)
        html(out, "<span class=\"badge good\">answer</span> ");
    if (shown->sent)
        html(out, "<span class=\"badge warn\">write</span> ");
    if (json_present(json_get(shown->json, "added")))
        html(out, "<span class=\"badge warn\">a change adds capabilities</span> ");
    html(out, "<code class=\"gist\">");
    show_excerpt(out, step_code(step), 80);
    html(out, "</code><span class=\"tags\">");
    if (!step->from_journal && step->reply.text) {
        html(out, "model ");
        show_duration(out, json_int(json_get(step->reply, "ms"), 0));
        if (json_present(json_get(usage, "output_tokens")))
            html(out, ", {} + {} tokens", json_get(usage, "input_tokens"),
                 json_get(usage, "output_tokens"));
        html(out, "{}", step->started_at && step->finished_at ? " · " : "");
    }
    if (!step->from_journal && step->started_at && step->finished_at) {
        html(out, "ran ");
        show_duration(out, step->finished_at - step->started_at);
    }
    html(out, "</span></summary>");
}

/* What the model said before its code, or all of it if there was none. */
static void write_words(struct shown *shown)
{
    struct html *out = &shown->page->body;
    struct json step = shown->json, reasoning = json_get(step, "reasoning");
    scoped_buf struct buf intent = {0};

    if (json_present(json_get(step, "message"))) {
        html(out, "<p class=\"caption\">Said to the model</p>");
        shown->whole &= show_prose(out, json_get(step, "message"), shown->limit);
        write_step_images(shown->page, shown->step, false);
    }
    if (json_present(json_get(step, "plan"))) {
        html(out, "<p class=\"caption\">Plan</p>");
        shown->whole &= show_prose(out, json_get(step, "plan"), shown->limit);
    }
    html(out, "<div class=\"quiet\">");
    shown->whole &= show_prose(out, reasoning, shown->limit);
    html(out, "</div>");
    if (!json_present(json_get(step, "proposed_code"))) {
        shown->whole &= show_prose(out, json_get(step, "model_output"), shown->limit);
        return;
    }
    bool is_shortened = outline_find(json_get(shown->proposal, "said"), &(struct large_value){0});
    render_intent(&intent, NULL, &(struct step){.proposal = shown->proposal});
    shown->whole &=
        show_prose(out, json_of(&intent), is_shortened ? SHOW_FULL : shown->limit) && !is_shortened;
}

static void write_code(struct shown *shown)
{
    struct html *out = &shown->page->body;
    struct json step = shown->json, executed = json_get(step, "executed_code");
    struct json repairs = json_get(step, "repairs"), decision = shown->step->decision;

    if (json_present(executed))
        shown->whole &= show_code(out, NULL, executed, shown->limit);
    else
        shown->whole &=
            show_code(out, "Proposed, and not run", json_get(step, "proposed_code"), shown->limit);
    write_diff(out, step, shown->limit);
    json_each (repair, repairs) {
        html(out, "<p class=\"quiet\">Changed by {} {}: ", json_get(repair, "by"),
             json_get(repair, "author"));
        show_excerpt(out, json_get(repair, "note"), SHOW_BRIEF);
        html(out, "</p>");
    }
    if (json_is(json_get(decision, "decision"), "approve"))
        html(out, "<p class=\"quiet\">Approved by {}.</p>", json_get(decision, "author"));
    else if (json_present(json_get(decision, "author")))
        html(out, "<p class=\"quiet\">Rejected by {}.</p>", json_get(decision, "author"));
    for (int i = 0; i < shown->step->comment_count; i++)
        shown->whole &=
            show_text(out, "A reviewer's comment", shown->step->comments[i], shown->limit);
}

static void write_output(struct shown *shown)
{
    struct html *out = &shown->page->body;
    struct json step = shown->json, error = json_get(step, "error");
    struct json traceback = json_get(error, "traceback");

    shown->whole &= show_text(out, "Output", json_get(step, "stdout"), shown->limit);
    shown->whole &= show_text(out, "Standard error", json_get(step, "stderr"), shown->limit);
    if (shown->step->final)
        shown->whole &= show_value(out, "Answer", json_get(step, "result"), shown->limit);
    else
        shown->whole &= show_text(out, "Value", json_get(step, "result_text"), shown->limit);
    if (!json_present(error))
        return;
    html(out, "<div class=\"fault\"><p class=\"caption\">Error <code>{}</code></p>",
         json_get(error, "code"));
    shown->whole &= show_text(
        out, NULL, json_present(traceback) ? traceback : json_get(error, "message"), shown->limit);
    html(out, "</div>");
}

static void write_background(struct shown *shown)
{
    struct html *out = &shown->page->body;
    struct json preview = json_get(shown->json, "preview");

    html(out, "<div class=\"pair ruled\"><div><h3>What the code names</h3>");
    if (json_present(preview))
        write_capabilities(out, preview);
    else
        html(out, "<p class=\"quiet\">There is no preview. {}</p>",
             json_get(shown->json, "preview_unavailable"));
    html(out, "</div><div><h3>What it used</h3>");
    write_capabilities(out, json_get(shown->json, "used"));
    html(out, "</div></div>");
    shown->whole &= show_text(out, "The model's reply, word for word",
                              json_get(shown->json, "model_output"), shown->limit);
    shown->whole &= show_text(out, "What the model was told", json_get(shown->json, "observation"),
                              shown->limit);
}

static void write_links(const struct shown *shown)
{
    struct page *page = shown->page;
    bool brief = shown->limit == SHOW_BRIEF;
    int number = shown->step->number;

    html(&page->body, "<p class=\"links\">");
    if (!shown->whole)
        html(&page->body, "<span>Shortened here.</span> ");
    html(&page->body, "<a href=\"/runs/{}/steps/{}{}\">{}</a> ", page->id, number,
         MARKUP_IF(!brief, "/json"), brief ? "The whole step" : "Download as JSON");
    if (page->status >= RUN_SUCCEEDED && page_may_write(page) &&
        !json_present(json_get(page->run, "trial")))
        html(&page->body, "<a href=\"/runs/{}/fork?from_step={}\">Fork from here</a>", page->id,
             number);
    html(&page->body, "</p>");
}

static int write_step(struct page *page, struct run_part *part, size_t limit, bool open,
                      struct error *err)
{
    const struct step *step = &part->step;
    struct shown shown = {page, step, part->sent, .limit = limit, .whole = true};
    scoped_buf struct buf text = {0}, proposal = {0};

    if (limit != SHOW_BRIEF && steps_read_used(page->db, page->id, part, err) < 0)
        return -1;
    render_step_start(&text, step, part->used, part->used_count);
    render_step_end(&text, step, (struct json){0});
    buf_add(&proposal, step->proposal.text, step->proposal.len);
    if (complete(&shown, &text, err) < 0 || complete(&shown, &proposal, err) < 0)
        return -1;
    shown.json = json_of(&text);
    shown.proposal = json_of(&proposal);
    html(&page->body, "<details class=\"card step\" id=\"step-{}\"{}>", step->number,
         MARKUP_IF(open || json_count(step->artifacts) ||
                       json_count(json_get(step->outcome, "images")),
                   " open"));
    write_summary(&shown);
    write_words(&shown);
    write_code(&shown);
    if (write_calls(&shown, err) < 0)
        return -1;
    write_output(&shown);
    write_step_images(page, step, true);
    if (write_step_files(page, step, limit == SHOW_BRIEF, err) < 0)
        return -1;
    if (limit != SHOW_BRIEF)
        write_background(&shown);
    write_links(&shown);
    html(&page->body, "</details>\n");
    return 0;
}

int failed_step(const struct page *page)
{
    int64_t named = json_int(json_get(json_get(page->run, "error"), "step"), 0);

    return page->status == RUN_FAILED && named > 1 && named <= page->size.steps &&
                   !page_parameter(page, "from")
               ? (int)named
               : 0;
}

int write_failed_step(struct page *page, struct error *err)
{
    scoped_part struct run_part part = {0};

    if (!failed_step(page))
        return 0;
    html(&page->body, "<section><h2>The failed step</h2>");
    if (steps_read(page->db, page->id, failed_step(page), &part, err) < 0 ||
        write_step(page, &part, SHOW_BRIEF, true, err) < 0)
        return -1;
    html(&page->body, "</section>");
    return 0;
}

static void write_pager(struct page *page, int first, int last)
{
    struct html *out = &page->body;
    int count = page->size.steps;

    if (first == 1 && last == count)
        return;
    html(out,
         "<nav class=\"pager\" aria-label=\"Steps\"><span class=\"quiet\">Steps {} to {} of "
         "{}</span>",
         first, last, count);
    if (first > 1)
        html(out,
             "<a href=\"/runs/{}?from=1#steps\">First</a>"
             "<a rel=\"prev\" href=\"/runs/{}?from={}#steps\">Earlier</a>",
             page->id, page->id, MAX(1, first - STEPS_PER_PAGE));
    if (last < count)
        html(out,
             "<a rel=\"next\" href=\"/runs/{}?from={}#steps\">Later</a>"
             "<a href=\"/runs/{}?from={}#steps\">Last</a>",
             page->id, last + 1, page->id, MAX(last, count - STEPS_PER_PAGE) + 1);
    html(out, "</nav>");
}

/* Leaves `*number` after the last that there was room for. */
static int write_some_steps(struct page *page, int *number, struct error *err)
{
    int count = page->size.steps, last = MIN(count, *number + STEPS_PER_PAGE - 1);

    for (; *number <= last && page->body.markup.len < PAGE_BYTES; ++*number) {
        scoped_part struct run_part part = {0};
        if (*number == failed_step(page))
            html(&page->body,
                 "<p class=\"card step\"><a href=\"#step-{}\">Step {}</a> failed, and is shown "
                 "above.</p>",
                 *number, *number);
        else if (steps_read(page->db, page->id, *number, &part, err) < 0 ||
                 write_step(page, &part, SHOW_BRIEF,
                            count <= ALL_OPEN || *number > count - LAST_OPEN, err) < 0)
            return -1;
    }
    return 0;
}

/* A long run opens at its end, where its outcome and a conversation's latest turn are. */
int write_steps(struct page *page, struct error *err)
{
    int count = page->size.steps, first = MAX(1, count - STEPS_PER_PAGE + 1);

    if (query_int(&page->request->query, "from", 1, count ? count : 1, &first, err) < 0)
        return -1;
    /* The pager stands above the steps, and says how many of them fitted. */
    struct html before = page->body;
    int next = first;
    page->body = (struct html){0};
    int status = write_some_steps(page, &next, err);
    struct html steps = page->body;
    page->body = before;
    html(&page->body, "<section id=\"steps\"><h2>Steps</h2>");
    if (!count)
        html(&page->body, "<p class=\"card empty\">No step has begun.</p>");
    write_pager(page, first, next - 1);
    html_append(&page->body, &steps);
    write_pager(page, first, next - 1);
    html(&page->body, "</section>");
    html_free(&steps);
    return status;
}

int page_load_step(struct page *page, struct run_part *part, struct error *err)
{
    int number = 0;

    if (query_int(&page->request->segments, "step", 1, INT_MAX, &number, err) < 0 ||
        page_load_run(page, err) < 0)
        return -1;
    return steps_read(page->db, page->id, number, part, err);
}

int step_page(struct page *page, struct error *err)
{
    scoped_part struct run_part part = {0};
    const struct step *step = &part.step;

    if (page_load_step(page, &part, err) < 0)
        return -1;
    write_run_heading(page, "Step");
    if (write_step(page, &part, SHOW_FULL, true, err) < 0)
        return -1;
    html(&page->body, "<div class=\"actions\">");
    if (step->number > 1)
        html(&page->body,
             "<a class=\"button\" rel=\"prev\" href=\"/runs/{}/steps/{}\">Previous</a>", page->id,
             step->number - 1);
    if (step->number < page->size.steps)
        html(&page->body, "<a class=\"button\" rel=\"next\" href=\"/runs/{}/steps/{}\">Next</a>",
             page->id, step->number + 1);
    html(&page->body, "</div>");
    return 0;
}
