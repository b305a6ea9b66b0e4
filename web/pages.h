/* The pages and forms that routes.c lists, and the larger parts that they share. */
#pragma once

#include "server/archive/verify.h"
#include "web/page.h"

#define STEPS_PER_PAGE 50
#define AGENT_HINT "JSON to merge over the agent, such as {\"policy\": {\"memory_mb\": 1024}}."

page_writer runs_page, inbox_page, run_page, step_page, compare_page, findings_page;
page_writer new_run_page, new_run_read;
page_writer fork_page, fork_read;
page_writer decision_read, inbox_read, trial_page;
page_writer signal_read, message_read;
page_writer finding_read, finding_add;
page_writer file_promote;

route_handler sign_in_page, sign_in_post, sign_out_post;
/* Answers a request that has no valid key or session with the form to sign in. */
void sign_in_ask(struct page *page);

/* Names the page's parameters but for `except`; `in_form`, it also sends them again. Returns
 * whether there were any, and then leaves a paragraph open. */
bool write_kept_filters(struct page *page, const char *const *except, bool in_form);

route_handler file_image, journal_image, file_download, step_download, run_download;

/* What the step ran, or else what was proposed for it. */
struct json step_code(const struct step *step);
/* As page_load_run(), and reads the step in the path. */
int page_load_step(struct page *page, struct run_part *part, struct error *err);

/* An item of a list of runs. */
void write_run_row(struct html *out, struct json run);

/* These add to the page of a loaded run. */

/* Its title, status and origin, under which its other pages stand too. */
void write_run_heading(struct page *page, const char *subpage);
/* Whether it is a program, not a person, that the run waits for. */
bool waits_for_caller(struct json waiting);
int write_decision(struct page *page, struct error *err);
/* For one that needs no decision. */
void write_passive_wait(struct page *page);
/* Its unread signals and messages, and the forms to send more. */
void write_sending(struct page *page);
int write_timeline(struct page *page, struct error *err);
void write_trial_notice(struct page *page);
/* The step that the run failed at, if the page shows it above the others; or 0. */
int failed_step(const struct page *page);
int write_failed_step(struct page *page, struct error *err);
int write_steps(struct page *page, struct error *err);
int write_step_files(struct page *page, const struct step *step, bool brief, struct error *err);
/* Those that the step's code showed, or else those of the follow-up task before it. */
void write_step_images(struct page *page, const struct step *step, bool shown_by_code);
void write_task_images(struct page *page);
int write_findings(struct page *page, bool with_form, struct error *err);
/* `found` is NULL if the journal has not been verified. */
int write_facts(struct page *page, const struct verification *found, struct error *err);

/* Of a wait or a call. */
void write_differences(struct html *out, struct json differences);
/* A wait's `earlier`. Returns whether it showed all that was sent. */
bool write_earlier(struct html *out, struct json earlier);

/* What a step's code names, what a diff adds to that, or what the step used. */
void write_capabilities(struct html *out, struct json preview);
void write_grants(struct html *out, struct json run);
/* A diff, with a warning if it adds a capability. `holder` is a step or `waiting`. */
void write_diff(struct html *out, struct json holder, size_t limit);
