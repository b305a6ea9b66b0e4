"""What the clients read from a run, and put into a request for one. No I/O."""

from collections.abc import Sequence

from .shapes import Object, Run, Waiting
from .tools import Tool


def under_way(run: Run) -> bool:
    """Whether the run goes on by itself."""
    waiting = run["waiting"]
    if "sub_agent_waiting" in run:
        return False
    return waiting.get("needs") == "nothing" if waiting else run["status"] in ("queued", "running")


def pending(run: Run) -> tuple[str, Waiting | None]:
    """The id and the wait of the sub-agent that waits, or else of the run."""
    below = run.get("sub_agent_waiting")
    return (below["run"], below["waiting"]) if below else (run["id"], run["waiting"])


def by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if not isinstance(tool, Tool):
            raise TypeError(
                f"{tool!r} is not a function with @tool; the server's tools go in agent['tools']"
            )
        if named.setdefault(tool.name, tool) is not tool:
            raise ValueError(f"two tools are named {tool.name}")
    return named


def with_tools(body: Object, tools: Sequence[Tool]) -> Object:
    """Adds their definitions to the agent's `caller_tools`, unless it has them by name."""
    if not tools:
        return body
    agent = body.get("agent") or {}
    if isinstance(agent, str):
        agent = {"extends": agent}
    own = agent.get("caller_tools") or []
    declared = {definition["name"] for definition in own}
    added = [tool.definition for name, tool in by_name(tools).items() if name not in declared]
    return body | {"agent": agent | {"caller_tools": [*own, *added]}}
