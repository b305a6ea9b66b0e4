/* Two runs side by side, from their first difference. */
#include "server/machine/compare.h"

#include "web/access.h"
#include "web/pages.h"
#include "web/show.h"

#include <string.h>

#define SHOWN_STEPS 10
#define SHOWN_CALLS 20
#define MAX_SUGGESTIONS 20

static bool has_call(const struct record *record, const struct call *call)
{
    char match[DIGEST_SIZE];
    const struct call *twin =
        record_find_call(record, call->step->number,
                         json_copy(json_get(call->request, "match"), match, sizeof(match)),
                         (int)json_int(json_get(call->request, "occurrence"), 0));

    return twin && twin->status == call->status &&
           json_same(json_get(twin->outcome, "result"), json_get(call->outcome, "result"));
}

/* What first differs between the two runs' steps of this number, or NULL. */
static const char *difference_at(struct record *const runs[2], int number)
{
    const struct step *left = record_step(runs[0], number), *right = record_step(runs[1], number);

    if (!left || !right)
        return "only one run has it";
    if (!json_same(step_code(left), step_code(right)))
        return "the code differs";
    bool same_calls = left->call_count == right->call_count;
    for (int i = 0; same_calls && i < left->call_count; i++)
        same_calls = has_call(runs[1], runs[0]->calls[left->first_call + i]);
    if (!same_calls)
        return "the calls or their results differ";
    if (!left->outcome.text != !right->outcome.text ||
        compare_outcome(left->outcome, right->outcome).field)
        return "it ended differently";
    return compare_output(left->outcome, right->outcome).field ? "the output differs" : NULL;
}

static void write_side(struct html *out, const struct record *record, int number,
                       const struct record *other)
{
    const struct step *step = record_step(record, number), *twin = record_step(other, number);

    if (!step) {
        html(out, "<p class=\"quiet\">This run has no step {}.</p>", number);
        return;
    }
    show_code_against(out, step_code(step), step_code(twin ? twin : step), SHOW_BRIEF);
    for (int i = 0; i < step->call_count && i < SHOWN_CALLS; i++) {
        const struct call *call = record->calls[step->first_call + i];
        html(out, "<p class=\"call\"><code><b>{}</b> ", call->target);
        show_excerpt(out, call->arguments, 300);
        html(out, " → ");
        show_excerpt(out, json_get(call->outcome, "result"), 300);
        html(out, "</code> <span class=\"badge plain\">{}{}</span></p>",
             call_status_names[call->status], call->from_journal ? ", from the journal" : "");
    }
    show_text(out, "Output", json_get(step->outcome, "stdout"), SHOW_BRIEF);
    show_text(out, "Standard error", json_get(step->outcome, "stderr"), SHOW_BRIEF);
    show_value(out, step->final ? "Answer" : "Value", json_get(step->outcome, "result"),
               SHOW_BRIEF);
    html(out, "<div class=\"fault\">");
    show_text(out, "Error", json_get(json_get(step->outcome, "error"), "message"), SHOW_BRIEF);
    html(out, "</div><p class=\"links\"><a href=\"/runs/{}/steps/{}\">The whole step</a></p>",
         record->id, number);
}

static void write_name(struct html *out, const struct record *record, bool is_this)
{
    html(out, "<p class=\"caption\">{} <a class=\"id\" href=\"/runs/{}\">{}</a></p>",
         is_this ? "This run" : "The other run", record->id, record->id);
}

static void write_steps_from(struct html *out, struct record *const runs[2], int first, int count)
{
    for (int number = first; number <= count && number < first + SHOWN_STEPS; number++) {
        const char *difference = difference_at(runs, number);
        html(out,
             "<section class=\"card\"><h2>Step {} <span class=\"quiet\">{}</span></h2>"
             "<div class=\"pair\">",
             number, difference ? difference : "the same in both");
        for (int side = 0; side < 2; side++) {
            html(out, "<div>");
            write_name(out, runs[side], side);
            write_side(out, runs[side], number, runs[!side]);
            html(out, "</div>");
        }
        html(out, "</div></section>");
    }
    if (count >= first + SHOWN_STEPS)
        html(out, "<p class=\"more quiet\">Later steps are on each run's own page.</p>");
}

static void write_comparison(struct html *out, struct record *const runs[2])
{
    int count = runs[runs[1]->step_count > runs[0]->step_count]->step_count, first = 1;

    while (first <= count && !difference_at(runs, first))
        first++;
    if (first > count)
        html(out, "<p class=\"notice good\">Every step has the same code, calls and output.</p>");
    else
        html(out, "<p class=\"notice info\">The first difference is at step {}: {}.</p>", first,
             difference_at(runs, first));
    html(out, "<div class=\"card pair\">");
    for (int side = 0; side < 2; side++) {
        struct json finished = runs[side]->finished, error = json_get(finished, "error");
        html(out, "<div>");
        write_name(out, runs[side], side);
        html(out, "<p>");
        show_status(out, json_get(finished, "status"));
        show_excerpt(
            out, json_present(error) ? json_get(error, "message") : json_get(finished, "answer"),
            500);
        html(out, "</p></div>");
    }
    html(out, "</div>");
    write_steps_from(out, runs, first, count);
}

static int write_chooser(struct page *page, const char *other, struct error *err)
{
    scoped_free char *family = json_strdup(json_get(page->run, "family"));
    const struct view_query query = {.family = family, .limit = MAX_SUGGESTIONS};
    scoped_buf struct buf list = {0};

    if (access_view(page->db, &page->request->caller, view_runs, query, &list, err) < 0)
        return -1;
    html(&page->body,
         "<form class=\"filters\" action=\"/runs/{}/compare\"><input type=\"search\" name=\"with\" "
         "value=\"{}\" list=\"family\" aria-label=\"The other run's id\" placeholder=\"The other "
         "run's id\"><button>Compare</button><datalist id=\"family\">",
         page->id, other);
    struct json runs = json_get(json_of(&list), "data");
    json_each (run, runs)
        if (!json_is(json_get(run, "id"), page->id))
            html(&page->body, "<option value=\"{}\">{}, {}</option>", json_get(run, "id"),
                 json_get(run, "kind"), json_get(run, "status"));
    html(&page->body, "</datalist></form>");
    return 0;
}

int compare_page(struct page *page, struct error *err)
{
    const char *typed = page_parameter(page, "with");
    const char *start = typed ? typed + strspn(typed, " \t") : "";
    scoped_free char *id = xmemdup(start, strcspn(start, " \t"));

    if (page_load_run(page, err) < 0)
        return -1;
    write_run_heading(page, "Compare");
    if (write_chooser(page, id, err) < 0)
        return -1;
    if (!*id) {
        html(&page->body, "<p class=\"card empty\">Name a run to set beside this one.</p>");
        return 0;
    }
    scoped_record struct record *other = access_record(page->db, &page->request->caller, id, err);
    scoped_record struct record *own =
        other ? access_record(page->db, &page->request->caller, page->id, err) : NULL;
    if (own)
        write_comparison(&page->body, (struct record *const[]){other, own});
    else if (err->kind == ERR_NOT_FOUND)
        page->fault = *err;
    else
        return -1;
    return 0;
}
