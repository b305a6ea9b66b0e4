#include "server/http/query.h"

#include "base/mem.h"
#include "base/text.h"

#include <event2/http.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"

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
