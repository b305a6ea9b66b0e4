"""The times of cron expressions, against the cronsim package and Python's own time zones."""

import random
import zoneinfo
from datetime import UTC, datetime, timedelta
from itertools import pairwise, takewhile
from pathlib import Path
from urllib.parse import urlencode

import pytest
from cronsim import CronSim, CronSimError

from tests.support.access import refusal

pytestmark = pytest.mark.shared_server

# Clocks change at 2:00, at 1:00 UTC, in the southern summer, at midnight, and at 5:30 UTC.
ZONES = ["America/New_York", "Europe/Berlin", "Australia/Sydney", "America/Santiago"]
ZONES += ["America/St_Johns"]
MONTHS = "Jan FEB mar APR MAY JUN JUL AUG SEP OCT NOV DEC".split()  # noqa: SIM905
WEEKDAYS = "SUN Mon tue WED THU FRI SAT".split()  # noqa: SIM905
DAY = timedelta(days=1)


def put(server, cron, zone="UTC"):
    body = {"cron": cron, "time_zone": zone, "paused": True, "run": {"script": ["1"]}}
    return server.request("PUT", "/v1/schedules/times", body)


def our_times(server, start, end):
    found = []
    while not found or found[-1] < end:
        after = (found[-1] if found else start).isoformat()
        page = server.get("/v1/schedules/times?" + urlencode({"after": after, "limit": 200}))
        found += map(datetime.fromisoformat, page["next_times"])
    return [time.isoformat() for time in found if time < end]


def their_times(cron, zone, start, end):
    times = CronSim(cron, start.astimezone(zoneinfo.ZoneInfo(zone)))
    return [time.isoformat() for time in takewhile(lambda time: time < end, times)]


def changes(zone, start, end):
    """The days on which the zone's offset changes."""
    days = (start + DAY * n for n in range((end - start).days))
    local = [day.astimezone(zoneinfo.ZoneInfo(zone)) for day in days]
    return [a.astimezone(UTC) for a, b in pairwise(local) if a.utcoffset() != b.utcoffset()]


def field(draw, low, high, stars, names=(), special=()):
    def value(number):
        named = number - low < len(names) and draw.random() < 0.4
        return names[number - low] if named else str(number)

    def term():
        first, last = sorted(draw.choices(range(low, high + 1), k=2))
        span, step = f"{value(first)}-{value(last)}", draw.randint(1, high)
        plain = [value(first), value(last), span, f"{span}/{step}", f"{first}/{step}"]
        return draw.choice([*plain, *special])

    if draw.random() < stars:
        return draw.choice(["*", "*", f"*/{draw.randint(2, high)}"])
    return ",".join(term() for _ in range(draw.choice([1, 1, 2, 3])))


def expression(draw):
    """Half are at the hours at which clocks change, and most include those days."""
    weekday = draw.randint(0, 7)
    parts = [
        field(draw, 0, 59, 0.25),
        field(draw, 0, draw.choice([3, 23]), 0.25) + draw.choice(["", "", ",23"]),
        field(draw, 1, 31, 0.7, special=["L", "LW"]),
        field(draw, 1, 12, 0.7, MONTHS),
        field(draw, 0, 7, 0.7, WEEKDAYS, [f"{weekday}L", f"{weekday}#{draw.randint(1, 5)}"]),
    ]
    return " ".join(parts)


def compare(server, zone, count, most_a_day):
    """One that has more times a day is compared only around each change of the clocks."""
    draw, compared = random.Random(zone), 0
    crons = ["30 2 * * *", "0,50 0-3,23 * * Sat,Sun", "*/30 * * * *", "15 * * * *", "* 0,2 * * *"]
    for cron in crons + [expression(draw) for _ in range(count)]:
        # From 2038 on, a zone's file has only its rule.
        start = datetime(draw.choice([2025, 2037, 2090]), 1, 1, tzinfo=UTC)
        end = start.replace(year=start.year + 2)
        try:
            parsed = CronSim(cron, start)
            next(parsed)
        except (CronSimError, StopIteration):
            assert put(server, cron, zone).json["field"] == "cron", cron
            continue
        assert put(server, cron, zone).status == 200, cron
        spans = [(day - DAY, day + 2 * DAY) for day in changes(zone, start, end)]
        assert len(spans) == 4
        if len(parsed.minutes) * len(parsed.hours) <= most_a_day:
            spans = [(start, end)]
        for span in spans:
            theirs = their_times(cron, zone, *span)
            assert our_times(server, *span) == theirs, (cron, zone)
            compared += len(theirs)
    print(f"{zone}: {compared} times agree")
    assert compared > 2000


@pytest.mark.parametrize("zone", ZONES)
def test_seeded_expressions_agree_with_cronsim(server, zone):
    compare(server, zone, 12, most_a_day=10)


@pytest.mark.long
@pytest.mark.parametrize("zone", ZONES)
def test_many_more_agree(server, zone):
    compare(server, zone, 100, most_a_day=48)


@pytest.mark.long
def test_every_zone_has_pythons_offsets(server):
    zones = [zone for zone in sorted(zoneinfo.available_timezones()) if zone[0].isupper()]
    assert len(zones) > 300
    start, end = datetime(2020, 1, 1, tzinfo=UTC), datetime(2044, 1, 1, tzinfo=UTC)
    for zone in zones:
        assert put(server, "0 12 9,29 3,4,10,11 *", zone).status == 200, zone
        for text in our_times(server, start, end):
            local = datetime.fromisoformat(text).astimezone(zoneinfo.ZoneInfo(zone))
            assert (local.isoformat(), local.hour) == (text, 12), zone


def test_forms_that_cronsim_lacks_and_changes_within_an_hour(server):
    start = datetime(2030, 10, 4, tzinfo=UTC)
    for ours, theirs in {"@weekly": "0 0 * * 0", "5 4 * * Fri-Sun": "5 4 * * 5-7"}.items():
        assert put(server, ours).status == 200
        span = (start, start + 30 * DAY)
        assert our_times(server, *span) == their_times(theirs, "UTC", *span)
    assert put(server, "0,10,40 2 * * Sun", "Australia/Lord_Howe").status == 200
    assert our_times(server, start, start + 3 * DAY) == [
        "2030-10-06T02:30:00+11:00",
        "2030-10-06T02:40:00+11:00",
    ]
    # Here 3:45 becomes 2:45. cronsim steps a whole hour from 3:00, and so misses the last of these.
    assert put(server, "*/50 2 * * Sun", "Pacific/Chatham").status == 200
    start = datetime(2030, 4, 5, tzinfo=UTC)
    assert our_times(server, start, start + 3 * DAY) == [
        "2030-04-07T02:00:00+13:45",
        "2030-04-07T02:50:00+13:45",
        "2030-04-07T02:50:00+12:45",
    ]


def test_a_bad_expression_is_told_by_its_field(server):
    for cron, words in {
        "60 * * * *": "minute must be from 0 to 59",
        "* 24 * * *": "hour must be from 0 to 23",
        "* * 0 * *": "day of month must be from 1 to 31",
        "* * * Janvier *": "month must be from 1 to 12, or a name",
        "* * * * 8": "day of week must be from 0 to 7",
        "* * ? * 1": 'day of month must be from 1 to 31, not "?"',
        "1,,2 * * * *": "minute must be",
        "99999999999999999999 * * * *": "minute must be",
        "*/0 * * * *": "step of the minute",
        "0 22-2 * * *": "hour has a range from 22 down to 2",
        "* * * * 1#6": "day of week takes 1 to 5",
        "0 0 30 2 *": "no time in 50 years",
        "0 0 9 * * *": "expected 5 fields",
        "@reboot": "expected 5 fields",
        "": "expected 5 fields",
        "1," * 600 + "1 * * * *": "longer than 1024 bytes",
    }.items():
        refused = put(server, cron)
        assert (*refusal(refused), refused.json["field"]) == (400, "invalid_field", "cron"), cron
        assert words in refused.json["detail"], cron


def test_a_zones_name_reads_nothing_but_zones(serve, tmp_path):
    paris = Path("/usr/share/zoneinfo/Europe/Paris").read_bytes()
    (tmp_path / "zones/Europe").mkdir(parents=True)
    for name in ("Outside", "zones/Europe/Paris", "zones/localtime"):
        (tmp_path / name).write_bytes(paris)
    (tmp_path / "zones/Notes").write_text("not a zone")
    (tmp_path / "zones/Short").write_bytes(paris[:-40])
    server = serve(env={"TZDIR": str(tmp_path / "zones")})

    assert put(server, "@daily", "Europe/Paris").status == put(server, "@daily").status == 200
    names = ["../Outside", "Europe/../../Outside", str(tmp_path / "Outside"), "localtime"]
    names += ["Europe", "Notes", "Short", "Asia/Tokyo", "", "+02:00", "A" * 5000]
    for name in names:
        refused = put(server, "@daily", name)
        assert (refused.status, refused.json["field"]) == (400, "time_zone"), name
        assert "time zone database (tzdata) has no" in refused.json["detail"], name
