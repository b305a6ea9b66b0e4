"""Takes each rule out of the guard in turn, in a copy of the source. The simulation must fail."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TEST = "runner_writes_test"
SCHEDULES = 10_000  # At most, for each rule.

OUTCOME = "server/policy/tool_outcome.c"
LEDGER = "server/journal/ledger.c"
GUARD = "server/machine/guard/judge.c"
QUESTIONS = "server/machine/guard/questions.c"
EFFECTS = "server/machine/effects.c"

# The rule, its file, its text, and what takes the place of that.
RULES = [
    ("A success is done", OUTCOME, "return WRITE_DONE;", "return WRITE_UNKNOWN;"),
    ("So is a redirect through egress", OUTCOME, "(through_egress &&", "(false &&"),
    ("A 4xx is refused", OUTCOME, "if (http_status / 100 == 4 ||", "if ("),
    ("So is a 501", OUTCOME, " || http_status == 501", ""),
    ("So is a 307", OUTCOME, " || http_status == 307", ""),
    ("So is one of refusal_statuses", OUTCOME, "if (outcome->http_status >= 300", "if (false"),
    ("Only a first send is refused", EFFECTS, "if (outcome != WRITE_DONE && (", "if (false && ("),
    ("With errors_in_doubt, an error is unknown", OUTCOME, "outcome->own_error &&", "false &&"),
    ("Another 5xx is unknown", OUTCOME, "return WRITE_UNKNOWN;", "return WRITE_REFUSED;"),
    ("Same, in flight: waits", LEDGER, "return write->in_flight &&", "return false &&"),
    (
        "Same, done and free: gets the record",
        LEDGER,
        "return same && done && write->freedom != HELD;",
        "return false;",
    ),
    ("Same, done otherwise: is sent", LEDGER, "own = HELD;", "own = FREE_UNRECEIVED;"),
    (
        "Same, done and declared: gets the record",
        LEDGER,
        "return same && done && *ours->declared;",
        "return false;",
    ),
    ("Also across the project", QUESTIONS, ".project_scope = ", ".project_scope = false && "),
    (
        "Same, refused: is sent",
        "storage/tables/ledger_rows.c",
        "change->outcome = write_outcome_read(call, change->data);",
        "change->outcome = write_outcome_read(call, change->data);"
        "if (change->type == EVENT_CALL_FINISHED) change->outcome %= WRITE_REFUSED;",
    ),
    ("Same, unknown and idempotent: is resent", GUARD, "return settings.idempotent", "return 0"),
    ("Only within the window", GUARD, "< settings.window_ms", ">= 0"),
    ("A resend keeps its key", GUARD, "id = first ? xstrdup", "id = false ? xstrdup"),
    ("A resend keeps its bytes", GUARD, "first ? arguments_of", "false ? arguments_of"),
    ("Same, unknown otherwise: waits", LEDGER, "return same && unknown;", "return false;"),
    ("One write answers one call", GUARD, "== WRITE_DONE && !is_owed", "== WRITE_DONE"),
    ("Free: the code did not get the reply", LEDGER, "else if (call->abandoned ||", "else if ("),
    ("Free: its step raised", LEDGER, "? FREE_RAISED", "? HELD"),
    ("Free: its step was killed", LEDGER, "return FREE_KILLED;", "return HELD;"),
    ("Free: its sub-agent failed", LEDGER, "own = FREE_RAISED;", "own = HELD;"),
    ("Free: to a fork", QUESTIONS, ".in_fork = record->in_fork", ".in_fork = false"),
    ("Not after a turn that succeeded", "server/request/fork.c", "succeeded ? steps :", ""),
    ("Other words, unknown: waits", LEDGER, "return other_here && unknown;", "return false;"),
    ("Then it asks", GUARD, "else if (call->doubted.text &&", "else if (false &&"),
    ("Other words, killed step: asks", LEDGER, "return other && done &&", "return false &&"),
    ("Other words, raised: may_repeat", GUARD, "if (raised && is_task", "if (false"),
    ("Once read, it is sent", QUESTIONS, "warned ? warned->number : 0", "0"),
    ("A near match asks", LEDGER, "return near && done &&", "return false &&"),
    ("A key that is used again asks", LEDGER, "return equal(ours->key, theirs->key)", "return 0"),
    ("A rejection stands for its step", GUARD, "} else if (rejected) {", "} else if (false) {"),
]


def simulate(source: Path, schedules: int) -> str | None:
    """Builds and runs the simulation. Returns how it failed, if it did."""
    build = source / "build"
    made = subprocess.run(
        ["cmake", "--build", build, "--target", TEST], capture_output=True, text=True, check=False
    )
    if made.returncode:
        sys.exit(made.stdout + made.stderr)
    # With a first seed it does not ask for coverage, which would fail for want of the rule alone.
    ran = subprocess.run(
        [build / "tests/unit" / TEST, str(schedules), "1"],
        capture_output=True,
        text=True,
        check=False,
    )
    lines = ran.stderr.replace(f"{source}/", "").replace("tests/unit/server/runner/", "")
    return "; ".join(line[:100] for line in lines.splitlines()) if ran.returncode else None


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "source"
        shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "build-*"))
        options = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", "-DREPRISE_TESTS=ON"]
        subprocess.run(
            ["cmake", "--log-level=WARNING", "-S", source, "-B", source / "build", *options],
            stdout=subprocess.DEVNULL,
            check=True,
        )
        for rule, name, text, _ in RULES:
            if (source / name).read_text().count(text) != 1:
                sys.exit(f"{rule}: {name} must have this once: {text}")
        missed = last = 0
        for rule, name, text, replacement in RULES:
            whole = (source / name).read_text()
            (source / name).write_text(whole.replace(text, replacement))
            failure = simulate(source, SCHEDULES)
            (source / name).write_text(whole)
            missed += failure is None
            if failure:
                schedule = re.search(r"in schedule (\d+)", failure)
                last = max(last, int(schedule[1]) if schedule else SCHEDULES)
            print(f"{rule}\n    {failure or 'NOT NOTICED'}", flush=True)
        if failure := simulate(source, last):
            sys.exit(f"The simulation also fails with every rule in place: {failure}")
    print(f"The simulation fails without {len(RULES) - missed} of {len(RULES)} rules")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
