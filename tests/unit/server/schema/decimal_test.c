/* Decimals, spelled in many ways, agree with integer arithmetic on thousandths. */
#include "server/schema/decimal.h"

#include "tests/unit/check.h"

static struct decimal spell(struct buf *text, int thousandths, uint64_t *seed)
{
    const char *sign = thousandths < 0 ? "-" : "";
    int size = abs(thousandths);

    switch (draw(seed, 4)) {
    case 0:
        buf_printf(text, "%de-3", thousandths);
        break;
    case 1:
        buf_printf(text, "%s%d.%03d00", sign, size / 1000, size % 1000);
        break;
    case 2:
        buf_printf(text, "%s0.%09dE+6", sign, size);
        break;
    default:
        buf_printf(text, "%s%d.%de-02", sign, size / 10, size % 10);
    }
    return decimal_of(json_of(text));
}

static int pick(uint64_t *seed)
{
    static const int scales[] = {1, 5, 10, 125, 1000};
    int scale = scales[draw(seed, 5)];

    return ((int)draw(seed, 41) - 20) * scale;
}

int main(void)
{
    uint64_t seed = 1;

    for (int round = 0; round < 20000; round++) {
        struct buf texts[4] = {0};
        int a = pick(&seed), b = pick(&seed);
        struct decimal x = spell(&texts[0], a, &seed), y = spell(&texts[1], b, &seed);
        int order = decimal_compare(x, y);

        CHECK((order < 0) == (a < b) && (order > 0) == (a > b));
        CHECK(decimal_is_integer(x) == (a % 1000 == 0));
        CHECK(b <= 0 || decimal_is_multiple(x, y) == (a % b == 0));
        decimal_write(&texts[2], x);
        decimal_write(&texts[3], y);
        CHECK(json_same(json_of(&texts[2]), json_of(&texts[3])) == (a == b));
        CHECK(decimal_compare(decimal_of(json_of(&texts[2])), x) == 0);
        for (int i = 0; i < 4; i++)
            buf_free(&texts[i]);
    }
    return 0;
}
