#include "server/views/page.h"

#include "base/json/write.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

struct list_page page_begin(struct buf *out, const struct view_query *query, int usual)
{
    json_open(out, NULL, '{');
    json_open(out, "data", '[');
    return (struct list_page){.out = out, .room = query->limit ? query->limit : usual};
}

bool page_takes(struct list_page *page, size_t byte_limit)
{
    page->more = page->room-- <= 0 || page->out->len + page->bytes_elsewhere > byte_limit;
    return !page->more;
}

void page_reached(struct list_page *page, int64_t number)
{
    snprintf(page->last, sizeof(page->last), "%" PRId64, number);
}

int page_read_number(const char *cursor, int *after, struct error *err)
{
    *after = 0;
    if (!cursor)
        return 0;
    if (!*cursor || strlen(cursor) > 9 || cursor[strspn(cursor, "0123456789")])
        return page_bad_cursor(err);
    *after = (int)strtol(cursor, NULL, 10);
    return 0;
}

int page_end(const struct list_page *page)
{
    json_close(page->out, ']');
    json_put_str(page->out, "next_cursor", page->more ? page->last : NULL);
    json_close(page->out, '}');
    return 0;
}

int page_bad_cursor(struct error *err)
{
    return error_field(err, "invalid_parameter", "", "cursor", "is not one that this list gave");
}
