/* Signing a finished journal's last hash with Ed25519. Safe on any thread. */
#pragma once

#include "base/buf.h"
#include "base/error.h"

#include <stdbool.h>

struct seal_key;

/* Both are hexadecimal. */
struct seal {
    char public_key[65];
    char signature[129];
};

/* Appends a new private key in PEM. */
int seal_key_generate(struct buf *pem, struct error *err);
/* NULL unless it is an Ed25519 private key in PEM. */
struct seal_key *seal_key_parse(const struct buf *pem);
void seal_key_free(struct seal_key *key);
/* Hexadecimal. */
const char *seal_public_key(const struct seal_key *key);

void seal_sign(const struct seal_key *key, const char *run, const char *head, struct seal *seal);
/* Whether the seal's own key signed this. Whose key that is, is for the caller to judge. */
bool seal_valid(const struct seal *seal, const char *run, const char *head);
