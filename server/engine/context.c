#include "server/engine/context.h"

#include "base/json_write.h"

/* `aside` joins the same message, since some chat templates insist that the roles alternate. */
static void put_message(struct buf *out, const char *role, struct json text, struct json aside)
{
    json_open(out, NULL, '{');
    json_put_str(out, "role", role);
    if (json_present(aside)) {
        scoped_buf struct buf joined = {0};
        json_decode(text, &joined);
        buf_puts(&joined, "\n\n");
        json_decode(aside, &joined);
        json_put_buf(out, "content", &joined);
    } else {
        json_put(out, "content", text);
    }
    json_close(out, '}');
}

void context_write(struct buf *out, const struct record *record)
{
    struct json told = json_get(record->prompt, "task");

    json_open(out, NULL, '[');
    put_message(out, "system", json_get(record->prompt, "system"), (struct json){0});
    for (int i = 0; i < record->step_count; i++) {
        const struct step *step = record->steps[i];
        put_message(out, "user", told, step->message);
        put_message(out, "assistant", json_get(step->proposal, "said"), (struct json){0});
        told = step->observation;
    }
    put_message(out, "user", told, record->message);
    json_close(out, ']');
}
