"""The next release, as far as tests of upgrades need one: the binary under test, with a few files
compiled again. In it `run.due` has format 2, and $NEXT_SCHEMA, if set, is version 2 of the
schema."""

import json
import re
import shlex
import subprocess
from pathlib import Path

from tests.support.server import BINARY, ROOT

BUILD = BINARY.resolve().parent
HEADERS = {
    "server/journal/format.h": ("#define NEWEST_FORMAT 1", "#define NEWEST_FORMAT 2"),
    "server/journal/event_table.h": ('"run.due", 1,', '"run.due", 2,'),
}
SCHEMA = "storage/drivers/postgres/schema.c"
MORE_FILES = """
#include "base/embedded.h"
#include <stdlib.h>
struct embedded next_files[4096];
__attribute__((constructor)) static void list(void)
{
    int i = 0;
    for (; embedded_files[i].path; i++)
        next_files[i] = embedded_files[i];
    if (getenv("NEXT_SCHEMA"))
        next_files[i] = (struct embedded){"storage/migrations/postgres/002.sql",
                                          getenv("NEXT_SCHEMA")};
}
"""


def link_command():
    made = BUILD / "CMakeFiles/reprise.dir/link.txt"
    if made.exists():
        return shlex.split(made.read_text())
    lines = subprocess.check_output(
        ["ninja", "-t", "commands", "-s", "reprise"], cwd=BUILD, text=True
    )
    return shlex.split(lines.split("&&")[1])


def build_next(folder):
    """Returns the path of its binary."""
    for name, (old, new) in HEADERS.items():
        text = (ROOT / name).read_text()
        assert old in text, f"{name} has moved on, and so must this"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new))
    (folder / "files.c").write_text(MORE_FILES)
    inputs = [folder / "files.c", f"-I{ROOT}"]
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        is_schema = source == ROOT / SCHEMA
        if source.is_relative_to(ROOT / "tests") or not source.exists():
            continue
        if is_schema or re.search(r"NEWEST_FORMAT|event_definitions\[\] =", source.read_text()):
            compiler, *options = shlex.split(entry["command"])
            inputs.append(folder / f"{len(inputs)}.o")
            options[options.index("-o") + 1] = inputs[-1]
            options += ["-O0", "-U_FORTIFY_SOURCE", "-w"] + [
                "-Dembedded_files=next_files"
            ] * is_schema
            subprocess.run([compiler, f"-I{folder}", *options], cwd=BUILD, check=True)
    linker, *options = link_command()
    options[options.index("-o") + 1] = folder / "reprise"
    # They come before the libraries, and so stand in for what those have.
    options = [each for each in options if "--dependency-file" not in str(each)]
    subprocess.run([linker, *inputs, *options], cwd=BUILD, check=True)
    return folder / "reprise"
