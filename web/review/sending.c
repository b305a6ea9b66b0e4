/* On a run's page: a wait that needs no decision, and the signals and messages sent to the run. */
#include "base/json/write.h"
#include "web/form.h"
#include "web/pages.h"
#include "web/show.h"

void write_passive_wait(struct page *page)
{
    static const struct {
        const char *reason, *heading, *ending;
    } waits[] = {
        {"outage", "Waiting for its model", "If the model is still down, the run fails"},
        {"sleep", "Asleep", "It wakes"},
        {"signal", "Waiting for a signal", "If none comes, it goes on"},
    };
    struct html *out = &page->body;
    struct json waiting = json_get(page->run, "waiting");

    for (size_t i = 0; i < countof(waits); i++) {
        if (!json_is(json_get(waiting, "reason"), waits[i].reason))
            continue;
        html(out, "<section class=\"card outcome warn\"><h2>{}</h2>", waits[i].heading);
        show_prose(out, json_get(waiting, "message"), SHOW_FULL);
        html(out, "<p class=\"quiet\">{} ", waits[i].ending);
        show_time(out, json_get(waiting, "expires_at"));
        html(out, ".</p></section>");
    }
}

static void write_unread(struct html *out, struct json run)
{
    struct json messages = json_get(run, "unread_messages");

    json_each (message, messages) {
        html(out, "<article class=\"card\"><p class=\"caption\">Unread message from {}, ",
             json_get(message, "author"));
        show_time(out, json_get(message, "sent_at"));
        html(out, "</p>");
        show_prose(out, json_get(message, "text"), SHOW_BRIEF);
        html(out, "</article>");
    }
    if (!json_get(run, "unread_signals").text)
        return;
    html(out, "<p class=\"notice info\">Signals that its code has not taken: ");
    show_chips(out, json_get(run, "unread_signals"));
    html(out, "</p>");
}

static void open_form(struct page *page, const char *list, const char *summary, bool is_open)
{
    html(&page->body,
         "<details class=\"card\"{}><summary>{}</summary><form method=\"post\" "
         "action=\"/runs/{}/{}\">",
         MARKUP_IF(is_open, " open"), summary, page->id, list);
    form_token(&page->body, page);
    form_once(&page->body);
}

static void write_signal_form(struct page *page)
{
    struct json awaited = json_at(json_get(json_get(page->run, "waiting"), "signals"), 0);

    open_form(page, "signals", "Send a signal", awaited.text || !form_blank(page, "value"));
    field_line(page, (struct field){"name", "Name", .initial = awaited});
    field_area(page, (struct field){"value", "Value", "JSON that the code gets; empty for True.",
                                    .code = true});
    html(&page->body, "<button>Send signal</button></form></details>");
}

static void write_message_form(struct page *page)
{
    open_form(page, "messages", "Send a message", !form_blank(page, "message"));
    field_area(page,
               (struct field){"message", "Message", "The model reads it before its next step."});
    html(&page->body,
         "<div class=\"actions\"><button>Send message</button><button name=\"interrupt\" "
         "value=\"true\">Send, and interrupt any wait</button></div></form></details>");
}

void write_sending(struct page *page)
{
    struct json run = page->run, tools = json_get(json_get(run, "agent"), "tools");
    bool has_model = json_present(json_get(run, "task")), takes_signals = false;

    write_unread(&page->body, run);
    json_each (tool, tools)
        takes_signals |= json_is(tool, "wait_for_signal") && !json_present(json_get(run, "trial"));
    if (!page_may_write(page) || page->status >= RUN_SUCCEEDED ||
        json_present(json_get(run, "replay")) || !(has_model || takes_signals))
        return;
    if (page->refreshes) {
        html(&page->body,
             "<p><a href=\"/runs/{}?paused=1\">Pause this page to send it a {}</a></p>", page->id,
             has_model ? "message" : "signal");
        return;
    }
    if (takes_signals)
        write_signal_form(page);
    if (has_model)
        write_message_form(page);
}

int signal_read(struct page *page, struct error *err)
{
    json_open(&page->order, NULL, '{');
    json_put_str(&page->order, "name", form_value(page, "name"));
    if (form_put_json(page, &page->order, "value", err) < 0)
        return -1;
    json_close(&page->order, '}');
    return 0;
}

int message_read(struct page *page, struct error *err)
{
    json_open(&page->order, NULL, '{');
    json_put_str(&page->order, "text", form_value(page, "message"));
    json_put_bool(&page->order, "interrupt", form_has(page, "interrupt", "true"));
    json_close(&page->order, '}');
    return 0;
}
