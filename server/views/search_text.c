#include "server/views/search_text.h"

#include "base/mem.h"
#include "base/text.h"

#include <string.h>

#define PER_FIELD (16 * KIB)
#define PER_STEP_FIELD (2 * KIB)
#define PER_RUN (128 * KIB)

/* Strings are decoded at any depth, since an escape such as \n would join two words. */
static void add_value(struct buf *out, struct json value, int depth)
{
    if (json_type(value) == JSON_STRING) {
        scoped_free char *text = json_strdup(value);
        buf_puts(out, text);
        buf_putc(out, '\n');
    } else if (json_type(value) == JSON_NUMBER) {
        buf_printf(out, "%.*s\n", (int)value.len, value.text);
    }
    if (depth == 0)
        return;
    json_each (item, value)
        if (out->len < PER_RUN)
            add_value(out, item, depth - 1);
    json_each_member (key, item, value) {
        if (out->len < PER_RUN) {
            add_value(out, key, 0);
            add_value(out, item, depth - 1);
        }
    }
}

/* A place at or just before `at`, in a string's text, that is not inside an escape. */
static const char *between_escapes(const char *at)
{
    const char *backslash = memrchr(at - 5, '\\', 5), *first = backslash;

    while (first && first[-1] == '\\')
        first--;
    return backslash ? backslash - (backslash - first) % 2 : at;
}

static void add(struct buf *out, struct json value, size_t limit)
{
    size_t margin = 6 * limit; /* An escape takes at most six bytes for one. */
    scoped_buf struct buf ends = {0};
    scoped_buf struct buf text = {0};

    if (out->len >= PER_RUN)
        return;
    /* Only the ends of a long string are kept, so its middle is not decoded. */
    if (json_type(value) == JSON_STRING && value.len > 3 * margin) {
        const char *end = value.text + value.len, *tail = between_escapes(end - margin);
        buf_add(&ends, value.text, (size_t)(between_escapes(value.text + margin) - value.text));
        buf_add(&ends, tail, (size_t)(end - tail));
        value = json_of(&ends);
    }
    add_value(&text, value, 8);
    text_shorten(out, buf_str(&text), text.len, limit);
}

void search_text_of_request(struct buf *out, const struct record *record)
{
    buf_printf(out, "%s\n", record->id);
    add(out, json_get(record->created, "task"), PER_FIELD);
    add(out, json_get(record->created, "metadata"), PER_FIELD);
}

void search_text_of_outcome(struct buf *out, const struct record *record)
{
    struct json error = json_get(record->finished, "error");

    add(out, json_get(record->finished, "answer"), PER_FIELD);
    add(out, json_get(error, "code"), PER_FIELD);
    add(out, json_get(error, "message"), PER_FIELD);
    for (int i = record->earlier.steps; i < record->step_count && out->len < PER_RUN; i++) {
        const struct step *step = record->steps[i];
        add(out, json_get(step->start.text ? step->start : step->proposal, "code"), PER_STEP_FIELD);
        add(out, json_get(json_get(step->outcome, "error"), "message"), PER_STEP_FIELD);
        add(out, json_get(step->outcome, "stdout"), PER_STEP_FIELD);
        add(out, json_get(step->outcome, "stderr"), PER_STEP_FIELD);
    }
}
