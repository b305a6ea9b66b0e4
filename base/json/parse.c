/* The validator: the only code that meets JSON text not yet known to be well formed. */
#include "base/json/json.h"
#include "base/text.h"

#include <ctype.h>
#include <string.h>

struct parser {
    const char *start, *at, *end;
    int max_depth;
    struct error *err;
};

static int fail(const struct parser *p, const char *code, const char *problem)
{
    size_t line = 1;
    const char *line_start = p->start;

    for (const char *c = p->start; c < p->at; c++) {
        if (*c == '\n') {
            line++;
            line_start = c + 1;
        }
    }
    return error_set(p->err, ERR_INVALID, code, "%s at line %zu, column %zu%s", problem, line,
                     (size_t)(p->at - line_start) + 1,
                     p->at == p->end ? ", where the text ends" : "");
}

static int peek(const struct parser *p)
{
    return p->at < p->end ? (unsigned char)*p->at : -1;
}

static bool accept(struct parser *p, int byte)
{
    if (peek(p) != byte)
        return false;
    p->at++;
    return true;
}

static bool accept_word(struct parser *p, const char *word)
{
    size_t len = strlen(word);

    if ((size_t)(p->end - p->at) < len || memcmp(p->at, word, len) != 0)
        return false;
    p->at += len;
    return true;
}

static void skip_space(struct parser *p)
{
    while (accept(p, ' ') || accept(p, '\n') || accept(p, '\r') || accept(p, '\t'))
        continue;
}

static bool accept_digits(struct parser *p)
{
    const char *first = p->at;

    while (isdigit(peek(p)))
        p->at++;
    return p->at > first;
}

static int parse_number(struct parser *p)
{
    accept(p, '-');
    bool valid = accept(p, '0') || accept_digits(p);
    if (valid && accept(p, '.'))
        valid = accept_digits(p);
    if (valid && (accept(p, 'e') || accept(p, 'E'))) {
        if (!accept(p, '+'))
            accept(p, '-');
        valid = accept_digits(p);
    }
    return valid ? 0 : fail(p, "invalid_json", "invalid JSON: expected a digit");
}

static int parse_escape(struct parser *p)
{
    if (accept(p, 'u')) {
        for (int i = 0; i < 4; i++, p->at++)
            if (!isxdigit(peek(p)))
                return fail(p, "invalid_json", "invalid JSON: \\u needs four hexadecimal digits");
        return 0;
    }
    if (peek(p) <= 0 || !strchr("\"\\/bfnrt", peek(p)))
        return fail(p, "invalid_json", "invalid JSON: unknown escape (write \\\\ for a backslash)");
    p->at++;
    return 0;
}

/* Passes the ASCII that stands for itself in a string. */
static void skip_plain(struct parser *p)
{
    const char *at = p->at;

    while (at < p->end && (signed char)*at >= 0x20 && *at != '"' && *at != '\\')
        at++;
    p->at = at;
}

static int parse_string(struct parser *p)
{
    uint32_t character;

    if (!accept(p, '"'))
        return fail(p, "invalid_json", "invalid JSON: expected a name in double quotes");
    for (skip_plain(p); !accept(p, '"'); skip_plain(p)) {
        int byte = peek(p);
        if (byte < 0)
            return fail(p, "invalid_json", "invalid JSON: unclosed string");
        if (byte < 0x20)
            return fail(p, "invalid_json",
                        "invalid JSON: unescaped line break or control character");
        size_t size = byte < 0x80 ? 1 : utf8_decode(p->at, (size_t)(p->end - p->at), &character);
        if (!size)
            return fail(p, "invalid_utf8", "the text is not UTF-8");
        p->at += size;
        if (byte == '\\' && parse_escape(p) < 0)
            return -1;
    }
    return 0;
}

static int parse_value(struct parser *p, int depth);

static int parse_container(struct parser *p, int depth, bool is_object)
{
    int closer = is_object ? '}' : ']';

    if (depth >= p->max_depth)
        return error_set(p->err, ERR_INVALID, "json_too_deep",
                         "JSON is nested deeper than %d levels", p->max_depth);
    p->at++;
    skip_space(p);
    if (accept(p, closer))
        return 0;
    do {
        skip_space(p);
        if (is_object) {
            if (parse_string(p) < 0)
                return -1;
            skip_space(p);
            if (!accept(p, ':'))
                return fail(p, "invalid_json", "invalid JSON: expected ':'");
            skip_space(p);
        }
        if (parse_value(p, depth + 1) < 0)
            return -1;
        skip_space(p);
    } while (accept(p, ','));
    if (accept(p, closer))
        return 0;
    return fail(p, "invalid_json",
                is_object ? "invalid JSON: expected ',' or '}'"
                          : "invalid JSON: expected ',' or ']'");
}

static int parse_value(struct parser *p, int depth)
{
    int byte = peek(p);

    if (byte == '{' || byte == '[')
        return parse_container(p, depth, byte == '{');
    if (byte == '"')
        return parse_string(p);
    if (byte == '-' || isdigit(byte))
        return parse_number(p);
    if (accept_word(p, "null") || accept_word(p, "true") || accept_word(p, "false"))
        return 0;
    if (!utf8_valid(p->at, (size_t)(p->end - p->at)))
        return fail(p, "invalid_utf8", "the text is not UTF-8; reading stopped");
    return fail(p, "invalid_json", "invalid JSON: expected a value");
}

static int parse(const char *text, size_t len, int max_depth, struct json *out, struct error *err)
{
    text = text ? text : "";
    struct parser p = {text, text, text + len, max_depth, err};

    *out = (struct json){0};
    accept_word(&p, "\xEF\xBB\xBF");
    skip_space(&p);
    const char *first = p.at;
    if (parse_value(&p, 0) < 0)
        return -1;
    const char *last = p.at;
    skip_space(&p);
    if (p.at != p.end)
        return fail(&p, "invalid_json", "invalid JSON: more text after the value");
    *out = (struct json){first, (size_t)(last - first)};
    return 0;
}

int json_parse(const char *text, size_t len, struct json *out, struct error *err)
{
    return parse(text, len, JSON_MAX_DEPTH, out, err);
}

int json_parse_wrapped(const char *text, size_t len, struct json *out, struct error *err)
{
    return parse(text, len, JSON_MAX_WRAPPED_DEPTH, out, err);
}
