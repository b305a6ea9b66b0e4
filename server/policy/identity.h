/* When two writes are the same one. docs/reference/runs/durability.md has the rules. */
#pragma once

#include "base/crypto.h"
#include "server/policy/write_settings.h"

#define IDENTITY_SIZE 33

/* Digests, in hexadecimal. Stored, so what each one covers may not change. */
struct identity {
    char place[IDENTITY_SIZE];    /* The tool, or the URL without its query. */
    char exact[IDENTITY_SIZE];    /* All of the write, but for what varies by itself. */
    char content[IDENTITY_SIZE];  /* The same without headers. For a tool, `exact`. */
    char shape[IDENTITY_SIZE];    /* `content` with every string value emptied. */
    char declared[IDENTITY_SIZE]; /* By the declared identity; "" if none applies to this call. */
    char key[IDENTITY_SIZE];      /* Of an Idempotency-Key that the code set, or "". */
};

/* `arguments` includes the `bound` ones. Takes any object, even one that could not be sent. */
struct identity identity_of(struct json target, struct json arguments, struct json bound,
                            struct json declared);
/* Makes it a write for `subject`, a string or absent. Only `declared` changes, as no other digest
 * is compared between families, and a family has one subject. */
void identity_add_subject(struct identity *identity, struct json subject);
/* The Idempotency-Key that the code set, for the caller to free; or NULL. */
char *identity_own_key(struct json target, struct json arguments);
/* Writes an object of what differs, by name, each as {"earlier", "now"}: a tool's arguments, or a
 * request's "method", "url", "secrets", "body" and "headers". Leaves out what varies by itself, and
 * cuts long values. Of the headers, each side shows only those that differ. */
void identity_put_differences(struct buf *out, const char *key, struct json target,
                              struct json earlier, struct json now);
