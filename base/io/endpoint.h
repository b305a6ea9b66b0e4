/* An HTTP service that the operator configured: its address, its headers and their secrets. */
#pragma once

#include "base/io/secrets.h"

/* A header whose value comes with each request. */
struct credential_header {
    char *name, *credential, *prefix;
};

/* Starts as `{0}`. */
struct endpoint {
    char *url;
    char *origin;   /* Such as "https://example.com:443": fit for messages. */
    char **headers; /* "Name: value", NULL-terminated once there is one. */
    size_t header_count;
    struct secrets secrets;
    bool takes_credentials; /* Set before its headers are read. */
    struct credential_header *credentials;
    size_t credential_count;
};

/* Whether `name` will do for a credential, and the rule in words. */
bool is_credential_name(const char *name);
#define CREDENTIAL_NAME_RULE "a credential's name is a Python name of at most 48 characters"
/* Reads the "credential" of an object. The caller frees `*name`. */
int credential_name_read(struct json object, const char *path, char **name, struct error *err);

/* Sets the URL, with its path made to end in `suffix`, which may be "". A password in it is a
 * secret, and so is a query value that is long or named like one. `path` and `key` name the field
 * for the error. */
int endpoint_set_url(struct endpoint *endpoint, const char *url, const char *suffix,
                     const char *path, const char *key, struct error *err);
/* Adds a header, or replaces the one of that name. */
void endpoint_set_header(struct endpoint *endpoint, const char *name, const char *value);
/* Refuses what is no header's name, or that of one which only Reprise sets. */
int endpoint_check_header_name(const char *name, const char *path, struct error *err);
/* Sets the headers in the member "headers" of `config`. A value is a secret if it comes from the
 * environment or a file, or if the header is named like one. */
int endpoint_read_headers(struct endpoint *endpoint, struct json config, const char *path,
                          struct error *err);
/* The same for a member of another name. */
int endpoint_read_headers_at(struct endpoint *endpoint, struct json config, const char *path,
                             const char *member, struct error *err);
/* Adds the other's headers, but for those that take credentials, and its secrets. */
void endpoint_add_headers(struct endpoint *endpoint, const struct endpoint *other);
void endpoint_free(struct endpoint *endpoint);
#define scoped_endpoint __attribute__((cleanup(endpoint_free)))
