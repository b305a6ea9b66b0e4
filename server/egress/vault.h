/* The secrets that the operator lends to runs. Code holds a placeholder, never a value. */
#pragma once

#include "server/egress/credentials.h"
#include "server/policy/placeholders.h"

struct vault;

/* `config` is the configuration's "secrets" object, or absent. */
struct vault *vault_new(struct json config, struct error *err);
void vault_free(struct vault *vault);
/* {NAME: {"hosts", "allow_http"}, …}, so no value. */
struct json vault_describe(const struct vault *vault);

/* Puts values for the placeholders of a request that placeholders_check() has passed. */
void vault_fill(const struct vault *vault, const struct credentials *credentials,
                struct exchange *exchange, struct credential_use *use);
/* Whether any secret may be sent to this host, which could then send it back. */
bool vault_trusts(const struct vault *vault, const struct host_port *to);
/* Puts placeholders for values. */
void vault_scrub(const struct vault *vault, struct buf *text);
