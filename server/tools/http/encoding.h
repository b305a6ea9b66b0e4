/* From a call's arguments to the parts of its request. No argument leaves its place. No I/O. */
#pragma once

#include "server/tools/http/route.h"

/* Starts as `{0}`. */
struct encoded_request {
    struct buf url;
    char **headers; /* "Name: value" for each argument that is a header. */
    size_t header_count;
    struct buf body;
    char *content_type; /* NULL without a body. */
};

#define scoped_encoded_request __attribute__((cleanup(encoded_request_free)))

/* The same arguments give the same bytes. Fails with `invalid_arguments`. */
int request_encode(struct encoded_request *request, const struct route *route,
                   struct json arguments, struct error *err);
void encoded_request_free(struct encoded_request *request);
