"""Everyday code keeps its state. Here many patterns share a run; tests/patterns has the rest."""

import pytest

from tests.support.patterns import DATA, STANDARD
from tests.support.resuming import EVENTS, saved_only, survive

__all__ = ["survive"]


@pytest.mark.parametrize("event", EVENTS)
def test_the_standard_library(survive, event):
    survive(event, saved_only(STANDARD))
    survive(event, list(STANDARD.values()))


@pytest.mark.slow
def test_numpy_pandas_and_matplotlib(survive):
    survive("follow-up", saved_only(DATA), "data")
