"""Who may open the run browser's pages, and send its forms."""

import os
import pty
import re
import subprocess

from tests.support.pages import Form, Page, Visitor
from tests.support.server import BINARY, KEY, PATIENCE, server_environment

RUN = "/runs/run_01jf3aaaaaaaaaaaaaaaaaaaaa"
PAGES = [
    "/overview",
    "/failures",
    "/runs",
    "/inbox",
    "/schedules",
    "/findings",
    "/runs/new",
    RUN,
] + [
    f"{RUN}/{rest}"
    for rest in ("fork", "compare", "export", "steps/1", "steps/1/json", "artifacts/a/image")
]
FORMS = ["fork", "replay", "cancel", "decisions", "findings", "artifacts/a/promote"]


def test_a_key_opens_a_session_and_signing_out_ends_it(server):
    visitor = Visitor(server)
    assert visitor.open("/", 303).location == "/overview"
    for path in PAGES:
        assert visitor.open(path, 401).form("/sign-in").fields["next"] == path
    form = visitor.open("/runs?status=failed", 401).form("/sign-in")
    refused = visitor.send(form, key="wrong")
    assert (refused.status, visitor.cookie) == (401, None)
    assert "does not know that key" in refused.text

    reply = visitor.send(refused.form("/sign-in"), key=f" {KEY}\n")
    assert reply.location == "/runs?status=failed"
    flags = reply.headers["Set-Cookie"].split("; ")[1:]
    assert flags == ["Path=/", "Max-Age=43200", "HttpOnly", "SameSite=Lax"]
    assert KEY not in visitor.cookie
    assert visitor.fetch("GET", "/v1/runs").status == 401

    cookie = visitor.cookie
    assert visitor.send(visitor.open("/runs").form("/sign-out")).location == "/sign-in"
    visitor.cookie = cookie
    visitor.open("/runs", 401)

    for elsewhere in ("//example.invalid", "/\\example.invalid", "https://a.invalid", "/r\nA: b"):
        assert visitor.send(form, key=KEY, next=elsewhere).location == "/overview"
    secure = {"Origin": f"https://127.0.0.1:{server.port}"}
    assert visitor.send(form, secure, key=KEY).headers["Set-Cookie"].endswith("; Secure")


def test_a_link_opens_the_page_that_it_names_if_that_is_ours(server):
    for wanted, opened in ((RUN, RUN), ("//example.invalid", "/overview")):
        visitor = Visitor(server)
        link = f"{server.post('/v1/sign-in-links', status=201)['path']}&next={wanted}"
        assert visitor.send(visitor.open(link).form("/sign-in")).location == opened
        assert visitor.open(link, 303).location == opened


def test_a_link_works_once_and_not_by_being_opened(server):
    printed = server.cli("login")
    assert printed.returncode == 0, printed.stderr
    path = printed.stdout.strip().removeprefix(server.url)
    visitor = Visitor(server)
    visitor.open(path)
    form = visitor.open(path).form("/sign-in")
    assert visitor.cookie is None
    assert visitor.send(form).location == "/overview"
    assert "admin" in visitor.open("/runs").text

    late = Visitor(server)
    assert (late.send(form).status, late.cookie) == (401, None)
    assert "has been used" in late.open(path, 401).text
    assert server.request("POST", "/v1/sign-in-links", key=None).status == 401
    assert path.split("token=")[1] not in server.log


def test_serve_prints_a_link_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command = [BINARY, "serve", "--data", tmp_path / "data", "--listen", "127.0.0.1:0"]
    env = server_environment(tmp_path / "data", HOME=str(tmp_path))
    with (
        subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=theirs) as process,
        open(ours) as terminal,
    ):
        os.close(theirs)
        try:
            line = next(line for line in terminal if "Sign in" in line)
        finally:
            process.terminate()
        assert process.wait(PATIENCE) == 0
    assert re.search(r"http://127\.0\.0\.1:\d+/sign-in\?token=[0-9a-f]{64}$", line)


def test_forms_need_their_own_token_and_site(server):
    run = server.script("1", policy={"approval": "every_step"})
    visitor, other = Visitor(server).sign_in(), Visitor(server).sign_in()
    form = visitor.show(run).form("/decisions")
    token = other.show(run).form("/decisions").fields["csrf"]
    actions = ["/runs/new", "/sign-out", *(f"/runs/{run['id']}/{name}" for name in FORMS)]
    artifact = f"/art_{run['id'].removeprefix('run_')}_1_1/"
    for action in (action.replace("/a/", artifact) for action in actions):
        for wrong in ({}, {"csrf": token}):
            assert visitor.send(Form(action, wrong), decision="approve").status == 403, action
        assert Visitor(server).send(Form(action, form.fields)).status == 401
    for site in (
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://a.invalid"},
        {"Origin": "null"},
    ):
        assert visitor.send(form, site, decision="approve").status == 403
        assert other.send(Form("/sign-in"), site, key=KEY).status == 403
    for name in FORMS[1:]:
        assert server.request("GET", f"/runs/{run['id']}/{name}").status == 405
    assert server.get("/v1/runs")["data"] == [run]

    bearer = {"Authorization": f"Bearer {KEY}"}
    form = Page(server.request("GET", f"/runs/{run['id']}")).form("/decisions")
    assert Visitor(server).send(form, bearer, csrf="", decision="approve").status == 403
    assert Visitor(server).send(form, bearer, decision="approve").status == 303
    assert server.wait(run)["status"] == "succeeded"


def test_every_page_forbids_scripts_framing_and_storing(server):
    visitor = Visitor(server).sign_in()
    for path, status in (("/runs", 200), ("/sign-in", 200), (RUN, 404), ("/runs?status=x", 400)):
        headers = visitor.open(path, status).headers
        assert headers["Content-Security-Policy"] == (
            "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; "
            "base-uri 'none'; frame-ancestors 'none'"
        )
        assert headers["Content-Type"] == "text/html; charset=utf-8"
        assert headers["Cache-Control"] == "no-store"
        assert headers["X-Content-Type-Options"] == "nosniff"
