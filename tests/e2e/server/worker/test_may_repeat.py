"""A write that may be an earlier one in other words ends its step."""

from tests.support.services import block
from tests.support.site import Site, answer_of


def test_a_write_that_may_repeat_ends_its_step_whatever_the_code_does(server, model, tools):
    first = "upsert(key='a')\n1 / 0"
    second = """
kept = 1
print("before")
try:
    try:
        upsert(key="b")
    except Exception:
        print("caught")
except BaseException:
    final_answer("swallowed")
"""
    task = model.task(block(first), block(second), block("final_answer(kept)"))
    run = server.run(task=task, agent={"tools": ["upsert"]})
    step, call = server.steps(run)[1], server.calls(run)[1]
    assert (run["answer"], len(tools.received("upsert"))) == (1, 1)
    assert (step["error"]["code"], step["stdout"], step["result"]) == (
        "may_repeat",
        "before\n",
        None,
    )
    assert step["error"]["message"] == call["error"]["message"]
    assert server.replay(run)["replay"]["verdict"] == "identical"
    assert server.fork(run)["answer"] == 1


def test_the_other_results_of_tool_calls_survive_one_that_may_repeat(server, model):
    second = "call_tools(lambda: lookup(1)['echo'], lambda: upsert(key='b'), parallel=True)"
    task = model.task(block("upsert(key='a')\n1 / 0"), block(second), block("final_answer(1)"))
    step = server.steps(server.run(task=task, agent={"tools": ["upsert", "lookup"]}))[1]
    assert step["error"]["code"] == "may_repeat"
    assert step["result"] == ['{"key":1}', f"Error: {step['error']['message']}"]


def test_a_request_that_may_repeat_is_refused_for_good_and_ends_the_step(serve, model):
    post = "urllib.request.urlopen(url, b'note={}')"
    again = f"try:\n    {post.format('b')}\nexcept OSError as error:\n    print(error.status)\n"
    steps = (
        f"import urllib.request\n{post.format('a')}\n1 / 0",
        again + "final_answer(1)",
        "final_answer(2)",
    )
    with Site() as site:
        hosts = {"allow_hosts": [site.host]}
        server = serve(policy_ceiling=hosts)
        task = model.task(*map(block, steps))
        run = server.run(task=task, agent={"policy": hosts}, variables={"url": site.url})
    step = server.steps(run)[1]
    assert (answer_of(run), len(site.requests)) == (2, 1)
    assert (step["error"]["code"], step["stdout"]) == ("may_repeat", "403\n")
