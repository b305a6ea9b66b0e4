#include "base/io/secrets.h"

#include "base/json/fields.h"
#include "base/json/scan.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"

#include <ctype.h>
#include <string.h>

#define EXCERPT_MAX 600

static void add_spelling(struct secrets *secrets, const char *value)
{
    size_t at = secrets->count;

    for (size_t i = 0; i < secrets->count; i++)
        if (strcmp(secrets->values[i], value) == 0)
            return;
    *array_push(secrets->values, secrets->count) = NULL;
    for (; at > 0 && strlen(secrets->values[at - 1]) < strlen(value); at--)
        secrets->values[at] = secrets->values[at - 1];
    secrets->values[at] = xstrdup(value);
}

void secrets_add(struct secrets *secrets, const char *value)
{
    scoped_buf struct buf percent = {0};
    scoped_buf struct buf escaped = {0};

    if (strlen(value) < SECRET_SHORTEST)
        return;
    for (const char *at = value; *at; at++) {
        bool plain = isalnum((unsigned char)*at) || strchr("-._~", *at);
        buf_printf(&percent, plain ? "%c" : "%%%02X", (unsigned char)*at);
        buf_printf(&escaped, "%s%c", strchr("\"\\/", *at) ? "\\" : "", *at);
    }
    add_spelling(secrets, value);
    add_spelling(secrets, buf_str(&percent));
    add_spelling(secrets, buf_str(&escaped));
}

void secrets_add_all(struct secrets *secrets, const struct secrets *others)
{
    for (size_t i = 0; i < others->count; i++)
        add_spelling(secrets, others->values[i]);
}

void secrets_remove(struct secrets *secrets, const char *value)
{
    size_t kept = 0;

    for (size_t i = 0; i < secrets->count; i++) {
        if (strcmp(secrets->values[i], value) == 0)
            free(secrets->values[i]);
        else
            secrets->values[kept++] = secrets->values[i];
    }
    secrets->count = kept;
}

void secrets_free(struct secrets *secrets)
{
    for (size_t i = 0; i < secrets->count; i++)
        free(secrets->values[i]);
    free(secrets->values);
    *secrets = (struct secrets){0};
}

static bool scrub_one(const char *secret, struct buf *text)
{
    const char *at = buf_str(text);
    const char *end = at + text->len;
    size_t len = strlen(secret);
    struct buf clean = {0};

    for (const char *hit; (hit = memmem(at, (size_t)(end - at), secret, len)); at = hit + len) {
        buf_add(&clean, at, (size_t)(hit - at));
        buf_puts(&clean, "[secret]");
    }
    if (!clean.data)
        return false;
    buf_add(&clean, at, (size_t)(end - at));
    buf_free(text);
    *text = clean;
    return true;
}

bool secrets_scrub(const struct secrets *secrets, size_t shortest, struct buf *text)
{
    bool found = false;

    for (size_t i = 0; i < secrets->count && strlen(secrets->values[i]) >= shortest; i++)
        found |= scrub_one(secrets->values[i], text);
    return found;
}

void secrets_scrub_json(const struct secrets *secrets, struct json value, struct buf *out)
{
    scoped_buf struct buf text = {0};
    struct json token = {0};
    const char *copied = value.text;

    while (secrets->count && json_next_scalar(value, &token)) {
        buf_truncate(&text, 0);
        if (json_type(token) == JSON_NUMBER)
            buf_add(&text, token.text, token.len);
        json_decode(token, &text);
        if (!secrets_scrub(secrets, SECRET_SHORTEST, &text))
            continue;
        scoped_buf struct buf string = {0};
        json_put_buf(&string, NULL, &text);
        buf_add(out, copied, (size_t)(token.text - copied));
        buf_add(out, string.data, string.len);
        copied = token.text + token.len;
    }
    buf_add(out, copied, value.len - (size_t)(copied - value.text));
}

/* The end of the tag at `at`, or of the whole element if its content is not prose. */
static const char *skip_markup(const char *at)
{
    const char *closer = strncasecmp(at, "<style", 6) == 0    ? "</style"
                         : strncasecmp(at, "<script", 7) == 0 ? "</script"
                                                              : "<";
    const char *last_tag = strcasestr(at, closer);
    const char *end = last_tag ? strchr(last_tag, '>') : NULL;

    return end ? end + 1 : at + strlen(at);
}

static void flatten(const char *at, struct buf *line)
{
    bool markup = at[strspn(at, " \t\r\n")] == '<';
    bool gap = false;

    while (*at) {
        if (isspace((unsigned char)*at) || (markup && *at == '<')) {
            at = *at == '<' ? skip_markup(at) : at + 1;
            gap = line->len > 0;
            continue;
        }
        if (gap)
            buf_putc(line, ' ');
        buf_putc(line, *at++);
        gap = false;
    }
}

char *secrets_excerpt(const struct secrets *secrets, const struct buf *words)
{
    scoped_buf struct buf text = {0};
    scoped_buf struct buf line = {0};
    struct buf excerpt = {0};
    struct json value;

    if (json_parse(buf_str(words), words->len, &value, IGNORE_ERROR) == 0)
        secrets_scrub_json(secrets, value, &text);
    else
        buf_add(&text, words->data, words->len);
    /* Before the cut, which could leave half of a secret. */
    secrets_scrub(secrets, SECRET_SHORTEST, &text);
    flatten(buf_str(&text), &line);
    text_visible(&excerpt, buf_str(&line), line.len < 2 * KIB ? line.len : 2 * KIB);
    if (excerpt.len > EXCERPT_MAX) {
        size_t keep = EXCERPT_MAX;
        while ((excerpt.data[keep] & 0xC0) == 0x80)
            keep--;
        buf_truncate(&excerpt, keep);
        buf_puts(&excerpt, "...");
    }
    return buf_take(&excerpt);
}

static bool ends_with(const char *word, const char *end)
{
    return strlen(word) >= strlen(end) && strcmp(word + strlen(word) - strlen(end), end) == 0;
}

/* "key" and "pass" start many words, and end a few. */
static bool has_short_stem(const char *word, const char *stem)
{
    const char *at = strstr(word, stem);

    if (!at ||
        text_is_among(word, FIELDS("monkey", "donkey", "turkey", "hockey", "jockey", "whiskey",
                                   "hotkey", "turnkey", "sortkey", "bypass", "compass", "surpass",
                                   "overpass", "underpass", "trespass", "encompass")))
        return false;
    return ends_with(word, stem) ||
           text_is_among(at + strlen(stem), FIELDS("s", "id", "v", "val", "value", "hash", "code",
                                                   "data", "str", "string", "phrase", "word",
                                                   "words", "wd", "wort", "pair", "header"));
}

/* Both are in lower case. Words may be run together, as in "apikey". */
static bool is_secret_word(const char *word, const char *previous)
{
    static const char *const stems[][2] = {
        {"token", "tokeni"}, {"secret", "secretar"}, {"cookie"},
        {"signature"},       {"credential"},         {"passw"},
        {"apikey"},          {"authoriz"},           {"authoris"},
    };

    if (strcmp(word, "key") == 0)
        return !text_is_among(previous, FIELDS("sort", "order", "group", "partition", "foreign",
                                               "row", "cache", "issue"));
    if (strcmp(word, "tokens") == 0)
        return !text_is_among(previous, FIELDS("max", "min", "num", "new", "input", "output"));
    for (size_t i = 0; i < countof(stems); i++)
        if (strstr(word, stems[i][0]) && !(stems[i][1] && strstr(word, stems[i][1])))
            return true;
    if (strstr(word, "auth") && !strstr(word, "author") && !ends_with(word, "authentic"))
        return true;
    return !strstr(word, "keyword") &&
           (has_short_stem(word, "key") || has_short_stem(word, "pass"));
}

bool secrets_named_like_one(const char *name)
{
    scoped_buf struct buf word = {0}, previous = {0};

    for (const char *at = name; *at; at++) {
        if (!isalpha((unsigned char)*at))
            continue;
        buf_putc(&word, (char)tolower((unsigned char)*at));
        if (isalpha((unsigned char)at[1]) &&
            !(islower((unsigned char)*at) && isupper((unsigned char)at[1])))
            continue;
        if (is_secret_word(word.data, buf_str(&previous)))
            return true;
        buf_free(&previous);
        previous = word;
        word = (struct buf){0};
    }
    return false;
}
