"""What a user who needs isolation or durability would pick in place of plain smolagents."""

import operator
import re
import socket
import sqlite3
import tempfile
import uuid
from contextlib import closing, contextmanager, redirect_stdout, suppress
from io import StringIO
from typing import Annotated, Any, TypedDict

from tests.bench.harness import Figure, elapsed_ms, median_ms, serving, solve
from tests.bench.model import answer, task
from tests.bench.speed import warm_up
from tests.support.backends import docker_settings
from tests.support.server import BASE_IMAGE, BINARY

STEPS = 20
KERNEL = BINARY.with_name("kernel")  # Jupyter's packages, which scripts/bench installs.


class State(TypedDict):
    messages: Annotated[list[dict[str, str]], operator.add]
    variables: dict[str, Any]


class Answered(Exception):
    pass


def execute(code, variables):
    """The code's output, and its variables afterwards, among which an answer is `answer`."""

    def final_answer(value):
        variables["answer"] = value
        raise Answered

    with redirect_stdout(StringIO()) as output, suppress(Answered):
        exec(code, {"final_answer": final_answer}, variables)
    return output.getvalue(), variables


@contextmanager
def langgraph_solver(model):
    """One node asks the model and runs its code, so that a step has a single checkpoint."""
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import END, START, StateGraph
    from openai import OpenAI

    client = OpenAI(base_url=f"{model.url}/v1", api_key="none")

    def step(state):
        reply = client.chat.completions.create(model="instant", messages=state["messages"])
        text = reply.choices[0].message.content
        code = re.search(r"(?s)<code>(.*)</code>", text)[1]
        output, variables = execute(code, dict(state["variables"]))
        said = [{"role": "assistant", "content": text}, {"role": "user", "content": output}]
        return {"messages": said, "variables": variables}

    graph = StateGraph(State).add_node(step).add_edge(START, "step")
    graph.add_conditional_edges("step", lambda it: END if "answer" in it["variables"] else "step")
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir=BINARY.parent) as directory,
        closing(sqlite3.connect(f"{directory}/graph.db", check_same_thread=False)) as db,
    ):
        db.execute("PRAGMA synchronous = FULL")
        agent = graph.compile(checkpointer=SqliteSaver(db))

        def solver(steps):
            config = {"configurable": {"thread_id": str(uuid.uuid4())}, "recursion_limit": 1000}
            start = {"messages": [{"role": "user", "content": task(steps)}], "variables": {}}
            assert agent.invoke(start, config, durability="sync")["variables"]["answer"] == answer(
                steps
            )

        yield solver


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def docker_agent(model):
    import smolagents

    # The executor's own image and command, but from Debian's packages and a mounted folder.
    gateway = ["--KernelGatewayApp.ip=0.0.0.0", "--KernelGatewayApp.port=8888"]
    container = {
        "command": ["python3", "-m", "kernel_gateway", *gateway],
        "volumes": [f"{KERNEL}:/kernel:ro"],
        "environment": {"PYTHONPATH": "/kernel"},
        "init": True,
    }
    executor = {"host": "127.0.0.1", "port": free_port(), "container_run_kwargs": container}
    agent = smolagents.CodeAgent(
        [],
        smolagents.OpenAIServerModel("instant", f"{model.url}/v1", "none"),
        max_steps=STEPS,
        verbosity_level=-1,
        executor_type="docker",
        executor_kwargs=executor | {"image_name": BASE_IMAGE, "build_new_image": False},
    )
    # They are in that folder. It would otherwise download them into each container.
    agent.python_executor.installed_packages += ["numpy", "PIL"]
    return agent


def docker_times(model):
    """Of starting the container, and of a run in it once it has started."""
    import smolagents

    agents = []
    start = elapsed_ms(lambda: agents.append(docker_agent(model)))
    with agents[0] as agent:

        def solver():
            # The executor patches this tool at each run, and breaks one that it patches twice.
            agent.tools["final_answer"] = smolagents.FinalAnswerTool()
            assert agent.run(task(STEPS)) == answer(STEPS)

        return start, median_ms(solver, 3)


def peers(model):
    with serving(model) as server:
        warm_up(server)
        ours = median_ms(lambda: solve(server, STEPS), 11, pause=0.15)

    def against(peer, theirs, more=""):
        measured = f"{ours:.1f} ms against {theirs:,.0f} ms: {theirs / ours:.1f} times as fast"
        return Figure(f"A 20-step run, against {peer}", measured + more, "Faster", ours < theirs)

    with langgraph_solver(model) as solver:
        solver(200)
        theirs = median_ms(lambda: solver(STEPS), 9)
    yield against("LangGraph with a commit for each step", theirs)
    peer, settings = "smolagents in Docker", docker_settings()
    if isinstance(settings, str):
        yield Figure(f"A 20-step run, against {peer}", settings.splitlines()[0], "Faster", None)
        return
    start, theirs = docker_times(model)
    yield against(peer, theirs, f"; its container takes {start / 1000:.1f} s more to start")
