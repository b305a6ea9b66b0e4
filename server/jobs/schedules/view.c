#include "server/jobs/schedules/internal.h"

#include "base/json/write.h"
#include "server/views/page.h"

#include <stdio.h>
#include <sys/param.h>

#define USUAL_TIMES 5
#define USUAL_PAGE 100

struct writer {
    struct db *db;
    struct buf *out;
    int times, entries;
    struct time_span span;
    struct list_page *page; /* Or NULL. */
    const struct zone *zone;
};

int schedule_check_key(const struct schedule_row *row, struct error *err)
{
    return row->is_revoked
               ? error_set(err, ERR_CONFLICT, "key_revoked",
                           "the schedule's key, %s, has been revoked; store it again with another",
                           row->author)
               : 0;
}

void schedule_put_error(struct buf *out, const char *key, const struct error *err)
{
    json_open(out, key, '{');
    json_put_str(out, "code", err->code);
    json_put_str(out, "message", err->message);
    json_close(out, '}');
}

static void put_time(const struct writer *writer, const char *key, int64_t at)
{
    char text[TIME_TEXT_SIZE];

    json_put_str(writer->out, key, at ? zone_format(writer->zone, at / 1000, text) : NULL);
}

static void put_entry(void *arg, const struct schedule_entry *entry)
{
    const struct writer *writer = arg;

    json_open(writer->out, NULL, '{');
    put_time(writer, "time", entry->at);
    put_time(writer, "through", entry->through);
    json_put_str(writer->out, "outcome", entry->outcome);
    json_put_str(writer->out, "run", entry->run);
    json_put_str(writer->out, "asked_by", entry->asker);
    json_put(writer->out, "error", entry->error);
    json_close(writer->out, '}');
}

static int put_schedule(void *arg, const struct schedule_row *row, struct error *err)
{
    struct writer writer = *(struct writer *)arg;
    struct buf *out = writer.out;
    scoped_timetable struct timetable timetable = {0};
    int64_t at = writer.span.set ? writer.span.after : MAX(row->handled_at, clock_unix_ms());
    struct error fault = {0};
    bool has_times = timetable_of(row, &timetable, &fault) == 0;

    writer.zone = timetable.zone;
    json_open(out, NULL, '{');
    json_put_str(out, "name", row->name);
    json_put_members(out, row->definition, NULL);
    json_put_str(out, "author", row->author);
    json_put_time(out, "created_at", row->created_at);
    json_put_time(out, "updated_at", row->updated_at);
    json_put_bool(out, "paused", *row->paused_by);
    json_put_str(out, "paused_by", *row->paused_by ? row->paused_by : NULL);
    if (!has_times || schedule_check_key(row, &fault) < 0)
        schedule_put_error(out, "error", &fault);
    else
        json_put(out, "error", row->error);
    json_open(out, "next_times", '[');
    for (int i = 0; has_times && i < writer.times && (at = timetable_next(&timetable, at)); i++)
        put_time(&writer, NULL, at);
    json_close(out, ']');
    json_open(out, "history", '[');
    int status = schedules_history(writer.db, row->project, row->name, writer.entries, put_entry,
                                   &writer, err);
    json_close(out, ']');
    json_close(out, '}');
    return status;
}

int view_schedule(struct db *db, const struct view_query *query, struct buf *out, struct error *err)
{
    struct writer writer = {db, out, query->limit ?: USUAL_TIMES, SCHEDULE_HISTORY, query->created};

    return schedules_get(db, query->project, query->run, put_schedule, &writer, err);
}

static int list_schedule(void *arg, const struct schedule_row *row, struct error *err)
{
    struct list_page *page = ((struct writer *)arg)->page;

    if (!page_takes(page, PAGE_BYTES))
        return 1;
    snprintf(page->last, sizeof(page->last), "%s", row->name);
    return put_schedule(arg, row, err);
}

int view_schedules(struct db *db, const struct view_query *query, struct buf *out,
                   struct error *err)
{
    struct list_page page = page_begin(out, query, USUAL_PAGE);
    struct writer writer = {db, page.out, USUAL_TIMES, 1, .page = &page};

    return schedules_list(db, query->project, query->cursor, list_schedule, &writer, err) < 0
               ? -1
               : page_end(&page);
}
