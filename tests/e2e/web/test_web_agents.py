"""The run browser, on images and on every kind of run and of waiting."""

import base64

from tests.support.calling import calls
from tests.support.pages import Visitor
from tests.support.services import block

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
GIF = b"GIF89a" + bytes(20)


def url(kind, content):
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def test_images_of_tasks_and_steps_are_shown(server, model):
    visitor = Visitor(server).sign_in()
    done = block("final_answer(0)")
    task = model.task(done, block(f"show_image({PNG + b'2'!r})"), done)
    first = server.run(task=task, images=[url("png", PNG)], agent={"vision": True})
    body = {"task": "More.", "images": [url("gif", GIF)]}
    run = server.post(f"/v1/runs/{first['id']}/follow_up?wait=120", body, 201)

    sources = [image["src"] for image in visitor.show(run).find("img", loading="lazy")]
    fetched = [visitor.fetch("GET", source) for source in sources]
    assert [(response.headers["Content-Type"], response.body) for response in fetched] == [
        ("image/png", PNG),
        ("image/gif", GIF),
        ("image/png", PNG + b"2"),
    ]
    assert visitor.fetch("GET", f"/runs/{run['id']}/images/2").status == 404
    assert all(Visitor(server).fetch("GET", source).status != 200 for source in sources)
    sound = server.run(task=task, images=[url("webp", b"RIFF\0\0\0\0WAVEfmt ")])
    assert visitor.fetch("GET", f"/runs/{sound['id']}/images/1").status == 404


def test_every_kind_of_run_and_of_waiting_has_its_pages(server, model):
    visitor = Visitor(server).sign_in()
    task = model.task(calls(("lookup", {})), "A guess.")
    agent = {"style": "tool_calling", "tools": ["lookup"], "best_effort_answer": True}
    guessed = server.run(task=task, agent=agent | {"max_steps": 1})
    server.post(f"/v1/runs/{guessed['id']}/follow_up?wait=120", {"task": "More."}, 201)
    server.script(f"helper('{model.task(block('final_answer(1)'))}')", agents=[{"name": "helper"}])
    server.script("pay()", caller_tools=[{"name": "pay"}])
    server.decide(server.run(interactive=True), "run", code="1")
    server.decide(server.run(interactive=True), "finish")
    asking = server.script("final_answer(ask_user('Which?'))", tools=["ask_user"])

    assert "Which?" in visitor.show(asking).text and "A guess." in visitor.show(guessed).text
    assert asking["id"] in visitor.open("/inbox").source
    for run in server.items("/v1/runs"):
        assert run["id"] in visitor.open(f"/runs?kind={run['kind']}").source
        visitor.show(run)
        visitor.show(run, f"/compare?with={guessed['id']}")
        if run["step_count"]:
            visitor.show(run, "/steps/1")
        if run["finished_at"]:
            visitor.show(run, "/fork")
