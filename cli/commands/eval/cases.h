/* The cases of `reprise eval`, and how an answer is judged. */
#pragma once

#include "base/id.h"
#include "cli/client/client.h"

struct eval_case {
    char *label;
    char run[ID_SIZE];   /* The past run to make a trial of, or "". */
    struct buf request;  /* An object, which lacks only "agent". */
    struct buf expected; /* Empty if the answer cannot be checked. */
};

struct eval_cases {
    struct eval_case *items;
    size_t count;
};

/* Adds a case for each line of a JSON Lines file, or of standard input for "-". */
int eval_cases_read(struct eval_cases *cases, const char *path, struct error *err);
/* Adds a case that repeats a past run, and expects its answer if it succeeded. */
int eval_cases_add_run(struct eval_cases *cases, struct client *client, const char *id,
                       struct error *err);
void eval_cases_free(struct eval_cases *cases);

bool eval_answer_matches(struct json expected, struct json answer);
