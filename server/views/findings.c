#include "server/views/findings.h"

#include "base/clock.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/views/page.h"
#include "storage/tables/findings.h"
#include "storage/tables/runs.h"

#include <stdio.h>
#include <string.h>

#define MAX_TEXT (16 * KIB)
#define MAX_PER_RUN 200

static void put_finding(struct buf *out, const struct finding *finding)
{
    json_open(out, NULL, '{');
    json_put_str(out, "id", finding->id);
    json_put_str(out, "run", finding->run);
    if (finding->step)
        json_put_int(out, "step", finding->step);
    else
        json_put_null(out, "step");
    json_put_str(out, "author", finding->author);
    json_put_time(out, "created_at", finding->at);
    json_put_str(out, "text", finding->text);
    json_close(out, '}');
}

static int read_step_count(void *count, const struct run_row *row, struct error *err)
{
    *(int64_t *)count = json_int(json_get(row->state, "step_count"), 0);
    return 0;
}

int findings_add(struct db *db, const struct view_query *query, struct buf *out, struct error *err)
{
    scoped_free char *text = NULL;
    int64_t step_count = 0, step = 0;
    char id[ID_SIZE];

    if (runs_get(db, query->project, query->run, read_step_count, &step_count, err) < 0 ||
        fields_check(query->body, "", FIELDS("text", "step"), err) < 0 ||
        field_require(query->body, "", "text", err) < 0 ||
        field_str(query->body, "", "text", &text, err) < 0 ||
        field_int(query->body, "", "step", 1, INT32_MAX, &step, err) < 0)
        return -1;
    if (step > step_count)
        return error_field(err, "invalid_field", "", "step", "the run has %d steps",
                           (int)step_count);
    if (!text[strspn(text, " \t\r\n")] || strlen(text) > MAX_TEXT)
        return error_field(err, "invalid_field", "", "text",
                           "must say something, in at most 16 KiB");
    id_new("note", id);
    struct finding finding = {id, query->run, step, query->author, clock_unix_ms(), text};
    put_finding(out, &finding);
    return findings_insert(db, &finding, MAX_PER_RUN, err);
}

static int list_finding(void *arg, const struct finding *finding)
{
    struct list_page *page = arg;

    if (!page_takes(page, PAGE_BYTES))
        return 1;
    snprintf(page->last, sizeof(page->last), "%s", finding->id);
    put_finding(page->out, finding);
    return 0;
}

int view_findings(struct db *db, const struct view_query *query, struct buf *out, struct error *err)
{
    struct finding_filter filter = {query->project, query->run, query->search, query->cursor};
    struct run_brief run;

    if (query->cursor && !id_valid("note", query->cursor))
        return page_bad_cursor(err);
    if (query->run && runs_brief(db, query->run, &run, err) < 0)
        return -1;
    struct list_page page = page_begin(out, query, query->run ? MAX_PER_RUN : 50);
    return findings_list(db, &filter, list_finding, &page, err) < 0 ? -1 : page_end(&page);
}
