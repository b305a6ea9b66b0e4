#include "server/views/page.h"

#include "base/json/write.h"

struct page page_begin(struct buf *out, const struct view_query *query, int usual)
{
    json_open(out, NULL, '{');
    json_open(out, "data", '[');
    return (struct page){.out = out, .room = query->limit ? query->limit : usual};
}

bool page_takes(struct page *page, size_t byte_limit)
{
    page->more = page->room-- <= 0 || page->out->len > byte_limit;
    return !page->more;
}

int page_end(const struct page *page)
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
