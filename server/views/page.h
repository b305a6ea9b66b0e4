/* One page of a list: {"data": […], "next_cursor"}. */
#pragma once

#include "base/id.h"
#include "base/mem.h"
#include "server/views/view.h"

#define PAGE_BYTES (8 * MIB)

struct list_page {
    struct buf *out;
    int room;
    char last[ID_SIZE]; /* The cursor that follows the items so far. */
    bool more;
    size_t bytes_elsewhere; /* Of the page, but not in `out`. */
};

/* `usual` is the number of items if the query sets no limit. */
struct list_page page_begin(struct buf *out, const struct view_query *query, int usual);
/* Call for each item that there is, before writing it, until it returns false. */
bool page_takes(struct list_page *page, size_t byte_limit);
/* For a list whose cursor is the number of the last item seen, or NULL for 0. */
int page_read_number(const char *cursor, int *after, struct error *err);
void page_reached(struct list_page *page, int64_t number);
/* Returns 0. */
int page_end(const struct list_page *page);
/* Returns -1. */
int page_bad_cursor(struct error *err);
