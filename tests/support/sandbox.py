"""What the tests of sandboxes share."""

from textwrap import dedent

STUBBORN = """
import signal
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
    signal.signal(number, signal.SIG_IGN)
while True:
    pass
"""


def answer(server, code, variables=None, **policy):
    run = server.run(script=[dedent(code)], variables=variables or {}, agent={"policy": policy})
    assert run["status"] == "succeeded", run["error"]
    return run["answer"]


def failure(server, code, **policy):
    run = server.script(dedent(code), policy=policy)
    assert run["status"] == "failed", run["answer"]
    return run["error"]["code"]


def limits(server):
    return server.script("1")["sandbox"]["limits"]
