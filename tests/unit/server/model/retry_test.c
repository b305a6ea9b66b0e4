#include "server/model/retry.h"

#include "tests/unit/check.h"

#define NOW_MS 784111777000 /* Sun, 06 Nov 1994 08:49:37 GMT */

int main(void)
{
    static const int64_t full[] = {500, 1000, 2000, 4000, 8000, 8000};

    CHECK(retry_asked_ms("20", "3", NOW_MS) == 20);
    CHECK(retry_asked_ms("soon", "1.5", NOW_MS) == 1500);
    CHECK(retry_asked_ms(NULL, "0", NOW_MS) == 0);
    CHECK(retry_asked_ms(NULL, "Sun, 06 Nov 1994 08:49:40 GMT", NOW_MS) == 3000);
    CHECK(retry_asked_ms(NULL, "Sun, 06 Nov 1994 08:49:30 GMT", NOW_MS) == -1);
    CHECK(retry_asked_ms(NULL, "1e300", NOW_MS) > RETRY_LONGEST_WAIT_MS);
    CHECK(retry_asked_ms("nan", "-1", NOW_MS) == -1);
    CHECK(retry_asked_ms("", "", NOW_MS) == -1);
    CHECK(retry_asked_ms(NULL, NULL, NOW_MS) == -1);
    for (int i = 0; i < 600; i++) {
        int64_t wait = retry_backoff_ms(i % 6);
        CHECK(wait <= full[i % 6] && wait >= full[i % 6] * 3 / 4);
    }
    CHECK(retry_backoff_ms(100) <= 8000);
    return 0;
}
