/*
 * Rules on calls; docs/reference/tools/rules.md has their meaning. They stay JSON. A call is judged
 * in three moves: rules_select() writes a check for each rule that may apply, storage/rules/ adds
 * what only the database knows, and rules_judge() gives the verdict. No I/O.
 */
#pragma once

#include "base/crypto.h"
#include "server/policy/catalog.h"

#define RULE_DENIED "rule_denied"

/* Checks the form of the member "rules" of `holder`, which stands at `path`. */
int rules_check(struct json holder, const char *path, struct error *err);
/* For rules that have passed that, as their author wrote them: refuses a repeated name, and a tool
 * or an argument that does not exist. `own` is an array of the run's own definitions, or absent. */
int rules_check_names(struct json rules, const char *path, const struct toolset *offered,
                      struct json own, struct error *err);
/* As json_put_merged() for two agents, but the rules of `over` are added to those of `under`. */
void rules_merge_agents(struct buf *out, struct json under, struct json over);

/* Each an array, or absent. */
struct rule_lists {
    struct json configuration, project, agent;
};

struct ruled_call {
    struct json target, arguments;
    struct json tool; /* Its pinned definition; absent for a request to a host. */
    struct json subject;
    int64_t at;
};

/*
 * Writes an array of checks, or nothing if no rule can apply. A check has the `rule`, and:
 *   doubt     why the rule applies whatever the database says
 *   values    for `unless_from`, those that must have been seen
 *   counter   for `total`, its name; with this call's `amount`, the window's start as `since`, and
 *             the digest of the `subject`
 * It is complete with `unseen`, the first such value if there is one, and the counter's `sum`.
 */
void rules_select(struct buf *out, const struct rule_lists *lists, const struct toolset *offered,
                  const struct ruled_call *call);
/* Whether a check has the member, such as "counter". */
bool rule_checks_have(struct json checks, const char *member);
/* "" for an absent one. Totals outlive runs, so they do not hold a user's name. */
void rules_digest_subject(struct json subject, char out[DIGEST_SIZE]);

/* From the mildest. */
enum rule_action {
    RULE_ALLOW,
    RULE_ASK,
    RULE_DENY,
};

/* Starts as `{0}`. */
struct verdict {
    enum rule_action action;
    struct buf rules;   /* An array of the names of those that take that action. */
    struct buf message; /* Why. A denial's is for the model, so it holds no value and no sum. */
    struct buf amounts; /* An object: what the call adds to each counter if it is made. Or empty. */
};

#define scoped_verdict __attribute__((cleanup(verdict_free)))

/* `checks` are complete, or absent. */
void rules_judge(struct json checks, struct verdict *verdict);
void verdict_free(struct verdict *verdict);

/* A member that is one item or an array of them, as `tool` and `host` are. */
bool rule_next_item(struct json list, struct json *item);
#define rule_each(item, list) for (struct json item = {0}; rule_next_item(list, &(item));)
