#include "base/calendar/cron.h"

#include "base/mem.h"

#include <string.h>
#include <strings.h>

#define SPACES " \t\r\n"
#define NAME_LENGTH 3

static const struct field {
    const char *title;
    int min, max;
    const char *names; /* Of the values from `min` on. */
} fields[CRON_FIELD_COUNT] = {
    {"minute", 0, 59},
    {"hour", 0, 23},
    {"day of month", 1, 31},
    {"month", 1, 12, "JanFebMarAprMayJunJulAugSepOctNovDec"},
    {"day of week", 0, 7, "SunMonTueWedThuFriSat"},
};

static const char *const aliases[][2] = {
    {"@hourly", "0 * * * *"},   {"@daily", "0 0 * * *"},   {"@midnight", "0 0 * * *"},
    {"@weekly", "0 0 * * 0"},   {"@monthly", "0 0 1 * *"}, {"@yearly", "0 0 1 1 *"},
    {"@annually", "0 0 1 1 *"},
};

/* -1 unless it is all digits, and small. */
static int read_number(const char *text)
{
    size_t len = strlen(text);

    return len && len <= 6 && strspn(text, "0123456789") == len ? (int)strtol(text, NULL, 10) : -1;
}

static int read_value(const struct field *field, const char *text, struct error *err)
{
    int value = read_number(text);

    for (const char *name = field->names; name && *name; name += NAME_LENGTH)
        if (strlen(text) == NAME_LENGTH && strncasecmp(text, name, NAME_LENGTH) == 0)
            value = field->min + (int)(name - field->names) / NAME_LENGTH;
    if (value >= field->min && value <= field->max)
        return value;
    return error_set(err, ERR_INVALID, "invalid_field",
                     "the %s must be from %d to %d%s%.3s, not \"%.40s\"", field->title, field->min,
                     field->max, field->names ? ", or a name such as " : "",
                     field->names ? field->names : "", text);
}

/* *, N or N-M, and then perhaps /STEP. */
static int read_range(struct cron *cron, enum cron_field which, char *term, struct error *err)
{
    const struct field *field = &fields[which];
    char *step_text = term, *last_text = strsep(&step_text, "/");
    const char *first_text = strsep(&last_text, "-");
    int first = field->min, last = field->max, step = step_text ? read_number(step_text) : 1;

    if (step < 1)
        return error_set(err, ERR_INVALID, "invalid_field",
                         "the step of the %s must be a number from 1, not \"%.40s\"", field->title,
                         step_text);
    if (last_text || strcmp(first_text, "*") != 0) {
        first = read_value(field, first_text, err);
        if (first < 0)
            return -1;
        last = last_text ? read_value(field, last_text, err) : step_text ? field->max : first;
    }
    if (last < 0)
        return -1;
    if (which == CRON_WEEKDAY && first && !last) /* As in Fri-Sun. */
        last = 7;
    if (last < first)
        return error_set(err, ERR_INVALID, "invalid_field",
                         "the %s has a range from %d down to %d; write it as two, with a comma",
                         field->title, first, last);
    for (int value = first; value <= last; value += step)
        cron->values[which] |= (uint64_t)1 << (which == CRON_WEEKDAY ? value % 7 : value);
    return 0;
}

/* Week 0 is the last. */
static int add_week(struct cron *cron, const char *weekday_text, int week, struct error *err)
{
    int weekday = read_value(&fields[CRON_WEEKDAY], weekday_text, err);

    if (weekday < 0)
        return -1;
    cron->weeks[weekday % 7] |= 1 << week;
    return 0;
}

static int read_weekday_term(struct cron *cron, char *term, struct error *err)
{
    char *hash = strchr(term, '#');
    size_t len = strlen(term);

    if (hash) {
        int week = read_number(hash + 1);
        *hash = '\0';
        return week >= 1 && week <= 5 ? add_week(cron, term, week, err)
                                      : error_set(err, ERR_INVALID, "invalid_field",
                                                  "the day of week takes 1 to 5 after its #");
    }
    if (len > 1 && strcasecmp(term + len - 1, "L") == 0) {
        term[len - 1] = '\0';
        return add_week(cron, term, 0, err);
    }
    return read_range(cron, CRON_WEEKDAY, term, err);
}

static int read_term(struct cron *cron, enum cron_field which, char *term, struct error *err)
{
    if (which == CRON_WEEKDAY)
        return read_weekday_term(cron, term, err);
    if (which == CRON_DAY && strcasecmp(term, "L") == 0)
        cron->last_day = true;
    else if (which == CRON_DAY && strcasecmp(term, "LW") == 0)
        cron->last_workday = true;
    else
        return read_range(cron, which, term, err);
    return 0;
}

int cron_parse(const char *text, struct cron *cron, struct error *err)
{
    char *parts[CRON_FIELD_COUNT], *rest = NULL;
    int count = 0;

    *cron = (struct cron){0};
    if (strlen(text) > CRON_MAX_TEXT)
        return error_set(err, ERR_INVALID, "invalid_field", "is longer than %d bytes",
                         CRON_MAX_TEXT);
    for (size_t i = 0; i < countof(aliases); i++)
        if (strcasecmp(text, aliases[i][0]) == 0)
            text = aliases[i][1];
    scoped_free char *copy = xstrdup(text);
    for (char *part = strtok_r(copy, SPACES, &rest); part; part = strtok_r(NULL, SPACES, &rest))
        if (count++ < CRON_FIELD_COUNT)
            parts[count - 1] = part;
    if (count != CRON_FIELD_COUNT)
        return error_set(err, ERR_INVALID, "invalid_field",
                         "expected 5 fields (minute, hour, day of month, month and day of week), "
                         "not %d",
                         count);
    for (enum cron_field which = 0; which < CRON_FIELD_COUNT; which++) {
        cron->is_starred[which] = parts[which][0] == '*';
        for (char *term; (term = strsep(&parts[which], ","));)
            if (read_term(cron, which, term, err) < 0)
                return -1;
    }
    return 0;
}
