/* The configuration's "projects": for each, the part of the server's catalog that it is granted,
 * and its limits. Any thread may read a catalog, which lasts as long as the projects; only the
 * event loop may look one up. */
#pragma once

#include "server/policy/catalog.h"

struct projects;

/* `section` may be absent. It, and what `whole` points to, are borrowed; the tools are copied.
 * Errors name the field. */
struct projects *projects_new(struct json section, const struct catalog *whole, struct error *err);
/* Gives each project its part of the server's tools anew, and copies it. On the event loop. */
void projects_offer_tools(struct projects *projects, const struct toolset *whole);
/* Takes `fresh`, whose catalogs are found from now on. */
void projects_replace(struct projects *projects, struct projects *fresh);
/* Accepts NULL. */
void projects_free(struct projects *projects);

/* NULL if the configuration has no such project. */
const struct catalog *projects_find(const struct projects *projects, const char *name);
/* The same, but a project that has left the configuration, and whose runs may still be unfinished,
 * gets a catalog with nothing granted. */
const struct catalog *projects_catalog(const struct projects *projects, const char *name);

/* Appends the names of those in the configuration, with spaces between them. */
void projects_list(const struct projects *projects, struct buf *names);

/* Whether `name` will do for a project or a key, and the rule in words. */
bool is_plain_name(const char *name);
#define PLAIN_NAME_RULE "expected 1 to 47 of a-z, 0-9 and _-.@, starting with a letter or a digit"
