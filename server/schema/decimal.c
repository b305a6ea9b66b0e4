#include "server/schema/decimal.h"

#include <ctype.h>
#include <inttypes.h>

/* Beyond any text's length, and far from overflow. */
#define EXPONENT_MAX 1000000000000000

static int64_t read_exponent(const char *at, const char *end)
{
    int64_t value = 0;
    int sign = 1;

    for (; at < end; at++) {
        if (*at == '-')
            sign = -1;
        else if (isdigit((unsigned char)*at) && value < EXPONENT_MAX)
            value = value * 10 + (*at - '0');
    }
    return sign * value;
}

struct decimal decimal_of(struct json number)
{
    const char *end = number.text + number.len;
    const char *at = number.text + (*number.text == '-');
    struct decimal value = {0};
    int64_t seen = 0;
    bool fraction = false;

    for (; at < end && *at != 'e' && *at != 'E'; at++) {
        if (*at == '.') {
            fraction = true;
        } else if (*at == '0' && !value.digits) {
            value.exponent -= fraction;
        } else {
            value.digits = value.digits ? value.digits : at;
            value.exponent += !fraction;
            seen++;
            if (*at != '0') {
                value.end = at + 1;
                value.count = seen;
            }
        }
    }
    if (!value.digits)
        return (struct decimal){0};
    value.sign = *number.text == '-' ? -1 : 1;
    value.exponent += read_exponent(at, end);
    return value;
}

/* Zero once the digits are used up. */
static int take_digit(struct decimal *number)
{
    if (number->digits == number->end)
        return 0;
    if (*number->digits == '.')
        number->digits++;
    return *number->digits++ - '0';
}

int decimal_compare(struct decimal a, struct decimal b)
{
    if (a.sign != b.sign)
        return a.sign - b.sign;
    if (a.exponent != b.exponent)
        return a.exponent > b.exponent ? a.sign : -a.sign;
    while (a.digits != a.end || b.digits != b.end) {
        int difference = take_digit(&a) - take_digit(&b);
        if (difference)
            return difference * a.sign;
    }
    return 0;
}

bool decimal_is_integer(struct decimal number)
{
    return number.exponent >= number.count;
}

bool decimal_is_multiple(struct decimal number, struct decimal divisor)
{
    int64_t zeros = (number.exponent - number.count) - (divisor.exponent - divisor.count);
    uint64_t modulus = 0, remainder = 0;

    if (number.sign == 0)
        return true;
    while (divisor.digits != divisor.end)
        modulus = modulus * 10 + (uint64_t)take_digit(&divisor);
    if (zeros < 0 || modulus == 0)
        return false;
    /* The modulus has fewer than 64 factors of two or five, so more zeros change nothing. */
    for (int64_t left = number.count + (zeros < 64 ? zeros : 64); left > 0; left--)
        remainder = (remainder * 10 + (uint64_t)take_digit(&number)) % modulus;
    return remainder == 0;
}

void decimal_write(struct buf *out, struct decimal number)
{
    buf_puts(out, number.sign < 0 ? "-0.0" : "0.0");
    while (number.digits != number.end)
        buf_putc(out, (char)('0' + take_digit(&number)));
    buf_printf(out, "e%" PRId64, number.exponent + 1);
}
