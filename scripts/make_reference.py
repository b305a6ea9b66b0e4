"""Writes the manual's lists of routes and commands: python3 scripts/make_reference.py BINARY"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
ROUTES = ROOT / "docs/reference/api/routes.md"
COMMANDS = ROOT / "docs/reference/api/commands.md"
NOTICE = "<!-- Made by scripts/make_reference.py from {}. -->"

# Where a route is explained. The first pattern that is found in "METHOD PATH" decides.
TOPICS = {
    "healthz|readyz": "docs/operations/server.md#health-checks",
    "/mcp": "docs/reference/api/mcp-server.md",
    "/metrics": "docs/operations/telemetry.md#metrics",
    "/openapi": "docs/reference/api/clients.md#openapi",
    "DELETE /v1/runs": "docs/operations/server.md#deleting-runs",
    "POST /v1/runs$": "docs/reference/api/http.md#creating-a-run",
    "/v1/runs$": "docs/reference/api/http.md#listing-runs",
    "/v1/runs/{id}$": "docs/reference/api/http.md#the-run",
    "/steps": "docs/reference/api/http.md#steps",
    "/calls": "docs/reference/api/http.md#calls",
    "/events": "docs/reference/runs/journal.md",
    "/artifacts": "docs/reference/agents/files.md#artifacts",
    "/v1/retries": "docs/reference/runs/incidents.md#retrying-a-group",
    "/cancel": "docs/reference/api/http.md#cancel",
    "/replay": "docs/reference/api/http.md#replay",
    "/fork": "docs/reference/api/http.md#fork",
    "/retry": "docs/reference/runs/incidents.md#retrying-a-run",
    "/follow_up": "docs/reference/agents/agents.md#follow-ups",
    "/v1/decisions": "docs/reference/api/http.md#deciding-in-bulk",
    "/decisions": "docs/reference/api/http.md#decisions",
    "/signals": "docs/reference/runs/waiting.md#signals",
    "/messages": "docs/reference/runs/waiting.md#messages",
    "/callbacks": "docs/reference/runs/waiting.md#callback-urls",
    "/trial": "docs/reference/agents/eval.md#trials",
    "/findings": "docs/reference/runs/review.md#findings",
    "/failures": "docs/reference/runs/incidents.md#listing-failures",
    "/dismissals": "docs/reference/runs/incidents.md#resolving-and-dismissing",
    "/verification": "docs/reference/runs/export.md#verifying",
    "/export": "docs/reference/runs/export.md#exporting",
    "/imports": "docs/reference/runs/export.md#importing",
    "/v1/files|/v1/uploads": "docs/reference/agents/files.md#uploading-files",
    "/sign-in-links": "docs/reference/api/browser.md#signing-in",
    "/v1/agents": "docs/reference/agents/agents.md#stored-agents",
    "/v1/schedules": "docs/reference/runs/schedules.md#routes-and-commands",
    "/v1/keys": "docs/operations/access.md#keys",
    "/reload": "docs/operations/configuration.md#reloading",
    "/v1/rules": "docs/reference/tools/rules.md#trying-rules-on-past-runs",
    "/restored": "docs/operations/backups.md#restoring",
    "/chat/|/v1/models": "docs/reference/api/clients.md#openai-compatible-chat",
}


def link(text: str, target: str) -> str:
    return f"[{text}]({os.path.relpath(ROOT / target, ROUTES.parent)})"


def route_row(route: str, operation: dict[str, Any]) -> str:
    topic = next((page for pattern, page in TOPICS.items() if re.search(pattern, route)), None)
    summary = link(operation["summary"], topic) if topic else operation["summary"]
    scopes = (f"`{s}`" for way in operation["security"] for named in way.values() for s in named)
    return f"| `{route}` | {' or '.join(dict.fromkeys(scopes)) or 'None'} | {summary} |"


def routes_page() -> str:
    paths = json.loads((ROOT / "api/openapi.json").read_text())["paths"]
    rows = [
        route_row(f"{method.upper()} {path}", operation)
        for path, item in paths.items()
        for method, operation in item.items()
        if method != "parameters"
    ]
    api = link("the HTTP API", "docs/reference/api/http.md")
    scope = link("scope", "docs/operations/access.md#keys")
    introduction = (
        f"Every route of {api}, with the {scope} that its key needs.\n"
        "`server` means the server's administrator. `GET /openapi.json` has the parameters and "
        "schemas."
    )
    table = "\n".join(["| Route | Scope | Does |", "|---|---|---|", *rows])
    return "\n\n".join(["# Routes", NOTICE.format("api/openapi.json"), introduction, table]) + "\n"


def help_text(*command: str) -> str:
    return subprocess.run([*command, "--help"], capture_output=True, text=True, check=True).stdout


def verbatim(paragraphs: list[str]) -> str:
    return "```text\n" + "\n\n".join(paragraphs) + "\n```"


def commands_page(binary: str) -> str:
    """A group of options that several commands have is listed once."""
    summaries = dict(re.findall(r"(?m)^  (\S+) +(.*)", help_text(binary)))
    paragraphs = {name: help_text(binary, name).rstrip().split("\n\n") for name in summaries}
    users: dict[str, list[str]] = defaultdict(list)
    for name, found in paragraphs.items():
        for paragraph in found:
            if paragraph.startswith("  -"):
                users[paragraph].append(name)
    shared = {group: names for group, names in users.items() if len(names) > 1}

    rows = (f"| [`{name}`](#{name}) | {summary} |" for name, summary in summaries.items())
    parts = [
        "# Commands",
        NOTICE.format("reprise COMMAND --help"),
        "[Command line](cli.md) explains input, output and exit statuses.",
        "\n".join(["| Command | Does |", "|---|---|", *rows]),
    ]
    for name, found in paragraphs.items():
        parts += [f"## {name}", verbatim([each for each in found if each not in shared])]
        if any(each in shared for each in found):
            parts.append("It also takes [shared options](#shared-options).")
    parts.append("## Shared options")
    sections: dict[str, list[str]] = defaultdict(list)
    for group, names in shared.items():
        sections[", ".join(f"`{name}`" for name in names)].append(group)
    for commands, groups in sections.items():
        parts += [f"Of {commands}:", verbatim(groups)]
    return "\n\n".join(parts) + "\n"


def pages(binary: str) -> dict[Path, str]:
    return {ROUTES: routes_page(), COMMANDS: commands_page(binary)}


if __name__ == "__main__":
    for page, text in pages(sys.argv[1]).items():
        page.write_text(text)
