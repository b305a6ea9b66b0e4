"""`reprise doctor --model`, and what it found."""

import json
import re
import subprocess

from tests.support.server import BINARY, PATIENCE, clean_environment

PARTS = "model|streaming|stop sequences|tools|images|context size"


def examine(folder, model):
    """Takes a model's configuration. Gives the mark of each part, and all that was printed."""
    (folder / "doctor.json").write_text(json.dumps({"models": {"mine": model}}))
    done = subprocess.run(
        [BINARY, "doctor", "--config", "doctor.json", "--data", "data", "--model", "mine"],
        cwd=folder,
        env=clean_environment(),
        capture_output=True,
        text=True,
        timeout=10 * PATIENCE,
    )
    found = re.findall(rf"^(\w+) +({PARTS}) ", done.stdout, re.MULTILINE)
    marks = {part: mark for mark, part in found}
    assert done.returncode == ("FAIL" in marks.values()), done.stdout + done.stderr
    return marks, done.stdout
