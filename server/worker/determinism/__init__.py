"""Makes clocks and randomness read the same when a step runs again."""

from . import clock, entropy, lanes


def install() -> None:
    lanes.install()
    entropy.install()
    clock.install()
