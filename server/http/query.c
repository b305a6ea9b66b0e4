#include "server/http/query.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"

#include <event2/http.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"
#define MAX_METADATA_FILTERS 16
#define METADATA "metadata."

int query_add(struct query *query, const char *name, const char *value, size_t len,
              struct error *err)
{
    scoped_free char *encoded = xmemdup(value, len);
    size_t size = 0;
    scoped_free char *decoded = evhttp_uridecode(encoded, 0, &size);

    if (!decoded || strlen(decoded) != size || !utf8_valid(decoded, size))
        return error_field(err, "invalid_parameter", NULL, name, "expected percent-encoded text");
    *array_push(query->items, query->count) = (struct query_item){xstrdup(name), xstrdup(decoded)};
    return 0;
}

static char *decode_name(const char *encoded)
{
    size_t size = 0;
    char *name = evhttp_uridecode(encoded, 1, &size);

    if (name && strlen(name) == size && utf8_valid(name, size))
        return name;
    free(name);
    return NULL;
}

static int check_known(const char *name, const char *const *known, struct error *err)
{
    scoped_buf struct buf list = {0};

    for (size_t i = 0; known && known[i]; i++) {
        size_t fixed = strcspn(known[i], "*");
        if (known[i][fixed] ? strncmp(name, known[i], fixed) == 0 : strcmp(name, known[i]) == 0)
            return 0;
        buf_printf(&list, "%s%s", i ? ", " : "", known[i]);
    }
    return error_field(err, "unknown_parameter", NULL, name,
                       "unknown query parameter; this route takes %s",
                       list.len ? list.data : "none");
}

int query_parse(struct query *query, const char *text, const char *const *known, struct error *err)
{
    scoped_free char *copy = xstrdup(text ? text : "");
    char *rest = NULL;

    for (char *value = strtok_r(copy, "&", &rest); value; value = strtok_r(NULL, "&", &rest)) {
        scoped_free char *name = decode_name(strsep(&value, "="));
        if (!name)
            return error_set(err, ERR_INVALID, "invalid_parameter",
                             "a query parameter's name is not percent-encoded text");
        if (check_known(name, known, err) < 0)
            return -1;
        if (query_get(query, name))
            return error_field(err, "invalid_parameter", NULL, name, "appears twice");
        if ((!value || !*value) && query->skips_blank)
            continue;
        if (!value || !*value)
            return error_field(err, "invalid_parameter", NULL, name, "has no value");
        for (char *plus = value; (plus = strchr(plus, '+'));)
            *plus = ' ';
        if (query_add(query, name, value, strlen(value), err) < 0)
            return -1;
    }
    return 0;
}

void query_free(struct query *query)
{
    for (size_t i = 0; i < query->count; i++) {
        free(query->items[i].name);
        free(query->items[i].value);
    }
    free(query->items);
    *query = (struct query){0};
}

const char *query_get(const struct query *query, const char *name)
{
    for (size_t i = 0; i < query->count; i++)
        if (strcmp(query->items[i].name, name) == 0)
            return query->items[i].value;
    return NULL;
}

bool query_item_among(const struct query_item *item, const char *const *names)
{
    while (*names && strcmp(*names, item->name) != 0)
        names++;
    return *names != NULL;
}

int query_int(const struct query *query, const char *name, int min, int max, int *out,
              struct error *err)
{
    const char *text = query_get(query, name);

    if (!text)
        return 0;
    long number = strtol(text, NULL, 10);
    if (text[strspn(text, DIGITS)] || number < min || number > max)
        return error_field(err, "invalid_parameter", NULL, name,
                           "expected a whole number from %d to %d", min, max);
    *out = (int)number;
    return 0;
}

int query_seconds(const struct query *query, const char *name, double max, double *out,
                  struct error *err)
{
    const char *text = query_get(query, name);
    char *end = NULL;

    if (!text)
        return 0;
    /* Clients print small floats with an exponent. Signs, "nan" and hexadecimal are refused. */
    double seconds = strtod(text, &end);
    if (*end || !strchr(DIGITS ".", *text) || text[strspn(text, DIGITS ".eE+-")])
        return error_field(err, "invalid_parameter", NULL, name,
                           "expected a number of seconds from 0 to %g", max);
    *out = seconds < max ? seconds : max;
    return 0;
}

int query_bool(const struct query *query, const char *name, bool *out, struct error *err)
{
    const char *text = query_get(query, name);

    if (!text)
        return 0;
    if (strcasecmp(text, "true") != 0 && strcasecmp(text, "false") != 0)
        return error_field(err, "invalid_parameter", NULL, name, "expected true or false");
    *out = strcasecmp(text, "true") == 0;
    return 0;
}

static int read_time(const struct query *query, const char *name, int64_t *out, struct error *err)
{
    const char *text = query_get(query, name);

    if (!text || clock_parse(text, out))
        return 0;
    return error_field(err, "invalid_parameter", NULL, name,
                       "expected a time such as 2026-11-05T09:30:00Z; write a + as %%2B");
}

int query_created(const struct query *query, struct time_span *out, struct error *err)
{
    *out =
        (struct time_span){INT64_MIN, INT64_MAX,
                           query_get(query, "created_after") || query_get(query, "created_before")};
    return read_time(query, "created_after", &out->after, err) < 0
               ? -1
               : read_time(query, "created_before", &out->before, err);
}

int query_metadata(const struct query *query, struct buf *out, struct error *err)
{
    int count = 0;

    json_open(out, NULL, '{');
    for (size_t i = 0; i < query->count; i++) {
        const struct query_item *item = &query->items[i];
        if (strncmp(item->name, METADATA, strlen(METADATA)) != 0)
            continue;
        if (++count > MAX_METADATA_FILTERS)
            return error_field(err, "invalid_parameter", NULL, item->name,
                               "a list takes at most %d metadata filters", MAX_METADATA_FILTERS);
        json_put_str(out, item->name + strlen(METADATA), item->value);
    }
    json_close(out, '}');
    return 0;
}
