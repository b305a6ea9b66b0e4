#include "web/show.h"

#include "base/clock.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/text.h"

#include <string.h>

#define ONE_LINE 72
/* Deeper values stay on one line, so that indentation cannot multiply the size. */
#define MAX_INDENT 6
#define MAX_CHIPS 100
#define ID_TAIL 8

/* Escapes such as \u00e9 become characters, so that they read as what they are. */
static void add_scalar(struct buf *out, struct json value)
{
    scoped_buf struct buf text = {0};
    scoped_buf struct buf spelled = {0};

    if (json_type(value) != JSON_STRING) {
        buf_add(out, value.text, value.len);
        return;
    }
    json_decode(value, &text);
    json_put_buf(&spelled, NULL, &text);
    buf_add(out, spelled.data, spelled.len);
}

static void add_value(struct buf *out, struct json value, int depth, bool flat)
{
    bool object = json_type(value) == JSON_OBJECT;
    struct json key = {0}, item = {0};
    int count = 0;

    if (!object && json_type(value) != JSON_ARRAY) {
        add_scalar(out, value);
        return;
    }
    if (depth == MAX_INDENT) {
        buf_add(out, value.text, value.len);
        return;
    }
    flat |= value.len <= ONE_LINE;
    buf_putc(out, object ? '{' : '[');
    while (json_next(value, object ? &key : NULL, &item)) {
        buf_puts(out, !count++ ? "" : flat ? ", " : ",");
        if (!flat)
            buf_printf(out, "\n%*s", 2 * depth + 2, "");
        if (object) {
            add_scalar(out, key);
            buf_puts(out, ": ");
        }
        add_value(out, item, depth + 1, flat);
    }
    if (!flat)
        buf_printf(out, "\n%*s", 2 * depth, "");
    buf_putc(out, object ? '}' : ']');
}

/* A string's content, or another value's JSON. Returns whether that is all of it. */
static bool shortened(struct buf *out, struct json value, size_t limit)
{
    scoped_buf struct buf text = {0};

    if (!outline_decode(value, &text)) {
        buf_add(out, text.data, text.len);
        return false;
    }
    if (json_type(value) != JSON_STRING && json_present(value))
        buf_add(&text, value.text, value.len);
    text_shorten(out, buf_str(&text), text.len, limit);
    return text.len <= limit;
}

static void show_caption(struct html *out, const char *caption)
{
    if (caption)
        html(out, "<p class=\"caption\">{}</p>", caption);
}

bool show_prose(struct html *out, struct json text, size_t limit)
{
    scoped_buf struct buf shown = {0};
    bool whole = shortened(&shown, text, limit);
    size_t start = strspn(buf_str(&shown), "\n"), end = shown.len;

    while (end > start && shown.data[end - 1] == '\n')
        end--;
    if (end > start)
        html(out, "<p class=\"prose\">{}</p>", html_bytes(shown.data + start, end - start));
    return whole;
}

bool show_text(struct html *out, const char *caption, struct json text, size_t limit)
{
    scoped_buf struct buf shown = {0};
    bool whole = shortened(&shown, text, limit);

    if (shown.len) {
        show_caption(out, caption);
        html(out, "<pre><code>{}</code></pre>", &shown);
    }
    return whole;
}

static bool show_lines(struct html *out, const char *caption, struct json text, size_t limit,
                       bool diff)
{
    scoped_buf struct buf shown = {0};
    bool whole = shortened(&shown, text, limit);

    if (!shown.len)
        return true;
    show_caption(out, caption);
    /* Past a cut, numbers would be wrong. */
    html(out, "<pre class=\"lines{}\"><code>", MARKUP_IF(whole && !diff, " numbered"));
    for (const char *at = shown.data, *end = at + shown.len; at < end;) {
        const char *newline = memchr(at, '\n', (size_t)(end - at));
        size_t len = (size_t)((newline ? newline + 1 : end) - at);
        html(out, "<span{}{}>{}</span>", MARKUP_IF(diff && *at == '+', " class=\"plus\""),
             MARKUP_IF(diff && *at == '-', " class=\"minus\""), html_bytes(at, len));
        at += len;
    }
    html(out, "</code></pre>");
    return whole;
}

bool show_code(struct html *out, const char *caption, struct json code, size_t limit)
{
    return show_lines(out, caption, code, limit, false);
}

void show_code_against(struct html *out, struct json code, struct json other, size_t limit)
{
    scoped_buf struct buf ours = {0};
    scoped_buf struct buf theirs = {0};
    scoped_map struct map known = {0};
    bool whole = shortened(&ours, code, limit);

    shortened(&theirs, other, limit);
    if (!ours.len)
        return;
    for (char *rest = theirs.data, *line; (line = strsep(&rest, "\n"));)
        map_put(&known, line, line);
    html(out, "<pre class=\"lines{}\"><code>", MARKUP_IF(whole, " numbered"));
    for (char *rest = ours.data, *line; rest && *rest && (line = strsep(&rest, "\n"));)
        html(out, "<span{}>{}\n</span>", MARKUP_IF(!map_get(&known, line), " class=\"changed\""),
             line);
    html(out, "</code></pre>");
}

bool show_diff(struct html *out, const char *caption, struct json diff, size_t limit)
{
    return show_lines(out, caption, diff, limit, true);
}

bool show_value(struct html *out, const char *caption, struct json value, size_t limit)
{
    scoped_buf struct buf text = {0};
    struct large_value large;

    if (json_type(value) == JSON_STRING && outline_find(value, &large))
        return show_text(out, caption, value, limit);
    if (!json_present(value))
        return true;
    if (value.len <= limit)
        add_value(&text, value, 0, false);
    else
        text_shorten(&text, value.text, value.len, limit);
    show_caption(out, caption);
    html(out, "<pre><code>{}</code></pre>", &text);
    return value.len <= limit;
}

bool show_hides_something(struct json text)
{
    scoped_buf struct buf plain = {0};
    scoped_buf struct buf visible = {0};

    json_decode(text, &plain);
    text_visible(&visible, buf_str(&plain), plain.len);
    return visible.len != plain.len;
}

void show_excerpt(struct html *out, struct json value, size_t limit)
{
    scoped_buf struct buf text = {0};

    if (json_type(value) == JSON_STRING)
        outline_decode(value, &text);
    else if (value.len > SHOW_BRIEF)
        buf_add(&text, value.text, SHOW_BRIEF);
    else if (json_present(value))
        add_value(&text, value, 0, true);
    size_t len = text.len < limit ? text.len : limit;
    while (len && len < text.len && (text.data[len] & 0xC0) == 0x80)
        len--;
    html(out, "{}{}", html_bytes(text.data, len), len < text.len ? "…" : "");
}

void show_chips(struct html *out, struct json names)
{
    size_t count = 0;

    json_each (name, names) {
        if (++count > MAX_CHIPS)
            continue;
        html(out, "<code class=\"chip\">");
        show_excerpt(out, name, 300);
        html(out, "</code> ");
    }
    if (count > MAX_CHIPS)
        html(out, "and {} more", count - MAX_CHIPS);
}

static const char *tone_of(struct json status)
{
    if (choice_index(status, FIELDS("succeeded", "identical", "promoted")) >= 0)
        return "good";
    if (choice_index(status, FIELDS("failed", "diverged", "denied", "rejected", "stopped")) >= 0)
        return "bad";
    if (choice_index(status, FIELDS("waiting", "unknown", "inconclusive", "missed")) >= 0)
        return "warn";
    return json_is(status, "running") ? "info" : "";
}

void show_status(struct html *out, struct json status)
{
    if (json_present(status))
        html(out, "<span class=\"badge {}\">{}</span> ", tone_of(status), status);
}

/* Ids begin with the time, so it is their ends that tell them apart. */
void show_run_link(struct html *out, struct json id)
{
    char text[64];
    size_t len = strlen(json_copy(id, text, sizeof(text)));

    html(out, "<a class=\"id\" href=\"/runs/{}\" title=\"{}\">…{}</a>", text, text,
         text + (len > ID_TAIL ? len - ID_TAIL : 0));
}

void show_run_title(struct html *out, struct json run, size_t limit)
{
    struct json task = json_get(run, "task");

    if (json_present(task))
        show_excerpt(out, task, limit);
    else
        html(out, "Script");
}

void show_time(struct html *out, struct json time)
{
    int64_t ago = (clock_unix_ms() - json_time(time)) / 1000;
    int64_t minutes = llabs(ago) / 60;
    char text[TIME_TEXT_SIZE];

    html(out, "<time datetime=\"{}\" title=\"{}\">", time, time);
    if (minutes >= 48 * 60 && ago < 0)
        html(out, "in {} days", (minutes + 12 * 60) / (24 * 60));
    else if (minutes >= 48 * 60)
        html(out, "{}", html_bytes(text, strcspn(json_copy(time, text, sizeof(text)), "T")));
    else if (minutes == 0)
        html(out, "{}", ago < 0 ? "within a minute" : "just now");
    else
        html(out, "{}{} {}{}", ago < 0 ? "in " : "", minutes < 120 ? minutes : minutes / 60,
             minutes < 120 ? "min" : "h", ago < 0 ? "" : " ago");
    html(out, "</time>");
}

bool show_holdup(struct html *out, struct json run)
{
    struct json blocker = json_get(run, "blocked_by"), start_at = json_get(run, "start_at");

    if (json_present(blocker)) {
        html(out, "Waiting for ");
        show_run_link(out, blocker);
        html(out, ", which has the same concurrency key.");
        return true;
    }
    if (!json_is(json_get(run, "status"), "queued") || json_time(start_at) <= clock_unix_ms())
        return false;
    html(out, "Starts ");
    show_time(out, start_at);
    html(out, ".");
    return true;
}

void show_duration(struct html *out, int64_t ms)
{
    int64_t seconds = ms / 1000;

    if (ms < 1000)
        html(out, "{} ms", ms < 0 ? 0 : ms);
    else if (seconds < 60)
        html(out, "{}.{} s", seconds, ms % 1000 / 100);
    else if (seconds < 3600)
        html(out, "{} min {} s", seconds / 60, seconds % 60);
    else
        html(out, "{} h {} min", seconds / 3600, seconds % 3600 / 60);
}

void show_size(struct html *out, int64_t bytes)
{
    if (bytes < (int64_t)(10 * KIB))
        show_count(out, bytes, "byte");
    else if (bytes < (int64_t)(10 * MIB))
        html(out, "{} KiB", bytes / (int64_t)KIB);
    else
        html(out, "{} MiB", bytes / (int64_t)MIB);
}

void show_count(struct html *out, int64_t count, const char *noun)
{
    html(out, "{} {}{}", count, noun, count == 1 ? "" : "s");
}
