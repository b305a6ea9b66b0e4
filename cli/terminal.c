#include "cli/terminal.h"

#include "base/json/write.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

void say(FILE *out, const char *format, ...)
{
    scoped_buf struct buf shown = {0};
    va_list args;
    char *text;

    va_start(args, format);
    int len = vasprintf(&text, format, args);
    va_end(args);
    if (len < 0)
        abort();
    text_visible(&shown, text, (size_t)len);
    free(text);
    fputs(buf_str(&shown), out);
}

static void add_json(struct buf *out, struct json value)
{
    scoped_buf struct buf text = {0};
    uint32_t character;

    json_minify(&text, value);
    for (size_t at = 0, size; at < text.len; at += size) {
        size = utf8_decode(text.data + at, text.len - at, &character);
        if (!text_is_invisible(character))
            buf_add(out, text.data + at, size);
        else if (character < 0x10000)
            buf_printf(out, "\\u%04x", character);
        else
            buf_printf(out, "\\u%04x\\u%04x", 0xD800 + ((character - 0x10000) >> 10),
                       0xDC00 + (character & 0x3FF));
    }
}

static void add_value(struct buf *out, struct json value)
{
    scoped_buf struct buf text = {0};

    if (json_type(value) != JSON_STRING) {
        add_json(out, value);
        return;
    }
    json_decode(value, &text);
    text_visible(out, buf_str(&text), text.len);
}

void say_block(FILE *out, const char *prefix, struct json value)
{
    scoped_buf struct buf text = {0}, lines = {0};

    if (json_present(value))
        add_value(&text, value);
    for (const char *line = buf_str(&text); *line;) {
        size_t len = strcspn(line, "\n");
        buf_printf(&lines, "%s%.*s\n", prefix, (int)len, line);
        line += len + (line[len] == '\n');
    }
    fputs(buf_str(&lines), out);
}

void say_json(FILE *out, struct json value)
{
    scoped_buf struct buf text = {0};

    add_json(&text, value);
    fprintf(out, "%s\n", buf_str(&text));
}

char *one_line(struct json value, size_t width)
{
    struct buf text = {0};
    uint32_t character;
    size_t at = 0;

    add_value(&text, value);
    for (; at < text.len && width > 0; width--) {
        if (text.data[at] == '\n' || text.data[at] == '\t')
            text.data[at] = ' ';
        at += utf8_decode(text.data + at, text.len - at, &character);
    }
    if (at < text.len) {
        buf_truncate(&text, at);
        buf_puts(&text, "...");
    }
    return buf_take(&text);
}
