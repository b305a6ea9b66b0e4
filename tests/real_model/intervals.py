"""95% intervals that stay sound for few questions, and for scores near 0 or 1."""

from math import sqrt

Z = 1.959964


def wilson(right, count):
    centre = right + Z**2 / 2
    spread = Z * sqrt(right * (count - right) / count + Z**2 / 4)
    return max(0.0, centre - spread) / (count + Z**2), (centre + spread) / (count + Z**2)


def paired_difference(pairs):
    """Takes whether the first and the second were right on each question. Gives the first's share
    minus the second's, and the ends of Bonett and Price's adjusted Wald interval."""
    only_first, only_second = pairs.count((True, False)), pairs.count((False, True))
    count = len(pairs) + 2
    first, second = (only_first + 1) / count, (only_second + 1) / count
    centre = first - second
    spread = Z * sqrt((first + second - centre**2) / count)
    difference = (only_first - only_second) / len(pairs)
    return difference, max(-1.0, centre - spread), min(1.0, centre + spread)
