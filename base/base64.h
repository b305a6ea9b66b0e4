/* Base64 as in RFC 4648, with padding and without line breaks. Texts are under 2 GiB. */
#pragma once

#include "base/buf.h"

#include <stdbool.h>

void base64_encode(struct buf *out, const void *bytes, size_t len);
/* Appends the bytes, or returns false and appends nothing. */
bool base64_decode(struct buf *out, const char *text, size_t len);
