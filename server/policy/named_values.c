#include "server/policy/named_values.h"

#include "base/mem.h"

#include <ctype.h>
#include <string.h>

#define MAX_FIELDS 65536

struct named_value *named_values_add(struct named_values *list, const char *name)
{
    struct named_value *item = array_push(list->all, list->count);

    *item = (struct named_value){.position = list->count};
    buf_puts(&item->name, name);
    return item;
}

bool named_value_is(const struct named_value *item, const char *name)
{
    return item->name.len == strlen(name) && strcmp(buf_str(&item->name), name) == 0;
}

static void free_item(struct named_value *item)
{
    buf_free(&item->name);
    buf_free(&item->value);
    buf_free(&item->detail);
}

void named_values_remove(struct named_values *list,
                         bool (*unwanted)(const struct named_value *, const void *),
                         const void *arg)
{
    size_t kept = 0;

    for (size_t i = 0; i < list->count; i++) {
        if (unwanted(&list->all[i], arg))
            free_item(&list->all[i]);
        else
            list->all[kept++] = list->all[i];
    }
    list->count = kept;
}

void named_values_free(struct named_values *list)
{
    for (size_t i = 0; i < list->count; i++)
        free_item(&list->all[i]);
    free(list->all);
    *list = (struct named_values){0};
}

/* Rails and PHP make the items of a list from the order of "a[][x]" and "a[][y]". */
static size_t sorted_length(const struct buf *name)
{
    const char *brackets = memmem(buf_str(name), name->len, "[]", 2);

    return brackets ? (size_t)(brackets - name->data) : name->len;
}

static int compare(const void *left, const void *right)
{
    const struct named_value *a = left, *b = right;
    size_t a_len = sorted_length(&a->name), b_len = sorted_length(&b->name);
    int order = memcmp(buf_str(&a->name), buf_str(&b->name), a_len < b_len ? a_len : b_len);

    if (order || a_len != b_len)
        return order ? order : (a_len > b_len) - (a_len < b_len);
    return (a->position > b->position) - (a->position < b->position);
}

void named_values_sort(struct named_values *list)
{
    if (list->count)
        qsort(list->all, list->count, sizeof(*list->all), compare);
}

int percent_byte(const char *at, const char *end)
{
    if (end - at < 3 || *at != '%' || !isxdigit((unsigned char)at[1]) ||
        !isxdigit((unsigned char)at[2]))
        return -1;
    return (int)strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
}

static void decode(struct buf *out, const char *at, const char *end)
{
    char *to = buf_reserve(out, (size_t)(end - at));

    while (at < end) {
        int byte = percent_byte(at, end);
        *to++ = (char)(byte >= 0 ? byte : *at == '+' ? ' ' : *at);
        at += byte >= 0 ? 3 : 1;
    }
    buf_end_at(out, to);
}

static const char *find(const char *at, const char *end, const char *text)
{
    const char *found = memmem(at, (size_t)(end - at), text, strlen(text));

    return found ? found : end;
}

static bool give_up(struct named_values *list)
{
    named_values_free(list);
    return false;
}

bool named_values_read_form(struct named_values *list, const char *text, size_t len)
{
    for (const char *at = text, *end = text + len; at < end;) {
        const char *after = find(at, end, "&"), *equals = find(at, after, "=");
        if (list->count == MAX_FIELDS)
            return give_up(list);
        struct named_value *field = named_values_add(list, "");
        decode(&field->name, at, equals);
        if (equals < after) {
            buf_putc(&field->detail, '=');
            decode(&field->value, equals + 1, after);
        }
        at = after + (after < end);
    }
    return true;
}

/* The name as it is written, since clients do not agree on how to escape one. */
static void read_part_name(struct named_value *part, const char *at, const char *end)
{
    static const char lead[] = "content-disposition: form-data; name=\"";

    if ((size_t)(end - at) >= strlen(lead) && strncasecmp(at, lead, strlen(lead)) == 0) {
        at += strlen(lead);
        buf_add(&part->name, at, (size_t)(find(at, end, "\"") - at));
    }
}

/* `at` is the line break that ends the delimiter before the part. */
static bool read_part(struct named_value *part, const char *at, const char *end)
{
    const char *blank = find(at, end, "\r\n\r\n");

    if (blank == end || memcmp(at, "\r\n", 2) != 0)
        return false;
    while (at < blank) {
        const char *line = at + 2, *line_end = find(line, blank, "\r\n");
        const char *colon = find(line, line_end, ":");
        read_part_name(part, line, line_end);
        for (; line < colon; line++)
            buf_putc(&part->detail, (char)tolower((unsigned char)*line));
        buf_add(&part->detail, colon, (size_t)(line_end - colon));
        buf_puts(&part->detail, "\r\n");
        at = line_end;
    }
    buf_add(&part->value, blank + 4, (size_t)(end - blank - 4));
    return true;
}

bool named_values_read_multipart(struct named_values *list, const struct buf *body,
                                 const char *boundary)
{
    scoped_free char *delimiter = xprintf("\r\n--%s", boundary);
    size_t len = strlen(delimiter);
    const char *at = buf_str(body), *end = at + body->len;

    if (strncmp(at, delimiter + 2, len - 2) != 0)
        return false;
    for (at += len - 2; strncmp(at, "--", 2) != 0; at += len) {
        const char *start = at;
        at = find(start, end, delimiter);
        if (at == end || list->count == MAX_FIELDS ||
            !read_part(named_values_add(list, ""), start, at))
            return give_up(list);
    }
    return at + 2 + strspn(at + 2, "\r\n") == end || give_up(list);
}
