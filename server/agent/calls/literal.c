#include "server/agent/calls/literal.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"

#include <ctype.h>
#include <string.h>

/* Leaves room for what a call wraps around its arguments. */
#define MAX_DEPTH (JSON_MAX_DEPTH - 8)
#define SPACE " \t\r\n"

struct reader {
    const char *at;
    bool bare_keys;
    struct buf *out;
};

static bool take(struct reader *reader, const char *text)
{
    bool found = strncmp(reader->at, text, strlen(text)) == 0;

    reader->at += found ? strlen(text) : 0;
    return found;
}

static bool take_spaced(struct reader *reader, const char *text)
{
    reader->at += strspn(reader->at, SPACE);
    return take(reader, text);
}

static bool take_hex(struct reader *reader, size_t count, uint32_t *value)
{
    char digits[9] = "";

    for (size_t i = 0; i < count; i++) {
        if (!isxdigit((unsigned char)reader->at[i]))
            return false;
        digits[i] = reader->at[i];
    }
    reader->at += count;
    *value = (uint32_t)strtoul(digits, NULL, 16);
    return true;
}

/* After the backslash. */
static bool read_escape(struct reader *reader, struct buf *text)
{
    static const char letters[] = "nrtbf\\/'\"", meanings[] = "\n\r\t\b\f\\/'\"";
    char letter = *reader->at;
    uint32_t character, low;

    if (!letter)
        return false;
    reader->at++;
    if (strchr(letters, letter)) {
        buf_putc(text, meanings[strchr(letters, letter) - letters]);
        return true;
    }
    size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (!digits || !take_hex(reader, digits, &character) || character > 0x10FFFF)
        return false;
    if (character >> 10 == 0xD800 >> 10) {
        if (!take(reader, "\\u") || !take_hex(reader, 4, &low) || low >> 10 != 0xDC00 >> 10)
            return false;
        character = 0x10000 + ((character & 0x3FF) << 10 | (low & 0x3FF));
    }
    utf8_encode(text, character >> 10 == 0xDC00 >> 10 ? UNICODE_REPLACEMENT : character);
    return true;
}

void literal_add_string(struct buf *out, const char *text, size_t len)
{
    scoped_buf struct buf quoted = {0};

    json_put_text(&quoted, NULL, text, len);
    buf_add(out, quoted.data, quoted.len);
}

/* Gives the quote that opens a string, or NULL. */
static const char *take_quote(struct reader *reader)
{
    static const char *const quotes[] = {"\"\"\"", "'''", "\"", "'", "<|\"|>", "<escape>"};

    for (size_t i = 0; i < countof(quotes); i++)
        if (take(reader, quotes[i]))
            return quotes[i];
    return NULL;
}

static bool read_string(struct reader *reader, const char *quote)
{
    scoped_buf struct buf text = {0};

    while (*reader->at != *quote || !take(reader, quote)) {
        if (!*reader->at)
            return false;
        char byte = *reader->at++;
        if (byte != '\\' || *quote == '<')
            buf_putc(&text, byte);
        else if (!read_escape(reader, &text))
            return false;
    }
    literal_add_string(reader->out, buf_str(&text), text.len);
    return true;
}

static bool read_key(struct reader *reader)
{
    reader->at += strspn(reader->at, SPACE);
    const char *quote = take_quote(reader), *start = reader->at;

    if (quote)
        return read_string(reader, quote);
    while (reader->bare_keys && (isalnum((unsigned char)*reader->at) || *reader->at == '_'))
        reader->at++;
    literal_add_string(reader->out, start, (size_t)(reader->at - start));
    return reader->at > start;
}

static bool read_scalar(struct reader *reader)
{
    static const char *const words[][2] = {{"true", "True"}, {"false", "False"}, {"null", "None"}};
    size_t len = strspn(reader->at, "0123456789+-.eE");
    struct json number;

    for (size_t i = 0; i < countof(words); i++) {
        if (take(reader, words[i][0]) || take(reader, words[i][1])) {
            buf_puts(reader->out, words[i][0]);
            return true;
        }
    }
    if (!len || json_parse(reader->at, len, &number, IGNORE_ERROR) < 0)
        return false;
    buf_add(reader->out, reader->at, len);
    reader->at += len;
    return true;
}

static bool read_value(struct reader *reader, int depth)
{
    bool is_object = take_spaced(reader, "{");

    if (!is_object && !take(reader, "[")) {
        const char *quote = take_quote(reader);
        return quote ? read_string(reader, quote) : read_scalar(reader);
    }
    const char *closer = is_object ? "}" : "]";
    buf_putc(reader->out, is_object ? '{' : '[');
    for (bool first = true; !take_spaced(reader, closer); first = false) {
        if (depth == MAX_DEPTH || (!first && !take(reader, ",")))
            return false;
        if (take_spaced(reader, closer))
            break;
        buf_puts(reader->out, first ? "" : ",");
        if (is_object && (!read_key(reader) || !take_spaced(reader, ":")))
            return false;
        buf_puts(reader->out, is_object ? ":" : "");
        if (!read_value(reader, depth + 1))
            return false;
    }
    buf_puts(reader->out, closer);
    return true;
}

bool literal_read(const char **at, bool bare_keys, struct buf *out)
{
    struct reader reader = {*at, bare_keys, out};
    size_t len = out->len;
    bool read = read_value(&reader, 0);

    if (!read)
        buf_truncate(out, len);
    *at = reader.at;
    return read;
}

bool literal_read_whole(const struct buf *text, struct buf *out)
{
    const char *at = buf_str(text);
    size_t len = out->len;

    if (literal_read(&at, false, out) && at + strspn(at, SPACE) == text->data + text->len)
        return true;
    buf_truncate(out, len);
    return false;
}
