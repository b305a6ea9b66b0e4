/* JSON numbers taken exactly, whatever their size. */
#pragma once

#include "base/json/json.h"

/* The value is 0.DIGITS times ten to the `exponent`. Borrows the number's text. */
struct decimal {
    int sign;           /* -1, 0 or 1. */
    const char *digits; /* From the first that is not zero; a point among them is skipped. */
    const char *end;    /* After the last that is not zero. */
    int64_t count;
    int64_t exponent;
};

#define DECIMAL_DIVISOR_DIGITS 18

struct decimal decimal_of(struct json number);
int decimal_compare(struct decimal a, struct decimal b);
bool decimal_is_integer(struct decimal number);
/* `divisor` is positive, with a `count` of at most DECIMAL_DIVISOR_DIGITS. */
bool decimal_is_multiple(struct decimal number, struct decimal divisor);
/* Appends a JSON number that is spelled the same for all equal values. */
void decimal_write(struct buf *out, struct decimal number);
