/* The page that the browser opens on, and those of failures. */
#pragma once

#include "web/page.h"

page_writer overview_page;
/* The groups of open failures; or with the parameter `cause`, one of them. */
page_writer failures_page;
page_writer dismissal_read, dismissal_add;

/* Lists up to `limit` groups that the page's parameters select. Leaves their view in `list`. */
int write_failure_groups(struct page *page, int limit, struct buf *list, struct error *err);
/* Of a loaded run: its cause, and whether it has been resolved or dismissed. */
void write_standing(struct page *page);
int write_agent_charts(struct page *page, struct error *err);
