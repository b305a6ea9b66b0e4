/* One page of a list: {"data": […], "next_cursor"}. */
#pragma once

#include "base/id.h"
#include "base/mem.h"
#include "server/views/view.h"

#define PAGE_BYTES (8 * MIB)

struct page {
    struct buf *out;
    int room;
    char last[ID_SIZE]; /* The cursor that follows the items so far. */
    bool more;
};

/* `usual` is the number of items if the query sets no limit. */
struct page page_begin(struct buf *out, const struct view_query *query, int usual);
/* Call for each item that there is, before writing it, until it returns false. */
bool page_takes(struct page *page, size_t byte_limit);
/* Returns 0. */
int page_end(const struct page *page);
/* Returns -1. */
int page_bad_cursor(struct error *err);
