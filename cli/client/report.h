/* Runs and steps, as people read them. */
#pragma once

#include "cli/client/client.h"

#include <stdio.h>

bool run_ended(struct json run);
/* Whether it waits, and will go on by itself. */
bool run_needs_nothing(struct json run);
/* Whether it has ended, or waits for a decision or a signal. */
bool run_settled(struct json run);
/* The run's `waiting`, or that of its sub-agent. */
struct json run_wait(struct json run);
/* The exit status that stands for a settled run. A replay is judged by its verdict. */
int run_exit_status(struct json run);

/* A step's heading and code, then its calls, output and error. */
void report_step_start(FILE *out, struct json step);
void report_step_end(FILE *out, struct json step);
/* Of a queued run, each if it has one: its start_at, and the run that it waits for. */
void report_start(FILE *out, struct json run);
void report_blocker(FILE *out, struct json run);
/* The status, with the error, the verdict, or what is to be decided and the commands for that. */
void report_outcome(FILE *out, const struct client *client, struct json run);
/* What differs between two writes, a few lines for each name. */
void report_differences(FILE *out, struct json differences);
/* `prefix`, then "target(arguments)" on one line, with no newline. */
void report_call(FILE *out, const char *prefix, struct json call, size_t width);
