/* A run: its outcome and cause first, then its steps. */
#include "base/json/fields.h"
#include "web/form.h"
#include "web/overview/overview.h"
#include "web/pages.h"
#include "web/show.h"

#include <string.h>

#define TITLE_BYTES 200
#define OUTCOME_BYTES (64 * KIB)

static void write_origin(struct html *out, struct json run)
{
    struct json fork = json_get(run, "fork"), replay = json_get(run, "replay");

    if (json_present(fork)) {
        html(out, " · {} of ", json_present(json_get(run, "trial")) ? "trial" : "fork");
        show_run_link(out, json_get(fork, "of"));
        html(out, " from step {}", json_get(fork, "from_step"));
    } else if (json_present(json_get(run, "follows"))) {
        html(out, " · follows ");
        show_run_link(out, json_get(run, "follows"));
    } else if (json_present(json_get(run, "parent"))) {
        html(out, " · sub-agent of ");
        show_run_link(out, json_get(run, "parent"));
    } else if (json_present(replay)) {
        html(out, " · replay of ");
        show_run_link(out, json_get(replay, "of"));
    }
    if (json_present(json_get(run, "imported")))
        html(out, " · <span class=\"badge plain\">imported</span>");
}

void write_run_heading(struct page *page, const char *subpage)
{
    struct html *out = &page->body;
    struct json run = page->run;

    page->title = subpage ? subpage : page->id;
    html(out, "<p class=\"crumbs\"><a href=\"/runs\">Runs</a> / ");
    if (subpage)
        html(out, "<a class=\"id\" href=\"/runs/{}\">{}</a> / {}", page->id, page->id, subpage);
    else
        html(out, "<span class=\"id\">{}</span>", page->id);
    html(out, "</p><h1>");
    show_run_title(out, run, TITLE_BYTES);
    html(out, "</h1><p class=\"byline\">");
    show_status(out, json_get(run, "status"));
    html(out, "Started ");
    show_time(out, json_get(run, "created_at"));
    html(out, " by {}", json_get(run, "author"));
    write_origin(out, run);
    html(out, "</p>");
}

static void write_actions(struct page *page)
{
    struct html *out = &page->body;
    struct json fork = json_get(page->run, "fork");
    struct json source = json_get(json_present(fork) ? fork : json_get(page->run, "replay"), "of");
    bool ended = page->status >= RUN_SUCCEEDED;

    html(out, "<div class=\"actions\">");
    if (page_may_write(page) && json_present(json_get(page->run, "cause")) &&
        !json_present(json_get(page->run, "resolved_by")))
        html(out, "<a class=\"button\" href=\"/retries/new?run={}\">Retry</a>", page->id);
    if (page_may_write(page) && ended) {
        if (!json_present(json_get(page->run, "trial")))
            html(out, "<a class=\"button{}\" href=\"/runs/{}/fork\">Fork</a>",
                 MARKUP_IF(page->status == RUN_FAILED, " primary"), page->id);
        html(out, "<form method=\"post\" action=\"/runs/{}/replay\">", page->id);
        form_token(out, page);
        form_once(out);
        html(out, "<button>Replay</button></form>");
    } else if (page_may_write(page)) {
        html(out, "<form method=\"post\" action=\"/runs/{}/cancel\">", page->id);
        form_token(out, page);
        html(out, "<button class=\"danger\">Cancel run</button></form>");
    }
    html(out, "<a class=\"button\" href=\"/runs/{}/compare?with={}\">Compare</a>", page->id,
         source);
    if (ended && page_may_write(page))
        html(out, "<a class=\"button\" href=\"/runs/{}/export\">Export</a>", page->id);
    html(out, "</div>");
}

static void write_difference(struct html *out, struct json difference)
{
    if (!json_present(difference))
        return;
    html(out,
         "<p>The first difference is in <code>{}</code> of step {}.</p><div class=\"pair\"><div>",
         json_get(difference, "field"), json_get(difference, "step"));
    show_text(out, "Recorded", json_get(difference, "recorded"), SHOW_BRIEF);
    html(out, "</div><div>");
    show_text(out, "This time", json_get(difference, "replayed"), SHOW_BRIEF);
    html(out, "</div></div>");
}

static void write_verdict(struct html *out, struct json replay)
{
    struct json verdict = json_get(replay, "verdict");

    if (!json_present(verdict))
        return;
    html(out, "<section class=\"card\"><h2>Replay ");
    show_status(out, verdict);
    html(out, "</h2>");
    if (json_is(verdict, "identical"))
        html(out, "<p>The code ran again and did the same. Nothing was sent.</p>");
    show_prose(out, json_get(replay, "reason"), SHOW_BRIEF);
    write_difference(out, json_get(replay, "first_difference"));
    html(out, "</section>");
}

static void write_tally(struct html *out, int64_t count, const char *tone, const char *words)
{
    if (count <= 0)
        return;
    html(out, "<span class=\"badge {}\">", tone);
    show_count(out, count, "write");
    html(out, " {}</span> ", words);
}

/* What was done to the outside world is the first thing to know after the outcome. */
static int write_effects(struct page *page, struct error *err)
{
    struct html *out = &page->body;
    struct json counts = json_get(page->run, "write_counts");
    int64_t done = json_int(json_get(counts, "done"), 0);
    int64_t refused = json_int(json_get(counts, "refused"), 0);
    int64_t unknown = json_int(json_get(counts, "unknown"), 0);
    struct reuse reuse;

    if (json_true(json_get(page->run, "work_cut_off")))
        html(out, "<p class=\"notice warn\">The run ended before its background work did, so some "
                  "writes may not have been sent.</p>");
    if ((!done && !refused && !unknown) || json_present(json_get(page->run, "trial")))
        return 0;
    if (steps_count_reuse(page->db, page->id, &reuse, err) < 0)
        return -1;
    html(out, "<p class=\"effects\">");
    write_tally(out, done - reuse.others_writes, "warn", "made");
    write_tally(out, reuse.calls, "info", "reused, not sent again");
    write_tally(out, refused, "plain", "refused");
    write_tally(out, unknown, "bad", "in doubt");
    html(out, "</p>");
    return 0;
}

static int write_cause(struct page *page, struct json error, struct error *err)
{
    struct html *out = &page->body;
    int64_t named = json_int(json_get(error, "step"), 0);
    int step = named >= 1 && named <= page->size.steps ? (int)named : 0;
    scoped_part struct run_part last = {0};

    if (page->size.steps &&
        steps_read(page->db, page->id, step ? step : page->size.steps, &last, err) < 0)
        return -1;
    struct json raised = json_get(last.step.outcome, "error");
    html(out, "<h2>{}", page->status == RUN_FAILED ? "Failed" : "Cancelled");
    if (step)
        html(out, " at <a href=\"/runs/{}/steps/{}\">step {}</a>", page->id, step, step);
    html(out, " <code class=\"quiet\">{}</code></h2>", json_get(error, "code"));
    show_prose(out, json_get(error, "message"), SHOW_BRIEF);
    if (!failed_step(page))
        show_text(out, "The last step's error", json_get(raised, "traceback"), SHOW_BRIEF);
    if (!json_present(json_get(page->run, "replay")))
        write_difference(out, json_get(error, "difference"));
    return 0;
}

static int write_outcome(struct page *page, struct error *err)
{
    struct html *out = &page->body;
    struct json answer = json_get(page->run, "answer");
    enum run_status status = page->status;

    html(out, "<section class=\"card outcome{}{}\">", MARKUP_IF(status == RUN_SUCCEEDED, " good"),
         MARKUP_IF(status == RUN_FAILED, " bad"));
    if (status != RUN_SUCCEEDED) {
        if (write_cause(page, json_get(page->run, "error"), err) < 0)
            return -1;
        show_value(out, "Its best-effort answer", answer, OUTCOME_BYTES);
    } else {
        html(out, "<h2>Answer</h2>");
        if (json_type(answer) == JSON_STRING)
            show_prose(out, answer, OUTCOME_BYTES);
        else if (json_present(answer))
            show_value(out, NULL, answer, OUTCOME_BYTES);
        else
            html(out, "<p class=\"quiet\">None</p>");
    }
    if (write_effects(page, err) < 0)
        return -1;
    html(out, "</section>");
    return 0;
}

static void write_progress(struct page *page)
{
    struct json below = json_get(page->run, "sub_agent_waiting");
    bool for_signal = wait_need_of(json_get(json_get(below, "waiting"), "reason")) == NEEDS_SIGNAL;

    if (below.text)
        html(&page->body,
             "<p class=\"notice warn\">The sub-agent {} is waiting for a {}. "
             "<a href=\"/runs/{}\">{}</a></p>",
             json_get(below, "agent"), for_signal ? "signal" : "decision", json_get(below, "run"),
             for_signal ? "Send it" : "Decide");
    if (json_present(json_get(page->run, "sandbox_delay")))
        html(&page->body, "<p class=\"notice warn\">Waiting for a sandbox: {}</p>",
             json_get(page->run, "sandbox_delay"));
    html(&page->body, "<p class=\"notice info\" role=\"status\">");
    if (!show_holdup(&page->body, page->run))
        html(&page->body, "{}", page->status == RUN_QUEUED ? "Waiting for its turn." : "Running.");
    if (page->refreshes)
        html(&page->body,
             " This page refreshes itself. <a href=\"/runs/{}?paused=1\">Pause</a></p>", page->id);
    else
        html(&page->body, " This page is paused. <a href=\"/runs/{}\">Resume</a></p>", page->id);
}

/* The form that this was typed in is gone, or is now about something else. */
static void write_unsent(struct page *page, const char *const *names)
{
    for (size_t i = 0; names[i]; i++)
        if (!form_blank(page, names[i]))
            html(&page->body,
                 "<p class=\"caption\">The {} that you typed</p><pre><code>{}</code></pre>",
                 names[i], form_value(page, names[i]));
}

static int write_unreadable(struct page *page, const struct error *err)
{
    html_free(&page->body);
    page->refreshes = false;
    write_run_heading(page, NULL);
    if (error_is_too_new(err))
        html(&page->body,
             "<section class=\"card outcome\"><h2>Its journal is too new</h2><p>{}</p></section>",
             err->message);
    else
        html(&page->body,
             "<section class=\"card outcome bad\"><h2>Its journal is damaged</h2><p>{}</p><p>What "
             "is "
             "stored is not what this server wrote, so its steps are not shown.</p></section>",
             err->message);
    return 0;
}

static int write_run(struct page *page, const struct verification *found, struct error *err)
{
    struct html *out = &page->body;
    enum run_status status = page->status;

    page->refreshes = status < RUN_WAITING && !page->request->query.count && !page->fault.code;
    html(out, "<div class=\"heading\"><div>");
    write_run_heading(page, NULL);
    html(out, "</div>");
    write_actions(page);
    html(out, "</div>");
    if (!json_is(json_get(json_get(page->run, "waiting"), "id"), form_value(page, "id")))
        write_unsent(page, FIELDS("comment", "code", "result", "answer"));
    if (status >= RUN_SUCCEEDED)
        write_unsent(page, FIELDS("message", "value"));
    write_trial_notice(page);
    write_verdict(out, json_get(page->run, "replay"));
    write_standing(page);
    if (status < RUN_WAITING)
        write_progress(page);
    else if ((status == RUN_WAITING ? write_decision : write_outcome)(page, err) < 0)
        return -1;
    write_sending(page);
    html(out, "<div class=\"columns\"><div>");
    if (write_failed_step(page, err) < 0)
        return -1;
    if (json_get(page->run, "task").len > TITLE_BYTES) {
        html(out, "<details class=\"card\"><summary>The whole task</summary>");
        show_prose(out, json_get(page->run, "task"), OUTCOME_BYTES);
        html(out, "</details>");
    }
    write_task_images(page);
    if (write_timeline(page, err) < 0 || write_steps(page, err) < 0 ||
        write_findings(page, !page->refreshes, err) < 0)
        return -1;
    html(out, "</div><aside>");
    if (write_facts(page, found, err) < 0)
        return -1;
    html(out, "</aside></div>");
    return 0;
}

/* Verifying reads the whole journal, so a long one is verified only on request. */
int run_page(struct page *page, struct error *err)
{
    struct verification found = {0};
    int status = page_load_run(page, err);
    bool verifies = page->size.is_short || page_parameter(page, "verify");

    if (status == 0 && verifies)
        status = verify_journal(page->db, page->id, &(struct verify_terms){page->web->public_key},
                                &found, err);
    if (status == 0 && found.first_bad_event)
        status = error_set(err, ERR_CONFLICT, "journal_damaged", "%s", found.problem.message);
    if (status == 0)
        status = write_run(page, verifies ? &found : NULL, err);
    verification_free(&found);
    if (status < 0 && page->run.text &&
        (strcmp(err->code, "journal_damaged") == 0 || error_is_too_new(err)))
        return write_unreadable(page, err);
    return status;
}
