/* The key that this server seals journals with. */
#pragma once

#include "server/journal/seal.h"

/* Reads DIRECTORY/signing.key, or makes it. It is kept out of the database, so that someone who
 * can change the database alone cannot sign what they changed. */
struct seal_key *signing_key_open(const char *directory, struct error *err);
