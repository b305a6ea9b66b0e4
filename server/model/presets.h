/* The values of a model's "provider": an API, where it usually is, how it takes a key, and where it
 * departs from that API. */
#pragma once

#include "server/model/provider.h"

/* Where a model's requests go. It owns its strings. */
struct address {
    char *url;            /* The configuration's base_url, else the preset's; or NULL. */
    char *path;           /* Under the URL. */
    char *responses_path; /* Likewise for the Responses API; NULL if there is none. */
};

struct preset {
    const char *name;
    const struct provider *provider;
    const char *base_url;
    const char *key_variable;
    const char *key_header; /* NULL for a bearer token. */
    bool own_server;        /* Else the variable's key goes to the usual address alone. */
    bool one_model;         /* Requests need not name it. */
    int64_t context_tokens;
    unsigned quirks;
    /* The members of the configuration that only this provider has, and what reads them to complete
     * the address and the credentials. Both may be NULL. */
    const char *const *fields;
    int (*locate)(struct model *model, struct json config, const char *path,
                  struct address *address, struct error *err);
    const char *aws_service, *aws_url; /* In the second, "*" stands for the region. */
    const char *body_version; /* If set, a request has this in place of the model's name. */
};

/* Sets the model's provider, its defaults and its endpoint. `model->id` must be set first. */
int preset_apply(struct model *model, struct json config, const char *path, struct error *err);
