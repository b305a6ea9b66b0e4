#include "base/embedded.h"
#include "base/json/fields.h"
#include "web/overview/overview.h"
#include "web/pages.h"
#include "web/retries/retries.h"
#include "web/schedules/schedules.h"

#define KIND(...) (&(const struct page_kind){__VA_ARGS__})
#define FAILURE_FILTERS "cause", "agent", "created_after", "created_before", "metadata.*"

struct asset {
    const char *path;
    const char *type;
};

static const struct asset stylesheet = {"web/assets/style.css", "text/css; charset=utf-8"};
static const struct asset icon = {"web/assets/icon.svg", "image/svg+xml"};

static int asset_get(struct request *request, void *web, struct error *err)
{
    const struct asset *asset = request->route->detail;
    struct buf body = {0};

    buf_puts(&body, embedded_text(asset->path));
    request_reply(request, 200, asset->type, &body);
    return 0;
}

static int home(struct request *request, void *web, struct error *err)
{
    page_redirect(page_new(web, request), "/overview");
    return 0;
}

const struct route web_routes[] = {
    {"GET", "/", SCOPE_PUBLIC, home, .place = SERVED_HERE},
    {"GET", "/assets/style.css", SCOPE_PUBLIC, asset_get, NULL, &stylesheet, .place = SERVED_HERE},
    {"GET", "/assets/icon.svg", SCOPE_PUBLIC, asset_get, NULL, &icon, .place = SERVED_HERE},
    {"GET", "/sign-in", SCOPE_PUBLIC, sign_in_page, FIELDS("token", "next"),
     .place = SERVED_ANYWHERE},
    {"POST", "/sign-in", SCOPE_PUBLIC, sign_in_post, .place = SERVED_ANYWHERE},
    {"POST", "/sign-out", SCOPE_READ, sign_out_post},

    {"GET", "/overview", SCOPE_READ, page_get, NULL, KIND(overview_page)},
    {"GET", "/failures", SCOPE_READ, page_get, FIELDS(FAILURE_FILTERS, "cursor"),
     KIND(failures_page)},
    {"POST", "/failures", SCOPE_RUN, page_post, FIELDS(FAILURE_FILTERS),
     KIND(failures_page, dismissal_read, .change = dismissal_add, .leads_to = "/failures")},
    {"GET", "/runs", SCOPE_READ, page_get,
     FIELDS("search", "status", "kind", "family", FAILURE_FILTERS, "tool", "write_outcome",
            "cursor"),
     KIND(runs_page)},
    {"GET", "/inbox", SCOPE_READ, page_get, FIELDS("cursor", "select"), KIND(inbox_page)},
    {"POST", "/inbox", SCOPE_REVIEW, page_post, NULL,
     KIND(inbox_page, inbox_read, .decides_many = true)},
    {"GET", "/findings", SCOPE_READ, page_get, FIELDS("run", "search", "cursor"),
     KIND(findings_page)},
    {"GET", "/runs/new", SCOPE_RUN, page_get, NULL, KIND(new_run_page)},
    {"POST", "/runs/new", SCOPE_RUN, page_post, NULL,
     KIND(new_run_page, new_run_read, runner_create), .body = BODY_LARGE},

    {"GET", "/runs/{id}", SCOPE_READ, page_get, FIELDS("from", "paused", "verify"), KIND(run_page)},
    {"GET", "/runs/{id}/steps/{step}", SCOPE_READ, page_get, NULL, KIND(step_page)},
    {"GET", "/runs/{id}/steps/{step}/json", SCOPE_READ, step_download},
    {"GET", "/runs/{id}/steps/{step}/images/{image}", SCOPE_READ, journal_image},
    {"GET", "/runs/{id}/images/{image}", SCOPE_READ, journal_image},
    /* As in the API: an export holds the seed. */
    {"GET", "/runs/{id}/export", SCOPE_RUN, run_download},
    {"GET", "/runs/{id}/compare", SCOPE_READ, page_get, FIELDS("with"),
     KIND(compare_page, .reads_journals = true)},
    {"GET", "/runs/{id}/trial", SCOPE_READ, page_get, NULL,
     KIND(trial_page, .reads_journals = true)},
    {"GET", "/runs/{id}/fork", SCOPE_RUN, page_get, FIELDS("from_step"),
     KIND(fork_page, .reads_journals = true)},
    {"POST", "/runs/{id}/fork", SCOPE_RUN, page_post, NULL, KIND(fork_page, fork_read, runner_fork),
     .body = BODY_LARGE},
    {"POST", "/runs/{id}/replay", SCOPE_RUN, page_post, NULL, KIND(run_page, NULL, runner_replay)},
    {"POST", "/runs/{id}/cancel", SCOPE_RUN, page_post, NULL, KIND(run_page, NULL, runner_cancel)},
    {"POST", "/runs/{id}/signals", SCOPE_RUN, page_post, NULL,
     KIND(run_page, signal_read, runner_signal)},
    {"POST", "/runs/{id}/messages", SCOPE_RUN, page_post, NULL,
     KIND(run_page, message_read, runner_message)},
    {"POST", "/runs/{id}/decisions", SCOPE_REVIEW, page_post, NULL,
     KIND(run_page, decision_read, runner_decide), .body = BODY_LARGE},
    {"POST", "/runs/{id}/findings", SCOPE_RUN, page_post, NULL,
     KIND(run_page, finding_read, .change = finding_add)},
    {"GET", "/runs/{id}/artifacts/{artifact}", SCOPE_READ, file_download},
    {"GET", "/runs/{id}/artifacts/{artifact}/image", SCOPE_READ, file_image},
    {"POST", "/runs/{id}/artifacts/{artifact}/promote", SCOPE_REVIEW, page_post, NULL,
     KIND(run_page, .change = file_promote)},

    {"GET", "/retries", SCOPE_READ, page_get, FIELDS("cursor"), KIND(batches_page)},
    {"POST", "/retries", SCOPE_RUN, page_post, NULL,
     KIND(batches_page, retry_read, .act = retry_start)},
    {"GET", "/retries/new", SCOPE_RUN, page_get,
     FIELDS("run", "cause", "agent", "created_after", "created_before", "metadata.*"),
     KIND(retry_preview_page, .reads_journals = true)},
    {"GET", "/retries/{batch}", SCOPE_READ, page_get, NULL, KIND(batch_page)},
    {"POST", "/retries/{batch}/cancel", SCOPE_RUN, page_post, NULL,
     KIND(batch_page, .change = batch_cancel)},

    {"GET", "/schedules", SCOPE_READ, page_get, FIELDS("cursor"), KIND(schedules_page)},
    {"POST", "/schedules", SCOPE_RUN, page_post, NULL,
     KIND(schedules_page, schedule_read, .act = schedule_save)},
    {"GET", "/schedules/{name}", SCOPE_READ, page_get, NULL, KIND(schedule_page)},
    {"POST", "/schedules/{name}", SCOPE_RUN, page_post, NULL,
     KIND(schedule_page, schedule_read, .act = schedule_save)},
    {"POST", "/schedules/{name}/pause", SCOPE_RUN, page_post, NULL,
     KIND(schedule_page, .act = schedule_pause)},
    {"POST", "/schedules/{name}/resume", SCOPE_RUN, page_post, NULL,
     KIND(schedule_page, .act = schedule_resume)},
    {"POST", "/schedules/{name}/run", SCOPE_RUN, page_post, NULL,
     KIND(schedule_page, .act = schedule_run)},
    {"POST", "/schedules/{name}/delete", SCOPE_RUN, page_post, NULL,
     KIND(schedule_page, .act = schedule_delete)},
    {NULL},
};
