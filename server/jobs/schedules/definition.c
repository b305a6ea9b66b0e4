#include "server/jobs/schedules/internal.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <ctype.h>
#include <string.h>

#define MAX_NAME (ID_SIZE - 1) /* A name is also a cursor. */

static const char *const overlap_names[] = {"allow", "skip", "queue", NULL};
static const char *const missed_names[] = {"latest", "all", "skip", NULL};

void definition_write_run(struct buf *body, const char *name, struct json definition,
                          const struct zone *zone, int64_t at,
                          const struct credentials *credentials)
{
    struct json run = json_get(definition, "run");
    scoped_free char *key = xprintf("schedule:%s", name);
    scoped_buf struct buf added = {0};
    char time[TIME_TEXT_SIZE];

    zone_format(zone, at / 1000, time);
    json_open(&added, NULL, '{');
    json_open(&added, "metadata", '{');
    json_put_str(&added, "schedule", name);
    json_put_str(&added, "scheduled_at", time);
    json_close(&added, '}');
    json_open(&added, "variables", '{');
    json_put_str(&added, "scheduled_at", time);
    json_close(&added, '}');
    if (json_is(json_get(definition, "overlap"), "queue") &&
        !json_present(json_get(run, "concurrency_key")))
        json_put_str(&added, "concurrency_key", key);
    json_open(&added, "credentials", '{');
    json_each (item, json_get(definition, "credentials")) {
        scoped_free char *credential = json_strdup(item);
        const char *value = credential ? credentials_value(credentials, credential) : NULL;
        if (value)
            json_put_str(&added, credential, value);
    }
    json_close(&added, '}');
    json_close(&added, '}');
    json_put_merged(body, NULL, run, json_of(&added));
}

static int check_name(const char *name, struct error *err)
{
    size_t len = 0;

    while (isalnum((unsigned char)name[len]) || (len && name[len] && strchr("_-.", name[len])))
        len++;
    return len && len <= MAX_NAME && !name[len]
               ? 0
               : error_field(err, "invalid_parameter", "", "name",
                             "expected 1 to %d letters, digits, _, - and ., starting with a letter "
                             "or a digit",
                             MAX_NAME);
}

/* Makes an error about a run's request one about the member `run`. */
static int blame_run(struct error *err)
{
    const struct error why = *err;
    size_t len = strlen(why.field);

    if (!len || strncmp(why.message, why.field, len) != 0)
        return -1;
    error_field(err, why.code, "run", why.field, "%s",
                why.message + len + strspn(why.message + len, ": "));
    err->kind = why.kind;
    return -1;
}

static int check_unset(struct json object, const char *path, const char *key, struct error *err)
{
    return json_present(json_get(object, key))
               ? error_field(err, "invalid_field", path, key, "is the schedule's to set")
               : 0;
}

/* What the schedule's own members would hide, once they are merged in. */
static int check_room_in_run(struct json run, struct error *err)
{
    struct json metadata = {0}, variables = {0};

    return field_get(run, "run", "metadata", JSON_OBJECT, &metadata, err) < 0 ||
                   field_get(run, "run", "variables", JSON_OBJECT, &variables, err) < 0 ||
                   check_unset(run, "run", "start_at", err) < 0 ||
                   check_unset(metadata, "run.metadata", "schedule", err) < 0 ||
                   check_unset(metadata, "run.metadata", "scheduled_at", err) < 0
               ? -1
               : check_unset(variables, "run.variables", "scheduled_at", err);
}

/* A schedule that was read and is stored again must not lose its credentials unnoticed. */
static int check_given_again(struct json names, const struct credentials *given, struct error *err)
{
    if (json_present(names) && json_type(names) != JSON_ARRAY)
        return error_field(err, "invalid_field", "", "credentials",
                           "lists names only; give their values in run.credentials");
    json_each (item, names) {
        scoped_free char *name = json_strdup(item);
        if (!name || !credentials_value(given, name))
            return error_field(err, "missing_field", "run", "credentials",
                               "lacks %.60s, which \"credentials\" lists; give it again",
                               name ? name : "one");
    }
    return 0;
}

static void put_run(struct buf *definition, struct json run)
{
    scoped_buf struct buf stripped = {0};

    credentials_strip(&stripped, run);
    json_put(definition, "run", json_of(&stripped));
    json_open(definition, "credentials", '[');
    json_each_member (name, value, json_get(run, "credentials"))
        json_put(definition, NULL, name);
    json_close(definition, ']');
}

static int check_run(struct db *db, const struct view_query *query, struct json definition,
                     struct error *err)
{
    scoped_buf struct buf body = {0}, plan = {0};
    struct view_query trial = *query;

    definition_write_run(&body, query->run, definition, NULL, clock_unix_ms(), NULL);
    trial.body = json_of(&body);
    return view_run_plan(db, &trial, &plan, err) < 0 ? blame_run(err) : 0;
}

int definition_read(struct db *db, const struct view_query *query, struct buf *definition,
                    struct credentials **credentials, struct error *err)
{
    struct json body = query->body, run = {0}, zone = json_get(body, "time_zone");
    scoped_timetable struct timetable timetable = {0};
    int overlap = 0, missed = 0;

    /* What view_schedule() gives can be put back as it is. */
    if (check_name(query->run, err) < 0 ||
        fields_check(body, "",
                     FIELDS("cron", "time_zone", "overlap", "missed", "paused", "run", "name",
                            "credentials", "author", "created_at", "updated_at", "paused_by",
                            "error", "next_times", "history"),
                     err) < 0 ||
        timetable_load(body, &timetable, err) < 0 ||
        field_choice(body, "", "overlap", overlap_names, &overlap, err) < 0 ||
        field_choice(body, "", "missed", missed_names, &missed, err) < 0 ||
        field_bool(body, "", "paused", &(bool){false}, err) < 0 ||
        field_require(body, "", "run", err) < 0 ||
        field_get(body, "", "run", JSON_OBJECT, &run, err) < 0 || check_room_in_run(run, err) < 0)
        return -1;
    if (!timetable_next(&timetable, clock_unix_ms()))
        return error_field(err, "invalid_field", "", "cron",
                           "its day of month, month and day of week give no time in %d years",
                           CRON_HORIZON_YEARS);
    if (credentials_read(run, query->author, credentials, err) < 0)
        return blame_run(err);
    if (check_given_again(json_get(body, "credentials"), *credentials, err) < 0)
        return -1;
    json_open(definition, NULL, '{');
    json_put(definition, "cron", json_get(body, "cron"));
    json_put(definition, "time_zone", json_present(zone) ? zone : JSON_LITERAL("\"UTC\""));
    json_put_str(definition, "overlap", overlap_names[overlap]);
    json_put_str(definition, "missed", missed_names[missed]);
    put_run(definition, run);
    json_close(definition, '}');
    return check_run(db, query, json_of(definition), err);
}
