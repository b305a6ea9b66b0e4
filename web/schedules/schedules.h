/* The pages of schedules. */
#pragma once

#include "web/page.h"

page_writer schedules_page, schedule_page, schedule_read;
page_action schedule_save, schedule_pause, schedule_resume, schedule_delete, schedule_run;

/* `schedule` is absent for a new one. */
void write_schedule_form(struct page *page, struct json schedule);
/* A notice if some of the project's schedules cannot make their runs. */
page_writer write_failing_schedules;
