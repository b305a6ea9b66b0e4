/* What a waiting run asks, with all that is needed to decide, and the form to answer it. */
#include "base/json/write.h"
#include "base/mem.h"
#include "web/form.h"
#include "web/pages.h"
#include "web/show.h"

static const struct button {
    const char *decision, *label, *class;
    const char *meaning; /* Where the label leaves it open; or NULL. */
} buttons[] = {
    {"approve", "Approve", "primary"},
    {"answer", "Answer", "primary"},
    {"reject", "Reject", "danger"},
    {"same", "It is the same write", "", "the call gets the earlier result, and is not sent."},
    {"happened", "It happened", "", "it is recorded as done, with the result above."},
    {"did_not_happen", "It did not happen", "", "the call goes on as a new write."},
    {"retry", "Send it again", "",
     "under the same key, which is safe only if the service still honours that key."},
    {"fail", "Fail the run", "danger"},
};

static void write_tool(struct page *page, struct json tools, struct json target)
{
    json_each (tool, tools)
        if (json_same(json_get(tool, "name"), target))
            show_prose(&page->body, json_get(tool, "description"), SHOW_BRIEF);
}

/* Returns whether it showed everything. */
static bool write_request(struct html *out, struct json waiting)
{
    struct json earlier = json_get(waiting, "earlier"), arguments = json_get(waiting, "arguments");

    if (!json_present(earlier))
        return show_value(out, "Arguments", arguments, SHOW_FULL);
    if (json_is(json_get(waiting, "cause"), "unknown_outcome") &&
        !json_count(json_get(waiting, "differences")))
        return write_earlier(out, earlier);
    write_differences(out, json_get(waiting, "differences"));
    html(out, "<div class=\"pair ruled\"><div><h3>The earlier write</h3>");
    bool whole = write_earlier(out, earlier);
    html(out, "</div><div><h3>This call, which has not been sent</h3>");
    whole &= show_value(out, "Arguments", arguments, SHOW_FULL);
    html(out, "</div></div>");
    return whole;
}

static int write_subject(struct page *page, struct json waiting, struct error *err)
{
    struct html *out = &page->body;
    struct json target = json_get(waiting, "target"), intent = json_get(waiting, "intent");
    scoped_part struct run_part last = {0};
    scoped_buf struct buf tools_holder = {0}, code_holder = {0};
    struct json tools, code = json_get(waiting, "code");
    bool whole = true;

    if (json_present(target)) {
        if (steps_read(page->db, page->id, page->size.steps, &last, err) < 0 ||
            page_read_member(page, json_get(last.step.start, "code"), &code_holder, &code, err) <
                0 ||
            page_read_member(page, json_get(page->created, "tools"), &tools_holder, &tools, err) <
                0)
            return -1;
        html(out, "<p class=\"caption\">Call</p><div class=\"target\"><code>{}</code>", target);
        write_tool(page, tools, target);
        html(out, "</div>");
        whole = write_request(out, waiting);
    }
    if (json_present(intent)) {
        html(out, "<p class=\"caption\">What the model says the step is for</p>");
        show_prose(out, intent, SHOW_BRIEF);
    }
    whole &= show_code(out, json_present(target) ? "The code that makes the call" : "Code", code,
                       SHOW_FULL);
    write_diff(out, waiting, SHOW_FULL);
    if (!whole)
        html(out,
             "<p class=\"notice bad\"><strong>This is too large to show in full.</strong> "
             "<a href=\"/runs/{}/steps/{}/json\">Download the step</a> and read it before you "
             "decide.</p>",
             page->id, page->size.steps);
    return 0;
}

static void write_comparison(struct page *page, struct json waiting)
{
    struct html *out = &page->body;
    struct json preview = json_get(waiting, "preview");

    html(out, "<div class=\"pair ruled\"><div><h3>What the code names</h3>");
    if (json_present(preview)) {
        write_capabilities(out, preview);
        html(out, "<p class=\"quiet\">Read from the source; code can hide what it does. Only the "
                  "policy binds it.</p>");
    } else {
        html(out, "<p class=\"quiet\">There is no preview. {}</p>",
             json_get(waiting, "preview_unavailable"));
    }
    html(out, "</div><div><h3>What the policy grants</h3>");
    write_grants(out, page->run);
    html(out, "</div></div>");
}

static const struct button *button_of(struct json decision)
{
    for (size_t i = 0; i < countof(buttons); i++)
        if (json_is(decision, buttons[i].decision))
            return &buttons[i];
    return NULL;
}

static void write_buttons(struct html *out, struct json waiting)
{
    struct json decisions = json_get(waiting, "decisions");
    bool is_question = json_is(json_get(waiting, "reason"), "question");
    const struct button *button;

    html(out, "<div class=\"actions\">");
    json_each (decision, decisions)
        if ((button = button_of(decision)))
            html(out, "<button class=\"{}\" name=\"decision\" value=\"{}\">{}</button>",
                 button->class, decision,
                 is_question && json_is(decision, "reject") ? "Decline" : button->label);
    html(out, "</div>");
    json_each (decision, decisions)
        if ((button = button_of(decision)) && button->meaning)
            html(out, "<p class=\"quiet\"><b>{}:</b> {}</p>", button->label, button->meaning);
}

static void write_form(struct page *page, struct json waiting, bool in_doubt)
{
    struct html *out = &page->body;
    struct json code = json_get(waiting, "code");
    bool fresh = !json_is(json_get(waiting, "id"), form_value(page, "id"));

    html(out,
         "<form class=\"ruled\" method=\"post\" action=\"/runs/{}/decisions\">"
         "<input type=\"hidden\" name=\"id\" value=\"{}\">",
         page->id, json_get(waiting, "id"));
    form_token(out, page);
    /* Not one-line fields, where Enter would press the first button. */
    field_area(page, (struct field){"comment", "Comment (optional)",
                                    json_present(json_get(page->created, "script"))
                                        ? NULL
                                        : "The model sees it.",
                                    .fresh = fresh});
    if (in_doubt)
        field_area(page,
                   (struct field){"result", "Result, if it happened",
                                  "JSON that the code gets as the call's value; empty for None.",
                                  .code = true, .fresh = fresh});
    if (json_is(json_get(waiting, "reason"), "question"))
        field_area(page, (struct field){"answer", "Answer", .fresh = fresh});
    if (json_present(code) && code.len <= SHOW_FULL) {
        html(out, "<details{}><summary>Edit the code</summary>",
             MARKUP_IF(!fresh && page->fault.code, " open"));
        field_area(page, (struct field){"code", "Code", "Approving runs it as it stands here.",
                                        code, .rows = 6, .code = true, .fresh = fresh});
        form_original(out, "code", code);
        html(out, "</details>");
    }
    write_buttons(out, waiting);
    html(out, "</form>");
}

bool waits_for_caller(struct json waiting)
{
    return json_is(json_get(waiting, "reason"), "next_step") ||
           json_is(json_get(waiting, "reason"), "call");
}

int write_decision(struct page *page, struct error *err)
{
    struct html *out = &page->body;
    struct json waiting = json_get(page->run, "waiting");
    int step = page->size.steps;
    bool in_doubt = json_is(json_get(waiting, "reason"), "effect_in_doubt");

    if (wait_need_of(json_get(waiting, "reason")) != NEEDS_DECISION) {
        write_passive_wait(page);
        return 0;
    }
    if (json_is(json_get(waiting, "reason"), "credential")) {
        html(out, "<section class=\"card outcome warn\"><h2>Waiting for a credential</h2>");
        show_prose(out, json_get(waiting, "message"), SHOW_FULL);
        html(out, "<p class=\"quiet\">Unless the program that started the run renews it, the call "
                  "fails ");
        show_time(out, json_get(waiting, "expires_at"));
        html(out, ".</p></section>");
        return 0;
    }
    if (!step || waits_for_caller(waiting)) {
        html(out, "<section class=\"card outcome warn\"><h2>Waiting for the program that started "
                  "it</h2></section>");
        return 0;
    }
    html(out, "<section class=\"card outcome warn\" id=\"decision\"><h2>");
    if (json_is(json_get(waiting, "cause"), "other_unknown"))
        html(out, "Did the earlier write take place? Step {} waits to make another", step);
    else if (in_doubt)
        html(out, "Did this write of step {} take place?", step);
    else if (json_present(json_get(waiting, "question")))
        html(out, "Step {} asks a question", step);
    else if (json_present(json_get(waiting, "target")))
        html(out, "Step {} asks to make a call", step);
    else
        html(out, "Step {} asks to run this code", step);
    html(out, "</h2>");
    show_prose(out, json_get(waiting, json_get(waiting, "question").text ? "question" : "message"),
               SHOW_FULL);
    if (json_is(json_get(waiting, "cause"), "restored"))
        html(out, "<p class=\"quiet\">Such waits end once the server's administrator runs "
                  "<code>reprise restored --clear</code>.</p>");
    if (json_present(json_get(waiting, "expires_at"))) {
        html(out, "<p class=\"quiet\">Unless someone decides, it is rejected ");
        show_time(out, json_get(waiting, "expires_at"));
        html(out, ".</p>");
    }
    if (!json_get(waiting, "question").text) {
        if (write_subject(page, waiting, err) < 0)
            return -1;
        write_comparison(page, waiting);
    }
    if (page_may_review(page))
        write_form(page, waiting, in_doubt);
    html(out, "</section>");
    return 0;
}

int decision_read(struct page *page, struct error *err)
{
    struct buf *order = &page->order;

    json_open(order, NULL, '{');
    form_put_text(page, order, "id");
    form_put_text(page, order, "decision");
    form_put_text(page, order, "comment");
    if (form_has(page, "decision", "answer"))
        form_put_text(page, order, "answer");
    if (form_has(page, "decision", "approve") && form_edited(page, "code"))
        json_put_str(order, "code", form_value(page, "code"));
    if (form_put_json(page, order, "result", err) < 0)
        return -1;
    json_close(order, '}');
    return 0;
}
