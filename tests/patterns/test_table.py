"""Every pattern across every event, by each way of resuming."""

import pytest

from tests.support.patterns import DATA, STANDARD
from tests.support.resuming import EVENTS, survive

__all__ = ["survive"]


@pytest.mark.parametrize("event", EVENTS)
def test_a_costly_past_is_not_run_again(survive, event):
    survive(event, [*STANDARD.values(), *DATA.values()], "data", costly=True)


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("name", [*STANDARD, *DATA])
def test_each_alone(survive, event, name):
    pattern, runtime = (STANDARD | DATA)[name], "data" if name in DATA else None
    survive(event, [pattern], runtime)
    if not pattern.unsaved:  # And as a correction of steps that have run again.
        survive(event, [pattern, STANDARD["generators"]], runtime)
