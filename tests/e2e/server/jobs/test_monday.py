"""A mail outage is put right in one step, though the server is killed meanwhile.

REPRISE_OUTAGE_RUNS=200 plays it at full size.
"""

import os
import subprocess
import threading

import pytest
from selenium.webdriver.common.by import By

from tests.support.chromium import start_chromium
from tests.support.durability import crash
from tests.support.pages import Page, Visitor
from tests.support.server import BINARY, KEY, PATIENCE, Response, clean_environment
from tests.support.shop import OUTAGE, Shop, settled

RUNS = int(os.environ.get("REPRISE_OUTAGE_RUNS", "12"))
FORECAST = f"{RUNS} reused, {RUNS} sent, 0 asked"


class Monday(Shop):
    """The mail service is back, and the reply to the middle mail is lost with the server."""

    def __init__(self, model, tools, serve):
        self.halfway, self.killed = threading.Event(), threading.Event()
        super().__init__(model, tools)
        self.server = serve(**self.settings())
        bodies = [self.refund_and_mail(number) for number in range(RUNS)]
        bodies += [{"script": ["1 / 0"]}, {"script": ["{}['price']"]}]
        ended = [self.server.wait(run) for run in [self.server.submit(**body) for body in bodies]]
        assert sum(run["answer"] == "Sorry" for run in ended) == RUNS // 2
        assert self.groups()[0] == (OUTAGE, RUNS) and len(self.groups()) == 3
        self.down = False

    def mail(self, exchange):
        if len(self.delivered) >= RUNS // 2 and not self.killed.is_set():
            self.delivered[exchange.headers["Idempotency-Key"]] = exchange.received.json["order"]
            self.halfway.set()
            self.killed.wait(PATIENCE)
        super().mail(exchange)

    def groups(self):
        return [(group["cause"], group["count"]) for group in self.server.items("/v1/failures")]

    def crash_halfway(self):
        assert self.halfway.wait(PATIENCE)
        crash(self.server)
        self.killed.set()

    def check_all_is_well(self):
        orders = sorted(f"order {number}" for number in range(RUNS))
        assert self.refunds == self.mails == orders
        assert [count for _, count in self.groups()] == [1, 1]
        assert len(self.server.items("/v1/runs?kind=fork")) == RUNS
        assert len(self.server.items("/v1/retries")) == 1


@pytest.fixture
def monday(model, tools, serve):
    return Monday(model, tools, serve)


@pytest.mark.long
def test_in_the_browser(monday):
    server = monday.server
    with start_chromium() as browser:
        browser.implicitly_wait(PATIENCE)

        def find(tag, words):
            return browser.find_element(By.XPATH, f"//main//{tag}[contains(., '{words}')]")

        def sign_in():
            browser.get(server.url)
            browser.delete_all_cookies()
            browser.get(server.url)
            browser.find_element(By.NAME, "key").send_keys(f"{KEY}\n")
            find("h1", "Overview")

        sign_in()
        find("a", OUTAGE).click()
        browser.find_element(By.CSS_SELECTOR, "a[href^='/retries/new']").click()
        button = find("button", f"Retry {RUNS} runs")
        assert FORECAST in find("section", "Forecast").text
        form = Page(Response(200, {}, browser.page_source.encode())).form("/retries")
        button.click()
        find("h1", f"Retry of {RUNS} runs")
        batch = browser.current_url.removeprefix(server.url)

        monday.crash_halfway()
        # A restart may end every session, so the form is sent again from a new one.
        visitor = Visitor(server).sign_in()
        token = visitor.open(batch).form("/sign-out").fields["csrf"]
        assert visitor.send(form, csrf=token).location == batch
        settled(server, {"id": batch.removeprefix("/retries/")})
        sign_in()
        browser.get(server.url + batch)
        find("h2", f"{RUNS} of {RUNS} succeeded")
    monday.check_all_is_well()


def test_on_the_command_line(monday):
    server = monday.server
    assert OUTAGE in server.cli("failures").stdout
    command = ["retry", "--cause", OUTAGE, "--rate", "100"]
    assert FORECAST in server.cli(*command, "--dry-run").stdout
    env = clean_environment(**server.env, REPRISE_URL=server.url)
    with subprocess.Popen([BINARY, *command], env=env, stderr=subprocess.PIPE, text=True) as first:
        batch = first.stderr.readline()
        assert monday.halfway.wait(PATIENCE)
        first.kill()
    monday.crash_halfway()
    second = server.cli(*command)
    assert second.returncode == 0 and second.stderr.startswith(batch), second.stderr
    assert f"[{'#' * 30}] {RUNS}/{RUNS}, {RUNS} succeeded" in second.stderr
    monday.check_all_is_well()
