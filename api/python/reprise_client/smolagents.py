"""An executor for smolagents: `CodeAgent(..., executor=RepriseExecutor())`.

Each piece of code is a step of one interactive run. Values go to the sandbox as JSON or, where
that would change them, as pickles. They come back as JSON only: the sandbox is not trusted.
"""

import ast
import base64
import contextlib
import functools
import inspect
import math
import pickle
import threading
import time
import weakref
from typing import Any

from smolagents.local_python_executor import (
    DEFAULT_MAX_LEN_OUTPUT,
    CodeOutput,
    InterpreterError,
    PythonExecutor,
)
from smolagents.utils import truncate_content

from .client import Client
from .codec import dumps
from .errors import APIError, RepriseError
from .shapes import Object, Run, Step
from .tools import Tool

PICKLED = "$pickle"
# A run's tools are fixed when it starts. Those that the agent gains later go through this one.
LATE_TOOL = "call_added_tool"
REVIEW_POLL_SECONDS = 0.5

PRELUDE = f"""\
def _unpack(value):
    if isinstance(value, dict) and list(value) == [{PICKLED!r}]:
        import base64, pickle
        return pickle.loads(base64.b64decode(value[{PICKLED!r}]))
    return value
def _unpacking(tool):
    return lambda *args, **kwargs: _unpack(tool(*args, **kwargs))
"""


def is_json(value: object) -> bool:
    if type(value) is dict:
        return all(type(k) is str and k != PICKLED and is_json(v) for k, v in value.items())
    if type(value) is list:
        return all(map(is_json, value))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or isinstance(value, str) or type(value) in (bool, int)


def pack(value: object) -> object:
    return value if is_json(value) else {PICKLED: base64.b64encode(pickle.dumps(value, 5)).decode()}


def assignment(name: str, value: object) -> str:
    try:
        text = dumps(pack(value))
    except Exception as error:
        raise RepriseError(f"the variable {name!r} cannot go to the sandbox: {error}") from error
    return f"globals()[{name!r}] = _unpack(__import__('json').loads({text!r}))"


def names_set_by(code: str) -> set[str]:
    try:
        names = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set()
    return {name.id for name in names if not isinstance(name.ctx, ast.Load)}


def parameters_of(tool: Any) -> list[str]:
    """In the order in which the tool takes them by position."""
    declared = list(getattr(tool, "inputs", {}))
    signature = inspect.signature(getattr(tool, "forward", tool)).parameters
    ordered = [name for name in signature if name in declared]
    return ordered + [name for name in declared if name not in ordered]


def definition(name: str, tool: Any) -> Object:
    """Leaves the checking of arguments to the tool, as smolagents does."""
    properties: Object = {parameter: {} for parameter in parameters_of(tool)}
    return {
        "name": name,
        "description": getattr(tool, "description", None),
        "parameters": {"type": "object", "properties": properties},
    }


class Session:
    """One interactive run."""

    def __init__(self, client: Client, run: Run) -> None:
        self.client = client
        self.run = run
        self.answer: object = None
        self.wrapped: set[str] = set()  # The tools whose results the sandbox unpacks.
        self.variables: set[str] = set()  # Those that it has been sent.

    def decide(self, decision: str, **fields: Any) -> None:
        try:
            self.run = self.client.decide(self.run, decision, **fields)
        except APIError as error:
            if error.code != "stale_decision":
                raise
            self.run = self.client.wait(self.run)

    def close(self) -> None:
        if self.run["waiting"] and self.run["waiting"]["reason"] == "next_step":
            self.decide("finish", answer=self.answer)
        if not self.run["finished_at"]:
            self.run = self.client.cancel(self.run)

    def abandon(self) -> None:
        with contextlib.suppress(RepriseError):
            self.close()


class RepriseExecutor(PythonExecutor):  # type: ignore[misc]
    """`agent` and other keywords are fields of the request that creates the run, such as
    `agent={"runtime": "data"}`, `inputs` and `metadata`. Each CodeAgent needs its own executor."""

    def __init__(
        self,
        client: Client | None = None,
        *,
        agent: Object | None = None,
        max_print_outputs_length: int = DEFAULT_MAX_LEN_OUTPUT,
        **fields: Any,
    ) -> None:
        self.client = client or Client()
        self.state = {"_print_outputs": ""}  # Where CodeAgent finds the logs of code that failed.
        self._agent = agent or {}
        self._fields = fields
        self._max_logs = max_print_outputs_length
        self._session: Session | None = None
        self._tools: dict[str, Any] = {}
        self._variables: dict[str, str] = {}  # As code.
        self._busy = threading.Lock()

    @property
    def run(self) -> Run | None:
        """The run as last seen; None before the first code."""
        return self._session.run if self._session else None

    def send_variables(self, variables: dict[str, Any]) -> None:
        self._require_idle()
        self._variables |= {name: assignment(name, value) for name, value in variables.items()}
        if self._session:
            self._session.variables -= variables.keys()

    def send_tools(self, tools: dict[str, Any]) -> None:
        """CodeAgent calls this as each `agent.run()` begins. Only then is a run that has ended
        replaced, so that cancelling one stops the code of the task in hand."""
        self._require_idle()
        if self._session and self.client.get(self._session.run)["finished_at"]:
            self._session = None
        self._tools = dict(tools)

    def __call__(self, code_action: str) -> CodeOutput:
        self._require_idle()
        with self._busy:
            self.state["_print_outputs"] = ""
            session = self._session or self._start()
            self._set_up(session)
            step = self._step(session, code_action)
            # The sandbox gives a tool its name back, but not its wrapper.
            session.wrapped -= names_set_by(code_action)
        logs = truncate_content(step["stdout"] + step["stderr"], self._max_logs)
        self.state["_print_outputs"] = logs
        self._check(step)
        if not step["final"]:
            return CodeOutput(output=step["result"], logs=logs, is_final_answer=False)
        session.answer = step["result"]
        return CodeOutput(output=self._conclude(step["result"]), logs=logs, is_final_answer=True)

    def cleanup(self) -> None:
        """Ends the run, with the last final answer as its answer."""
        if self._session:
            self._session.close()

    def _require_idle(self) -> None:
        if self._busy.locked():
            raise RepriseError("this executor is running code: give each agent one of its own")

    def _start(self) -> Session:
        own = [definition(name, t) for name, t in self._tools.items() if name != "final_answer"]
        agent = self._agent | {"caller_tools": [*own, {"name": LATE_TOOL}]}
        run = self.client.run(interactive=True, agent=agent, **self._fields)
        self._session = Session(self.client, run)
        weakref.finalize(self, self._session.abandon)
        return self._session

    def _set_up(self, session: Session) -> None:
        """Sends what the sandbox lacks, as a step."""
        declared = {tool["name"] for tool in session.run["agent"]["caller_tools"]}
        lines = []
        for name in sorted(self._tools.keys() - session.wrapped - {"final_answer"}):
            late = f"lambda *a, **k: {LATE_TOOL}(name={name!r}, args=a, kwargs=k)"
            lines.append(f"{name} = _unpacking({name if name in declared else late})")
        lines += [code for name, code in self._variables.items() if name not in session.variables]
        if lines:
            self._check(self._step(session, "\n".join([PRELUDE, *lines])))
        session.wrapped = set(self._tools)
        session.variables = set(self._variables)

    def _step(self, session: Session, code: str) -> Step:
        done = session.run["step_count"]
        if session.run["waiting"]:
            try:
                session.decide("run", code=code)
                self._serve(session)
            except BaseException:
                # Code that nobody attends to must not be taken for the next step's.
                with contextlib.suppress(RepriseError):
                    session.run = self.client.cancel(session.run)
                raise
        run = session.run
        if run["finished_at"]:
            why = run["error"]["message"] if run["error"] else run["status"]
            raise InterpreterError(f"No more code can run, because {run['id']} has ended: {why}")
        return self.client.steps(run, after=done)[0]

    def _serve(self, session: Session) -> None:
        """Answers the code's calls until its step is over."""
        # smolagents gives every exception to the code, so none waits for a person.
        tools = [
            Tool(declared, functools.partial(self._answer, declared["name"]), errors_in_doubt=False)
            for declared in session.run["agent"]["caller_tools"]
        ]
        while (waiting := session.run["waiting"]) and waiting["reason"] != "next_step":
            if waiting["reason"] != "call":  # It is for a person to decide.
                time.sleep(REVIEW_POLL_SECONDS)
            session.run = self.client.wait(session.run, tools=tools)

    def _answer(self, name: str, arguments: Object) -> object:
        return pack(self._call(name, arguments))

    def _call(self, name: str, arguments: Object) -> object:
        if name == LATE_TOOL:
            return self._tools[arguments["name"]](*arguments["args"], **arguments["kwargs"])
        tool = self._tools[name]
        if len(arguments) == 1 and list(arguments) == parameters_of(tool)[:1]:
            (only,) = arguments.values()
            if isinstance(only, dict) and only:  # It may hold all the arguments: the tool knows.
                return tool(only)
        return tool(**arguments)

    def _conclude(self, answer: object) -> object:
        """Gives the answer to the program's own final_answer tool, which may change it."""
        tool = self._tools.get("final_answer")
        if tool is None:
            return answer
        names = parameters_of(tool)
        if len(names) == 1 and not (isinstance(answer, dict) and list(answer) == names):
            return tool(**{names[0]: answer})
        if names == ["answer"]:
            return tool(answer=answer)
        return tool(*answer) if isinstance(answer, list) else tool(answer)

    def _check(self, step: Step) -> None:
        if not (error := step["error"]):
            return
        message = error.get("traceback") or error["message"]
        if step["killed"]:
            message += "\nThe variables that this code set are lost."
        raise InterpreterError(message)
