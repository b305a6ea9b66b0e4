#include "server/machine/compare.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/agent/runtime_hint.h"

#include <ctype.h>
#include <string.h>

#define SHOWN_BYTES 2000
#define SHOWN_BEFORE 200
#define WORKER_FILE "<_reprise."

void compare_mask_addresses(struct buf *out, struct json value)
{
    static const char lead[] = " at 0x";

    if (!value.text)
        return;
    const char *at = value.text, *end = value.text + value.len;
    for (const char *found; (found = memmem(at, (size_t)(end - at), lead, strlen(lead)));) {
        const char *digits = found + strlen(lead), *after = digits;
        while (after < end && isxdigit((unsigned char)*after))
            after++;
        buf_add(out, at, (size_t)(digits - at));
        /* Shorter and longer numbers, such as offsets and account addresses, are data. */
        at = after - digits >= 6 && after - digits <= 16 ? after : digits;
    }
    buf_add(out, at, (size_t)(end - at));
}

/* Where the digits of a line number would be, after a file's name: in a warning, or in a traceback,
 * however often that has been quoted. */
static const char *line_number_after(const char *name_end)
{
    static const char lead[] = "\", line ";
    const char *quote = name_end + strspn(name_end, "\\");

    if (*name_end == ':')
        return name_end + 1;
    return strncmp(quote, lead, strlen(lead)) == 0 ? quote + strlen(lead) : NULL;
}

static void mask_worker_lines(struct buf *text)
{
    struct buf masked = {0};
    const char *at = buf_str(text);

    for (const char *found, *end;
         (found = strstr(at, WORKER_FILE)) && (end = strchr(found, '>'));) {
        const char *digits = line_number_after(++end);
        buf_add(&masked, at, (size_t)((digits ?: end) - at));
        at = digits ? digits + strspn(digits, "0123456789") : end;
    }
    buf_puts(&masked, at);
    buf_free(text);
    *text = masked;
}

/* Within a JSON string: past its next line break, or at its closing quote. */
static const char *after_line(const char *at)
{
    for (; *at && *at != '"'; at++)
        if (*at == '\\' && at[1] && *++at == 'n')
            return at + 1;
    return at;
}

/* The worker's own frames in a printed traceback differ between releases. */
static void mask(struct buf *out, struct json value)
{
    static const char lead[] = "File \\\"" WORKER_FILE;
    scoped_buf struct buf rest = {0};

    compare_mask_addresses(&rest, value);
    mask_worker_lines(&rest);
    const char *at = buf_str(&rest), *end = at + rest.len;
    for (const char *found; (found = strstr(at, lead)); at = after_line(found)) {
        while (found > at && (found[-1] == ' ' || found[-1] == '|'))
            found--;
        buf_add(out, at, (size_t)(found - at));
    }
    buf_add(out, at, (size_t)(end - at));
}

static bool alike(struct json a, struct json b)
{
    scoped_buf struct buf left = {0};
    scoped_buf struct buf right = {0};

    if (json_same(a, b) || (!json_present(a) && !json_present(b)))
        return true;
    mask(&left, a);
    mask(&right, b);
    return json_same(json_of(&left), json_of(&right));
}

bool compare_has_worker_frames(struct json value)
{
    return value.text && memmem(value.text, value.len, WORKER_FILE, strlen(WORKER_FILE));
}

bool compare_arguments_alike(struct json recorded, struct json made)
{
    scoped_buf struct buf left = {0}, right = {0};

    return json_canonical(&left, recorded, IGNORE_ERROR) == 0 &&
           json_canonical(&right, made, IGNORE_ERROR) == 0 &&
           alike(json_of(&left), json_of(&right));
}

static bool alike_in(struct json a, struct json b, const char *key)
{
    return alike(json_get(a, key), json_get(b, key));
}

static struct difference differs_in(struct json recorded, struct json replayed, const char *key)
{
    return (struct difference){key, json_get(recorded, key), json_get(replayed, key)};
}

struct difference compare_outcome(struct json recorded, struct json replayed)
{
    struct difference error = differs_in(recorded, replayed, "error");

    if (!alike_in(error.recorded, error.replayed, "code") ||
        !alike_in(error.recorded, error.replayed, "type"))
        return error;
    if (!alike_in(recorded, replayed, "final"))
        return differs_in(recorded, replayed, "final");
    return (struct difference){0};
}

/* The text of the message as far as the worker gave it, without its closing quote. */
static struct json own_words(struct json error)
{
    struct json message = json_get(error, "message");

    if (!json_is(json_get(error, "code"), "missing_dependency") || !json_present(message))
        return message;
    const char *hint =
        memmem(message.text, message.len, RUNTIME_HINT_START, strlen(RUNTIME_HINT_START));
    return (struct json){message.text, hint ? (size_t)(hint - message.text) : message.len - 1};
}

struct difference compare_output(struct json recorded, struct json replayed)
{
    /* Not the traceback or the result's repr, which vary with Python's version. */
    static const char *const fields[] = {"stdout", "stderr", "result"};
    struct difference error = differs_in(recorded, replayed, "error");

    /* Timing decides which of a command's steps gets which part of its output. */
    for (size_t i = json_get(recorded, "yielded").text ? 2 : 0; i < countof(fields); i++)
        if (!alike_in(recorded, replayed, fields[i]))
            return differs_in(recorded, replayed, fields[i]);
    return alike(own_words(error.recorded), own_words(error.replayed)) ? (struct difference){0}
                                                                       : error;
}

struct difference compare_artifacts(struct json recorded, struct json replayed)
{
    struct difference found = differs_in(recorded, replayed, "artifacts");

    return json_same(found.recorded, found.replayed) ? (struct difference){0} : found;
}

static void as_text(struct buf *out, struct json value)
{
    scoped_buf struct buf masked = {0};

    compare_mask_addresses(&masked, value);
    if (json_type(value) == JSON_STRING)
        json_decode(json_of(&masked), out);
    else
        buf_add(out, masked.data, masked.len);
}

static void put_excerpt(struct buf *out, const char *key, const struct buf *text, size_t from)
{
    size_t len = text->len - from < SHOWN_BYTES ? text->len - from : SHOWN_BYTES;
    scoped_buf struct buf excerpt = {0};

    buf_puts(&excerpt, from ? "..." : "");
    buf_add(&excerpt, buf_str(text) + from, len);
    buf_puts(&excerpt, from + len < text->len ? "..." : "");
    json_put_buf(out, key, &excerpt);
}

void difference_write(struct buf *out, const char *key, int step, const struct difference *found)
{
    scoped_buf struct buf recorded = {0};
    scoped_buf struct buf replayed = {0};
    size_t same = 0;

    json_open(out, key, '{');
    json_put_int(out, "step", step);
    json_put_str(out, "field", found->field);
    if (found->recorded.len <= SHOWN_BYTES && found->replayed.len <= SHOWN_BYTES) {
        json_put(out, "recorded", found->recorded);
        json_put(out, "replayed", found->replayed);
    } else {
        as_text(&recorded, found->recorded);
        as_text(&replayed, found->replayed);
        while (same < recorded.len && same < replayed.len &&
               recorded.data[same] == replayed.data[same])
            same++;
        size_t from = same > SHOWN_BEFORE ? same - SHOWN_BEFORE : 0;
        put_excerpt(out, "recorded", &recorded, from);
        put_excerpt(out, "replayed", &replayed, from);
    }
    json_close(out, '}');
}
