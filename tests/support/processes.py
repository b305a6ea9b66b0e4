"""The machine's processes."""

import os
from pathlib import Path


def processes():
    """The fields of each process's stat file that follow its name, by pid."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            found[int(entry.name)] = (entry / "stat").read_text().rpartition(")")[2].split()
        except OSError:
            continue
    return found


def cpu_seconds(pid):
    """Of all its threads, without its children."""
    return sum(map(int, processes()[pid][11:13])) / os.sysconf("SC_CLK_TCK")


def children_cpu_seconds(pid):
    """Of those that live, and those that it has waited for."""
    table = processes()
    ticks = [stat[11:13] for stat in table.values() if int(stat[1]) == pid] + [table[pid][13:15]]
    return sum(int(each) for pair in ticks for each in pair) / os.sysconf("SC_CLK_TCK")


def descendants(pid):
    table, found = processes(), {pid}
    while more := {child for child, stat in table.items() if int(stat[1]) in found} - found:
        found |= more
    return found - {pid}
