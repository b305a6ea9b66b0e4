"""`reprise doctor --model`, against a stand-in whose abilities can be taken away."""

import json
import re
import subprocess

from tests.support.providers import Provider, Reply, refuse
from tests.support.server import BINARY, PATIENCE, clean_environment


class Assistant(Provider):
    able = True
    overflow = None

    def answer(self, exchange):
        body = exchange.received.json
        messages, text = body["messages"], "OK"
        if not self.able and ("tools" in body or "image_url" in str(messages)):
            return refuse(400, "invalid_request_error", "This model cannot do that")(exchange)
        if self.overflow and len(messages) > 9:
            return refuse(400, "invalid_request_error", self.overflow)(exchange)
        if "tools" in body and messages[-1]["role"] == "user":
            return Reply(calls=(("a", "get_password", '{"door": "north"}'),))(exchange)
        if "stop" in body:
            text = "alpha beta " if self.able else "alpha beta gamma delta"
        elif self.able and len(str(messages)) > 150:
            text = "Green walnut"
        if self.able:
            return Reply(text)(exchange)
        choices = [{"message": {"content": text}, "finish_reason": "stop"}]
        return exchange.respond({"choices": choices, "usage": {"prompt_tokens": 2048}})


def test_doctor_says_what_a_model_can_do(tmp_path):
    def examine(**settings):
        models = {"mine": provider.config("openai", fallback="spare", **settings)}
        models["spare"] = spare.config("openai")
        (tmp_path / "config.json").write_text(json.dumps({"models": models}))
        done = subprocess.run(
            [BINARY, "doctor", "--config", "config.json", "--data", "data", "--model", "mine"],
            cwd=tmp_path,
            env=clean_environment(),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        parts = "model|streaming|stop sequences|tools|images|context size"
        marks = re.findall(rf"^(\w+) +(?:{parts}) ", done.stdout, re.MULTILINE)
        return done.returncode, marks, done.stdout

    with Assistant() as provider, Provider(Reply("OK")) as spare:
        assert examine()[:2] == (0, ["ok"] * 6)
        assert len(provider.requests) == 6

        provider.able = False
        status, marks, text = examine()
        assert (status, marks) == (1, ["ok", "note", "note", "FAIL", "note", "FAIL"])
        for remedy in '"native_tools": false', '"vision"', '"context_tokens": 2048', "ignored":
            assert remedy in text

        provider.overflow = "The context length is 4096"
        status, marks, text = examine(native_tools=False)
        assert (status, marks) == (0, ["ok", "note", "note", "ok", "note", "note"])
        assert provider.overflow in text
    assert spare.requests == []
