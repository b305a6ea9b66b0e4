/* The pages of retries. */
#pragma once

#include "web/page.h"

page_writer retry_preview_page, retry_read;
page_action retry_start;
page_writer batches_page, batch_page, batch_cancel;

/* The writes of a forecast, by target. */
void write_forecast(struct html *out, struct json forecast);
/* What a filter selects, as a paragraph; nothing for none. */
void write_selection(struct html *out, struct json filter);
