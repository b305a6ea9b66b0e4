/*
 * One request's page. It is written off the loop, from one snapshot of the database. A form is
 * checked and carried out first, and then leads on to a run or is shown again as it was typed.
 */
#pragma once

#include "server/policy/catalog.h"
#include "server/runner/runner.h"
#include "storage/index/steps.h"
#include "web/html.h"
#include "web/web.h"

struct page {
    const struct web *web;
    struct request *request;
    const struct catalog *catalog; /* Of the caller's project. */
    struct db *db;
    const char *id;     /* The run in the path, or NULL. */
    struct query typed; /* The fields of the form that was sent. */
    struct error fault; /* Why it was refused, if there is a `code`. */
    char form_token[DIGEST_SIZE];
    bool is_foreign; /* The request came from another site. */

    /* Set by page_load_run(). */
    struct run_size size;
    enum run_status status;
    struct json created;    /* An outline; see server/journal/outline.h. */
    struct json first_turn; /* Likewise of the turn with the first task's variables and images. */
    struct json run;
    struct buf run_text;

    /* What a page_writer makes. */
    struct html body;
    const char *title;
    const char *section; /* The title of the navigation's current item. */
    bool refreshes;      /* Has no effect on a page with a field. */
    int looks;           /* How many files it has looked into. */

    struct buf order;  /* What a form asks for, as the API would take it. */
    char anchor[48];   /* Where in the run's pages a form leads. */
    struct buf report; /* What became of a form's many decisions. */
    char address[64];  /* Where it refreshes to and its form leads, if not to a run. */
};

typedef int page_writer(struct page *page, struct error *err);
/* On the loop. Takes the page, and answers it. */
typedef void page_action(struct page *page);

/* A route's `detail`. A form has `read`, which writes the order, perhaps off the loop; and one of
 * `command`, `act` and `change`, which runs in a write job. */
struct page_kind {
    page_writer *write;
    page_writer *read;
    runner_action *command;
    page_writer *change;
    bool decides_many; /* In place of those. The page is then written, with its `report`. */
    page_action *act;
    bool reads_journals;  /* Whole ones, as does any page that is asked to `verify`. */
    const char *leads_to; /* After a `change` that is not a run's. */
};

route_handler page_get, page_post;

/* For routes that answer on the loop. The next three answer the request, and free. */
struct page *page_new(const struct web *web, struct request *request);
void page_send(struct page *page, int status);
void page_fail(struct page *page, const struct error *err);
void page_redirect(struct page *page, const char *location);
void page_free(struct page *page);
/* Reads the form into `typed`. Refuses one from another site, or without the caller's token. */
int page_accept_form(struct page *page, struct error *err);

/* For a page_action. Each takes the page. The first shows it again, with why its form was refused.
 */
void page_refuse_form(struct page *page, const struct error *err);
runner_done page_lead_to_run;

/* A query parameter, or NULL. */
const char *page_parameter(const struct page *page, const char *name);
/* Loads the run in the path. After `journal_damaged`, `run` is still set. */
int page_load_run(struct page *page, struct error *err);
/* Gives a member of one of the run's outlines, with its large values. `holder` then owns it. */
int page_read_member(const struct page *page, struct json value, struct buf *holder,
                     struct json *whole, struct error *err);
/* Whether to offer forms that change something. */
bool page_may_write(const struct page *page);
bool page_may_review(const struct page *page);

/* Wraps the body in the frame that every page has. */
void layout_write(struct html *out, const struct page *page);
