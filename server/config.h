/* The configuration file, and the defaults that the server and its clients agree on. */
#pragma once

#include "base/json/json.h"
#include "server/policy/policy.h"

#define CONFIG_DEFAULT_LISTEN "127.0.0.1:7420"

/* The sections borrow `text`, and may be absent. Their modules' constructors check them. */
struct config {
    char *path; /* NULL if there is no file. */
    struct buf text;
    struct json root;
    struct json models;
    struct json tools;
    struct json mcp_servers; /* In `all_servers`. */
    struct json secrets;
    struct json oauth_clients;
    struct json sandbox;
    struct json corpora;
    struct json projects;
    struct json webhooks;
    struct json otlp;
    struct buf all_servers;
    struct buf recipes; /* From recipes_read(). */
    struct json rules;  /* Their names are checked once the tools are known. */
    struct policy ceiling;
    int max_active_runs;
    int64_t keep_seconds, keep_mb; /* For the sandboxes of runs that have no slot. */
    struct json tls;
    int log_level; /* An `enum log_level`. */
    int64_t drain_seconds;
    int64_t retention_days; /* 0 keeps runs for ever. */
    int64_t credential_retention_seconds;
    char *credential_key; /* Or NULL. */
    char *public_url;     /* Likewise. */
};

#define scoped_config __attribute__((cleanup(config_free)))

/* Fills a zeroed `config`; a NULL `path` gives the defaults. An error names the file and the
 * field. Call config_free() whatever the outcome. */
int config_load(const char *path, struct config *config, struct error *err);
void config_free(struct config *config);
/* Puts the file's name before an error that a constructor found in a section. Returns -1. */
int config_blame(const struct config *config, struct error *err);
/* Ends such an error with the line of its field, or else of the nearest object around that. */
void config_name_line(const struct config *config, struct error *err);

/* $REPRISE_DATA, else ${XDG_DATA_HOME:-~/.local/share}/reprise. The caller frees it. */
char *config_default_data_directory(struct error *err);
/* DIR/admin.key, which holds the administrator's key and a newline. The caller frees it. */
char *config_admin_key_path(const char *data_directory);
/* Whether $REPRISE_API_KEY is set and not empty. */
bool config_has_admin_key(void);
/* That key if so, else what that file holds; ERR_NOT_FOUND if there
 * is neither. The caller frees it. */
char *config_admin_key(const char *data_directory, struct error *err);

#define DATABASE_URL_VARIABLE "REPRISE_DATABASE_URL"
/* The PostgreSQL that servers share, or NULL. It may hold a password, so never show it. */
const char *config_database_url(void);

struct key_secrets;
/* The administrator's key, and the other variables that open a shared store's keys. Fails with
 * ERR_NOT_FOUND if there is no such key. */
int config_key_secrets(const char *data_directory, struct key_secrets *secrets, struct error *err);
