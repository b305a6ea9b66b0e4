#include "web/page.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/cluster/outage.h"
#include "server/http/problem.h"
#include "server/http/sessions.h"
#include "storage/index/outlines.h"
#include "storage/index/turns.h"
#include "storage/store.h"
#include "web/access.h"
#include "web/form.h"
#include "web/pages.h"

#include <openssl/crypto.h>
#include <string.h>

#define POLICY                                                                   \
    "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; " \
    "base-uri 'none'; frame-ancestors 'none'"

/* A browser says where a form came from. The token guards all but signing in, which has none. */
static bool is_from_elsewhere(const struct request *request)
{
    const char *site = request_header(request, "Sec-Fetch-Site");
    const char *origin = request_header(request, "Origin");
    const char *host = request_header(request, "Host");

    if (site)
        return strcmp(site, "same-origin") != 0 && strcmp(site, "none") != 0;
    if (!origin)
        return false;
    const char *authority = strstr(origin, "://");
    return !authority || !host || strcmp(authority + strlen("://"), host) != 0;
}

struct page *page_new(const struct web *web, struct request *request)
{
    struct page *page = xalloc(sizeof(*page));
    const struct caller *caller = &request->caller;

    *page = (struct page){
        .web = web, .request = request, .catalog = runner_catalog(web->runner, caller->project)};
    page->is_foreign = request->connection && is_from_elsewhere(request);
    page->id = query_get(&request->segments, "id");
    if (caller->scopes)
        sessions_form_token(web->auth->sessions, *caller->session ? caller->session : caller->key,
                            page->form_token);
    return page;
}

void page_free(struct page *page)
{
    query_free(&page->typed);
    free((char *)page->created.text);
    free((char *)page->first_turn.text);
    buf_free(&page->run_text);
    buf_free(&page->order);
    buf_free(&page->report);
    html_free(&page->body);
    free(page);
}

static void reply(struct page *page, int status, struct buf *body)
{
    struct request *request = page->request;

    request_set_header(request, "Content-Security-Policy", POLICY);
    request_set_header(request, "Referrer-Policy", "same-origin");
    request_set_header(request, "Cross-Origin-Opener-Policy", "same-origin");
    if (status == 401)
        request_set_header(request, "WWW-Authenticate", "Bearer");
    page_free(page);
    request_reply(request, status, "text/html; charset=utf-8", body);
}

void page_send(struct page *page, int status)
{
    struct html whole = {0};

    layout_write(&whole, page);
    reply(page, status, &whole.markup);
}

void page_redirect(struct page *page, const char *location)
{
    request_set_header(page->request, "Location", location);
    reply(page, 303, &(struct buf){0});
}

void page_fail(struct page *page, const struct error *err)
{
    int status = problem_status(err);

    if (error_is_ours(err))
        log_failure(err, NULL, "a page failed with %s: %s", err->code, err->message);
    html_free(&page->body);
    page->title = status_phrase(status);
    page->refreshes = false;
    page->fault.code = NULL;
    html(&page->body,
         "<div class=\"card narrow\"><h1>{}</h1><p>{}</p><p class=\"quiet\"><code>{}</code></p>"
         "<p><a href=\"/runs\">Go to the runs</a></p></div>",
         page->title, err->message, err->code);
    page_send(page, status);
}

void web_fail(struct request *request, void *web, const struct error *err)
{
    struct page *page = page_new(web, request);

    if (err->kind == ERR_UNAUTHORIZED)
        sign_in_ask(page);
    else
        page_fail(page, err);
}

const char *page_parameter(const struct page *page, const char *name)
{
    return query_get(&page->request->query, name);
}

bool page_may_write(const struct page *page)
{
    return caller_may(&page->request->caller, SCOPE_RUN);
}

bool page_may_review(const struct page *page)
{
    return caller_may(&page->request->caller, SCOPE_REVIEW);
}

int page_load_run(struct page *page, struct error *err)
{
    const struct caller *caller = &page->request->caller;
    struct journal_event first;
    struct turn turn;

    if (access_view(page->db, caller, view_run, (struct view_query){.run = page->id},
                    &page->run_text, err) < 0)
        return -1;
    page->run = json_of(&page->run_text);
    int status = choice_index(json_get(page->run, "status"), run_status_names);
    page->status = status < 0 ? RUN_FAILED : (enum run_status)status;
    if (steps_measure(page->db, page->id, &page->size, err) < 0 ||
        outlines_get(page->db, page->id, 1, &first, err) < 0)
        return -1;
    page->created = first.data;
    if (turns_find(page->db, page->id, TURN_STEP, 1, &turn, err) < 0 ||
        outlines_get(page->db, turn.run, 1, &first, err) < 0)
        return -1;
    page->first_turn = first.data;
    return 0;
}

int page_read_member(const struct page *page, struct json value, struct buf *holder,
                     struct json *whole, struct error *err)
{
    json_open(holder, NULL, '{');
    json_put(holder, "value", value);
    json_close(holder, '}');
    if (outlines_expand(page->db, page->id, holder, SIZE_MAX, err) < 0)
        return -1;
    *whole = json_get(json_of(holder), "value");
    return 0;
}

static const struct page_kind *kind_of(const struct page *page)
{
    return page->request->route->detail;
}

static int write_page(struct db *db, void *arg, struct error *err)
{
    struct page *page = arg;

    page->db = db;
    return kind_of(page)->write(page, err);
}

static void on_written(void *arg, const struct error *err)
{
    struct page *page = arg;

    if (err)
        page_fail(page, err);
    else
        page_send(page, page->fault.code ? problem_status(&page->fault) : 200);
}

static void start_writing(struct page *page)
{
    bool is_long = kind_of(page)->reads_journals || page_parameter(page, "verify");
    store_read_function *queue = is_long    ? store_read_long
                                 : page->id ? store_read_piece
                                            : store_read;

    queue(page->web->store, page->request->caller.project, write_page, on_written, page);
}

int page_get(struct request *request, void *context, struct error *err)
{
    start_writing(page_new(context, request));
    return 0;
}

int page_accept_form(struct page *page, struct error *err)
{
    size_t len = 0;
    const char *body = request_body(page->request, &len);

    if (page->is_foreign)
        return error_set(err, ERR_FORBIDDEN, "foreign_form",
                         "This form came from another site, so nothing was done.");
    if (form_parse(&page->typed, body, len, err) < 0)
        return -1;
    const char *token = form_value(page, "csrf");
    if (*page->form_token && (strlen(token) != DIGEST_SIZE - 1 ||
                              CRYPTO_memcmp(token, page->form_token, DIGEST_SIZE) != 0))
        return error_set(err, ERR_FORBIDDEN, "foreign_form",
                         "This form is not from your present session, so nothing was done. Go "
                         "back, reload the page and send it again.");
    return 0;
}

void page_refuse_form(struct page *page, const struct error *err)
{
    page->fault = *err;
    start_writing(page);
}

void page_lead_to_run(void *arg, const char *run, const struct error *err)
{
    struct page *page = arg;

    if (err) {
        page_refuse_form(page, err);
        return;
    }
    scoped_free char *location =
        *page->address ? xstrdup(page->address) : xprintf("/runs/%s%s", run, page->anchor);
    page_redirect(page, location);
}

static void on_many_decided(void *arg, struct buf *report, const struct error *err)
{
    struct page *page = arg;

    page->report = *report;
    *report = (struct buf){0};
    if (err)
        page_refuse_form(page, err);
    else
        start_writing(page);
}

static int make_change(struct db *db, void *arg, struct error *err)
{
    struct page *page = arg;

    page->db = db;
    return kind_of(page)->change(page, err);
}

static void on_changed(void *arg, const struct error *err)
{
    struct page *page = arg;

    if (!err && kind_of(page)->leads_to)
        page_redirect(page, kind_of(page)->leads_to);
    else
        page_lead_to_run(page, page->id, err);
}

static void send_command(struct page *page)
{
    const char *once = form_value(page, "once");
    struct run_request order = {.run = page->id,
                                .body = json_of(&page->order),
                                .author = page->request->caller.name,
                                .project = page->request->caller.project,
                                .may_review = page_may_review(page)};
    char key[DIGEST_SIZE];

    /* A double click makes one run; going back and changing the form makes another. */
    if (*once) {
        sha256_hex2(once, strlen(once), buf_str(&page->order), page->order.len, key);
        order.idempotency_key = key;
    }
    if (kind_of(page)->decides_many)
        runner_decide_many(page->web->runner, &order, on_many_decided, page);
    else
        kind_of(page)->command(page->web->runner, &order, page_lead_to_run, page);
}

/* A fault in a field is the page's to show. */
static int read_form(void *arg, struct error *err)
{
    struct page *page = arg;

    if (page_accept_form(page, err) < 0)
        return -1;
    if (kind_of(page)->read && kind_of(page)->read(page, err) < 0)
        page->fault = *err;
    return 0;
}

static void on_form_read(void *arg, const struct error *refusal)
{
    struct page *page = arg;
    struct error err;

    if (refusal || request_still_wanted(page->request, &err) < 0)
        page_fail(page, refusal ? refusal : &err);
    else if (page->fault.code)
        page_refuse_form(page, &page->fault);
    else if (kind_of(page)->change)
        store_write(page->web->store, make_change, on_changed, page);
    else if (kind_of(page)->act)
        kind_of(page)->act(page);
    else
        send_command(page);
}

int page_post(struct request *request, void *web, struct error *err)
{
    request_read_body(request, read_form, on_form_read, page_new(web, request));
    return 0;
}
