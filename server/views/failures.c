#include "server/views/failures.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/views/page.h"

#include <string.h>

#define DEFAULT_GROUPS 50
#define RUNS_PER_GROUP 100
#define MAX_METADATA_FILTERS 16
#define MAX_NOTE 1024
/* A dismissal holds the writer, for which every run waits. */
#define MAX_DISMISSED 5000

struct group_list {
    struct db *db;
    struct failure_filter filter;
    struct list_page page;
    int passed, room_for_runs;
};

static int put_run(void *arg, const char *run, const char *cause, struct error *err)
{
    struct group_list *list = arg;

    json_put_str(list->page.out, NULL, run);
    return --list->room_for_runs == 0;
}

static int put_group(void *arg, const struct failure_group *group, struct error *err)
{
    struct group_list *list = arg;
    struct failure_filter members = list->filter;
    struct buf *out = list->page.out;

    if (!page_takes(&list->page, PAGE_BYTES))
        return 1;
    page_reached(&list->page, ++list->passed);
    json_open(out, NULL, '{');
    json_put_str(out, "cause", group->cause);
    json_put_int(out, "count", group->count);
    json_put_time(out, "first_at", group->first_at);
    json_put_time(out, "last_at", group->last_at);
    json_open(out, "runs", '[');
    members.cause = group->cause;
    list->room_for_runs = RUNS_PER_GROUP;
    int status = failures_visit(list->db, &members, put_run, list, err);
    json_close(out, ']');
    json_close(out, '}');
    return status;
}

int view_failures(struct db *db, const struct view_query *query, struct buf *out, struct error *err)
{
    struct group_list list = {db, .filter = {.project = query->project,
                                             .cause = query->cause,
                                             .agent = query->agent,
                                             .created = query->created,
                                             .metadata = query->body}};

    if (page_read_number(query->cursor, &list.passed, err) < 0)
        return -1;
    list.page = page_begin(out, query, DEFAULT_GROUPS);
    return failures_visit_groups(db, &list.filter, list.passed, put_group, &list, err) < 0
               ? -1
               : page_end(&list.page);
}

static int read_time(struct json object, const char *path, const char *key, int64_t *out,
                     struct error *err)
{
    scoped_free char *text = NULL;

    if (field_str(object, path, key, &text, err) < 0)
        return -1;
    if (!text || clock_parse(text, out))
        return 0;
    return error_field(err, "invalid_field", path, key,
                       "expected a time such as 2026-11-05T09:30:00Z");
}

int failure_filter_read(struct json given, const char *project, struct failure_filter *filter,
                        struct error *err)
{
    *filter = (struct failure_filter){project, .created = {INT64_MIN, INT64_MAX, true}};
    if (fields_check(given, "filter",
                     FIELDS("cause", "agent", "created_after", "created_before", "metadata"),
                     err) < 0 ||
        field_str(given, "filter", "cause", (char **)&filter->cause, err) < 0 ||
        field_str(given, "filter", "agent", (char **)&filter->agent, err) < 0 ||
        read_time(given, "filter", "created_after", &filter->created.after, err) < 0 ||
        read_time(given, "filter", "created_before", &filter->created.before, err) < 0 ||
        field_get(given, "filter", "metadata", JSON_OBJECT, &filter->metadata, err) < 0)
        return -1;
    size_t count = 0;
    json_each_member (name, value, filter->metadata)
        if (json_type(value) != JSON_STRING || ++count > MAX_METADATA_FILTERS)
            return error_field(err, "invalid_field", "filter", "metadata",
                               "expected at most %d strings", MAX_METADATA_FILTERS);
    return 0;
}

void failure_filter_free(struct failure_filter *filter)
{
    free((char *)filter->cause);
    free((char *)filter->agent);
}

int dismissals_add(struct db *db, const struct view_query *query, struct buf *out,
                   struct error *err)
{
    scoped_failure_filter struct failure_filter filter = {0};
    scoped_free char *note = NULL;
    struct json body = query->body, given = {0};

    if (fields_check(body, "", FIELDS("filter", "note", "last_at"), err) < 0 ||
        field_require(body, "", "filter", err) < 0 ||
        field_get(body, "", "filter", JSON_OBJECT, &given, err) < 0 ||
        failure_filter_read(given, query->project, &filter, err) < 0 ||
        field_require(given, "filter", "cause", err) < 0 ||
        read_time(body, "", "last_at", &filter.ended_by, err) < 0 ||
        field_require(body, "", "note", err) < 0 || field_str(body, "", "note", &note, err) < 0)
        return -1;
    if (!note[strspn(note, " \t\r\n")] || strlen(note) > MAX_NOTE)
        return error_field(err, "invalid_field", "", "note", "must say why, in at most %d bytes",
                           MAX_NOTE);
    /* To the filter, 0 means no bound. */
    if (json_present(json_get(body, "last_at")) && !filter.ended_by)
        filter.ended_by = -1;
    struct dismissal dismissal = {query->author, note, clock_unix_ms(), MAX_DISMISSED};
    if (failures_dismiss(db, &filter, &dismissal, err) < 0)
        return -1;
    json_open(out, NULL, '{');
    json_put_int(out, "dismissed", dismissal.dismissed);
    json_put_int(out, "remaining", dismissal.remaining);
    json_close(out, '}');
    return 0;
}
