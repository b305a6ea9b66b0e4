/* The key under which runs' credentials are stored. No backup holds it. */
#pragma once

#include "base/error.h"

#define CREDENTIAL_KEY_SHORTEST 32

struct credential_key;

/* `configured` is the key itself, or NULL for that of DIR/credentials.key, or else a new one. */
struct credential_key *credential_key_open(const char *directory, const char *configured,
                                           struct error *err);
/* Accepts NULL. */
void credential_key_free(struct credential_key *key);
const char *credential_key_text(const struct credential_key *key);
/* Makes a new key durable, before its first use. For the writer's thread alone. */
int credential_key_save(struct credential_key *key, struct error *err);
