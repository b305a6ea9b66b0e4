/* A write beside the earlier one that it may repeat. */
#include "web/pages.h"
#include "web/show.h"

static void write_side(struct html *out, const char *caption, struct json value)
{
    html(out, "<div>");
    if (json_present(value))
        show_value(out, caption, value, SHOW_BRIEF);
    else
        html(out, "<p class=\"caption\">{}</p><p class=\"quiet\">None</p>", caption);
    html(out, "</div>");
}

void write_differences(struct html *out, struct json differences)
{
    json_each_member (name, sides, differences) {
        html(out, "<p>They differ in <code class=\"chip\">{}</code></p><div class=\"pair\">", name);
        write_side(out, "Earlier", json_get(sides, "earlier"));
        write_side(out, "This call", json_get(sides, "now"));
        html(out, "</div>");
    }
}

bool write_earlier(struct html *out, struct json earlier)
{
    struct json error = json_get(json_get(earlier, "error"), "message");
    struct json result = json_get(earlier, "result"), sent_at = json_get(earlier, "sent_at");
    struct json stopped = json_get(earlier, "sender_stopped");

    html(out, "<dl><dt>Outcome</dt><dd>");
    show_status(out, json_get(earlier, "outcome"));
    /* In full, to be looked up in the service's log. */
    html(out, "</dd><dt>First sent</dt><dd><time>{}</time> by call {} of ", sent_at,
         json_get(earlier, "call"));
    show_run_link(out, json_get(earlier, "run"));
    html(out, "</dd><dt>Sends</dt><dd>{}</dd><dt>Idempotency key</dt><dd><code>{}</code></dd>",
         json_get(earlier, "sends"), json_get(earlier, "key"));
    if (json_present(stopped))
        html(out, "<dt>Sender</dt><dd>Server {} {}</dd>", json_get(earlier, "may_arrive_from"),
             json_true(stopped)
                 ? JSON_LITERAL("\"has stopped, and can send no more of it\"")
                 : JSON_LITERAL("\"is not known to have stopped, so it may yet arrive\""));
    html(out, "</dl>");
    bool whole = show_value(out, "What was sent", json_get(earlier, "arguments"), SHOW_FULL);
    show_text(out, "What came back", error, SHOW_FULL);
    show_value(out, json_present(error) ? NULL : "What came back", result, SHOW_FULL);
    return whole;
}
