/* An HTTP request in one spelling, without what varies from one send of it to the next. */
#pragma once

#include "server/policy/exchange.h"
#include "server/policy/named_values.h"

/* Stored digests cover these numbers. */
enum body_kind {
    BODY_BYTES = 0,
    BODY_JSON = 1,
    BODY_FORM = 2,
    BODY_MULTIPART = 3,
};

/* Starts as `{0}`. The lists are sorted. */
struct plain_request {
    struct exchange sent;
    struct buf address;          /* The URL without its query. */
    struct named_values query;   /* A secret's placeholder has lost its name. */
    struct named_values headers; /* Named in lower case. */
    struct named_values secrets; /* The names of those whose placeholders it carries. */
    enum body_kind kind;
    struct buf body;            /* The bytes, or what plain_json() wrote. */
    struct named_values fields; /* Of a form or a multipart body, whose `body` is empty. */
};

#define scoped_plain_request __attribute__((cleanup(plain_request_free)))

/* False if the call is not a request that could be sent. Free it whatever the outcome. */
bool plain_request_read(struct json target, struct json arguments, struct plain_request *request);
void plain_request_free(struct plain_request *request);

/* Appends one spelling for equal values: members sorted, and 5.0 as 5. A value that readers may
 * take in different ways, as when a name is repeated, keeps its own order and escapes. */
void plain_json(struct buf *out, struct json value);
