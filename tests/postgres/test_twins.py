"""The list of the tests that PostgreSQL is spared names only tests that exist, each with twins."""

import pytest

from tests.postgres.twins import GROUPS, reason_to_skip
from tests.support.server import ROOT


def exists(folder, name):
    file, _, test = name.partition("[")[0].partition("::")
    path = ROOT / "tests" / folder / file
    return path.is_file() and (not test or f"\ndef {test}(" in path.read_text())


@pytest.mark.parametrize(("why", "tests", "twins"), GROUPS, ids=[group[0] for group in GROUPS])
def test_each_listed_test_and_its_twins_exist(why, tests, twins):
    assert tests and [name for name in tests if not exists("e2e", name)] == []
    assert twins and [name for name in twins if not exists("postgres", name)] == []


def test_only_what_is_listed_is_skipped():
    moment = "tests/e2e/server/archive/test_one_moment.py::"
    moment += "test_a_check_and_a_backup_see_the_moment_before"
    shrinking = "tests/e2e/storage/test_space.py::test_deleting_shrinks_the_database"
    for test in (
        f"{moment}[backup]",
        f"{shrinking}[True]",
        "tests/e2e/storage/test_faults.py::test_a",
    ):
        assert reason_to_skip(test), test
    for test in f"{moment}[check]", f"{shrinking}_too", "tests/postgres/test_faults.py::test_a":
        assert not reason_to_skip(test), test
