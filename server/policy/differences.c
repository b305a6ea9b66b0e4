/* How two writes differ, for the person who must tell whether they are the same one. */
#include "server/policy/identity.h"

#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/policy/plain_request.h"

#include <string.h>

#define SHOWN_BYTES 1000
#define SHOWN_BEFORE 100
#define SHOWN_ARGUMENTS 64

static bool same_bytes(const struct buf *a, const struct buf *b)
{
    return a->len == b->len && memcmp(buf_str(a), buf_str(b), a->len) == 0;
}

/* Moves a position back to the start of its character. */
static size_t character_start(const struct buf *text, size_t at)
{
    for (int i = 0; i < 3 && at && at < text->len && (text->data[at] & 0xC0) == 0x80; i++)
        at--;
    return at;
}

static void put_excerpt(struct buf *out, const char *key, const struct buf *text, size_t from)
{
    size_t to = text->len - from < SHOWN_BYTES ? text->len : from + SHOWN_BYTES;
    scoped_buf struct buf excerpt = {0};

    from = character_start(text, from);
    buf_puts(&excerpt, from ? "..." : "");
    buf_add(&excerpt, buf_str(text) + from, character_start(text, to) - from);
    buf_puts(&excerpt, to < text->len ? "..." : "");
    json_put_buf(out, key, &excerpt);
}

/* Writes nothing if the two are equal. Long ones become text, cut to where they part. */
static void put_pair(struct buf *out, const char *key, const struct buf *earlier,
                     const struct buf *now, bool are_json)
{
    bool fit = earlier->len <= SHOWN_BYTES && now->len <= SHOWN_BYTES;
    size_t same = 0;

    if (same_bytes(earlier, now))
        return;
    while (same < earlier->len && same < now->len && earlier->data[same] == now->data[same])
        same++;
    size_t from = !fit && same > SHOWN_BEFORE ? same - SHOWN_BEFORE : 0;
    json_open(out, key, '{');
    if (are_json && fit) {
        json_put(out, "earlier", json_of(earlier));
        json_put(out, "now", json_of(now));
    } else {
        put_excerpt(out, "earlier", earlier, from);
        put_excerpt(out, "now", now, from);
    }
    json_close(out, '}');
}

struct argument {
    char *name;
    struct buf sides[2];
};

static void put_argument_differences(struct buf *out, const struct json sides[2])
{
    scoped_free struct argument **all = NULL;
    scoped_map struct map by_name = {0};
    size_t count = 0, shown = 0;

    for (int side = 0; side < 2; side++) {
        json_each_member (key, value, sides[side]) {
            scoped_free char *name = json_strdup(key);
            struct argument *argument = map_get(&by_name, name);
            if (!argument) {
                argument = *array_push(all, count) = xalloc(sizeof(*argument));
                argument->name = xstrdup(name);
                map_put(&by_name, name, argument);
            }
            buf_free(&argument->sides[side]);
            plain_json(&argument->sides[side], value);
        }
    }
    for (size_t i = 0; i < count; i++) {
        struct buf *values = all[i]->sides;
        scoped_buf struct buf name = {0};
        text_shorten(&name, all[i]->name, strlen(all[i]->name), SHOWN_BYTES);
        if (!same_bytes(&values[0], &values[1]) && shown++ < SHOWN_ARGUMENTS)
            put_pair(out, buf_str(&name), &values[0], &values[1], true);
        buf_free(&values[0]);
        buf_free(&values[1]);
        free(all[i]->name);
        free(all[i]);
    }
}

/* Text as it is, and other bytes by their size and digest. */
static void add_readable(struct buf *out, const struct buf *bytes)
{
    char digest[DIGEST_SIZE];

    if (utf8_valid(buf_str(bytes), bytes->len) && strlen(buf_str(bytes)) == bytes->len) {
        buf_puts(out, buf_str(bytes));
        return;
    }
    sha256_hex(bytes->data, bytes->len, digest);
    buf_printf(out, "(%zu bytes, SHA-256 %.16s)", bytes->len, digest);
}

static void add_fields(struct buf *out, const struct named_values *fields, bool are_parts)
{
    for (size_t i = 0; i < fields->count; i++) {
        buf_puts(out, !i ? "" : are_parts ? "\r\n\r\n" : "&");
        if (!are_parts)
            add_readable(out, &fields->all[i].name);
        add_readable(out, &fields->all[i].detail);
        add_readable(out, &fields->all[i].value);
    }
}

static void describe_method(struct buf *out, const struct plain_request *request)
{
    buf_puts(out, request->sent.method);
}

static void describe_url(struct buf *out, const struct plain_request *request)
{
    buf_printf(out, "%s%s", buf_str(&request->address), request->query.count ? "?" : "");
    add_fields(out, &request->query, false);
}

static void describe_secrets(struct buf *out, const struct plain_request *request)
{
    for (size_t i = 0; i < request->secrets.count; i++)
        buf_printf(out, "%s%s", i ? ", " : "", buf_str(&request->secrets.all[i].name));
}

static void describe_body(struct buf *out, const struct plain_request *request)
{
    add_readable(out, &request->body);
    add_fields(out, &request->fields, request->kind == BODY_MULTIPART);
}

/* The values of one header, as a single line would list them. */
static void join_header(struct buf *out, const struct named_values *headers, const char *name)
{
    for (size_t i = 0; i < headers->count; i++)
        if (named_value_is(&headers->all[i], name))
            buf_printf(out, "%s%s", out->data ? ", " : "", buf_str(&headers->all[i].value));
}

/* Writes an object of the headers that `other` lacks, or has with another value. */
static void put_own_headers(struct buf *out, const struct named_values *own,
                            const struct named_values *other)
{
    json_open(out, NULL, '{');
    for (size_t i = 0; i < own->count; i++) {
        const char *name = buf_str(&own->all[i].name);
        scoped_buf struct buf mine = {0};
        scoped_buf struct buf theirs = {0};
        if (i && named_value_is(&own->all[i - 1], name))
            continue;
        join_header(&mine, own, name);
        join_header(&theirs, other, name);
        if (!theirs.data || !same_bytes(&mine, &theirs))
            json_put_buf(out, name, &mine);
    }
    json_close(out, '}');
}

static void put_request_differences(struct buf *out, const struct plain_request *earlier,
                                    const struct plain_request *now)
{
    static const struct {
        const char *name;
        void (*describe)(struct buf *, const struct plain_request *);
    } parts[] = {{"method", describe_method},
                 {"url", describe_url},
                 {"secrets", describe_secrets},
                 {"body", describe_body}};
    scoped_buf struct buf earlier_headers = {0};
    scoped_buf struct buf headers_now = {0};

    for (size_t i = 0; i < countof(parts); i++) {
        scoped_buf struct buf first = {0};
        scoped_buf struct buf second = {0};
        parts[i].describe(&first, earlier);
        parts[i].describe(&second, now);
        put_pair(out, parts[i].name, &first, &second, false);
    }
    put_own_headers(&earlier_headers, &earlier->headers, &now->headers);
    put_own_headers(&headers_now, &now->headers, &earlier->headers);
    put_pair(out, "headers", &earlier_headers, &headers_now, true);
}

void identity_put_differences(struct buf *out, const char *key, struct json target,
                              struct json earlier, struct json now)
{
    scoped_plain_request struct plain_request first = {0};
    scoped_plain_request struct plain_request second = {0};

    json_open(out, key, '{');
    if (plain_request_read(target, earlier, &first) && plain_request_read(target, now, &second))
        put_request_differences(out, &first, &second);
    else
        put_argument_differences(out, (struct json[]){earlier, now});
    json_close(out, '}');
}
