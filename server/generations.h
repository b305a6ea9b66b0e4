/*
 * What a reload replaces: the models, tools, secrets, OAuth clients, rules and projects. Each
 * reading of the configuration makes a generation of them. New work goes to the newest, and an
 * earlier one is closed once its last request has ended. All on the event loop.
 */
#pragma once

#include "server/config.h"
#include "server/policy/catalog.h"

struct generations;
struct http_client;
struct projects;
struct services;

/* Makes the first from `config`, and sets its members of `services`, which has its `base`. All the
 * arguments are borrowed. `model` is --model, or NULL. Errors name the file. */
struct generations *generations_new(struct services *services, struct http_client *client,
                                    const struct config *config, const char *model,
                                    struct error *err);
/* After all that reads a catalog, and every request. Accepts NULL. */
void generations_free(struct generations *generations);

/* Once `services` has its sandboxes: runs the loop until the tools are known. */
int generations_discover(struct generations *generations, struct error *err);
/* Returns the projects, which follow each reload and are freed with the generations. `fixed` has
 * the members of a catalog that no reload changes. */
struct projects *generations_open_projects(struct generations *generations,
                                           const struct catalog *fixed, struct error *err);
/* The newest's models_describe(). It stays valid to the end. */
const struct json *generations_models(const struct generations *generations);

/* Reads the file again, and runs the loop meanwhile, so no callback may call this. On success
 * `services` and the projects have the new generation, and `needs_restart` is an array of the other
 * settings that have changed. A failure changes nothing, and names the line. */
int generations_reload(struct generations *generations, struct buf *needs_restart,
                       struct error *err);
