#include "server/runner/outages.h"

#include "tests/unit/check.h"

/* How many of a crowd of waiting runs are let go. */
static int admit_all(struct outages *outages, int64_t now)
{
    int admitted = 0;

    for (int i = 0; i < 1000; i++)
        admitted += outages_admit(outages, "a", 0, now);
    return admitted;
}

int main(void)
{
    struct outages outages = {0};
    int64_t now = 1;
    int probes = 0;

    CHECK(!outages_note_failure(&outages, "a", now));
    outages_note_reply(&outages, "a");
    CHECK(outages_note_failure(&outages, "a", now) && !outages_note_failure(&outages, "b", now));
    CHECK(!outages_admit(&outages, "a", now + 1, now));
    for (; now < 120000; now += 500) {
        int admitted = admit_all(&outages, now);
        CHECK(admitted <= 1 && !admit_all(&outages, now + 1));
        probes += admitted;
        if (admitted)
            outages_note_failure(&outages, "a", now);
    }
    CHECK(probes == 12);
    for (int replies = 1; replies <= OUTAGE_BATCH; replies *= 2) {
        for (int i = 0; i < replies; i++)
            outages_note_reply(&outages, "a");
        CHECK(admit_all(&outages, now) == (replies < OUTAGE_BATCH ? 2 * replies : OUTAGE_BATCH));
    }
    /* A probe that shows nothing is followed by the next after the usual pause. */
    CHECK(admit_all(&outages, now += 60000) == 1);
    outages_note_no_news(&outages, "a", now);
    CHECK(admit_all(&outages, now + 499) == 0 && admit_all(&outages, now + 500) == 1);

    outages_note_request(&outages, "a", "here");
    CHECK(outages_note_failure(&outages, "a", now));
    outages_note_request(&outages, "a", "there");
    CHECK(!outages_is_current(&outages, "a", "here") && !outages_note_failure(&outages, "a", now));
    outages_free(&outages);
    return 0;
}
