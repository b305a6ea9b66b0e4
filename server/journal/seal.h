/* Signing a finished journal's last hash with Ed25519. Safe on any thread. */
#pragma once

#include "base/error.h"
#include "storage/tables/journal.h"

struct seal_key;

/* Reads DIRECTORY/signing.key, or makes it. It is kept out of the database, so that someone who
 * can change the database alone cannot sign what they changed. */
struct seal_key *seal_key_open(const char *directory, struct error *err);
void seal_key_free(struct seal_key *key);
/* Hexadecimal. */
const char *seal_public_key(const struct seal_key *key);

void seal_sign(const struct seal_key *key, const char *run, const char *head, struct seal *seal);
/* Whether the seal's own key signed this. Whose key that is, is for the caller to judge. */
bool seal_valid(const struct seal *seal, const char *run, const char *head);
