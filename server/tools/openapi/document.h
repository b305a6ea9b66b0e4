/* An OpenAPI document, and its references. No I/O. */
#pragma once

#include "base/json/json.h"
#include "base/map.h"

#define DOCUMENT_MAX_BYTES ((size_t)32 << 20)

/* Starts as `{0}`. */
struct document {
    struct buf text; /* As JSON. */
    struct json root;
    struct map members; /* Of each container that a reference has passed through. */
    /* About the bytes that may still be scanned. References let a short document ask for any amount
     * of work. Once this is negative, what is made from the document is incomplete. */
    int64_t budget;
};

#define scoped_document __attribute__((cleanup(document_free)))

/* Takes JSON or YAML, in UTF-8 or in UTF-16 with a byte-order mark. */
int document_read(struct document *document, const char *bytes, size_t len, struct error *err);
void document_free(struct document *document);

/* Charges for scanning `value`. Returns whether the budget reached. */
bool document_spend(struct document *document, struct json value);
/* What the value of a "$ref" points to. Absent, with the reason, if that is not in the document. */
struct json document_follow(struct document *document, struct json reference, struct error *err);
/* `value` itself, or the end of its chain of references; absent as above. */
struct json document_resolve(struct document *document, struct json value, struct error *err);

/* Reads a boolean, also as YAML 1.1 spells one. */
bool document_flag(struct json value, bool fallback);
/* Appends the first paragraph of a string, on one line, and at most about `limit` bytes of it. */
void document_add_brief(struct buf *out, struct json text, size_t limit);
