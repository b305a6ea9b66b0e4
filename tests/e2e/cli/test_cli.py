"""The client subcommands, against a running server and with a temporary one."""

import fcntl
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import threading

import pytest

from tests.support.server import BINARY, KEY, PATIENCE, ROOT, clean_environment, eventually
from tests.support.services import block

COMMANDS = ["serve", "run", "list", "show", "cancel", "replay", "fork", "decide", "doctor"]
NO_SUCH_RUN = "run_" + "0" * 26
SLEEP = "import time; time.sleep(25)"


@pytest.fixture
def write(tmp_path):
    """Saves text or bytes in a new file."""

    def save(content):
        path = tmp_path / f"file{len(list(tmp_path.iterdir()))}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def start(*args, **env):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([BINARY, *args], env=clean_environment(**env), text=True, **pipes)


def finish(process):
    stdout, stderr = process.communicate(timeout=PATIENCE)
    assert "Sanitizer" not in stderr and "ended badly" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def reprise(*args, **env):
    return finish(start(*args, **env))


def read_until(process, text):
    seen = ""
    while text not in seen:
        piece = os.read(process.stderr.fileno(), 4096)
        assert piece, seen
        seen += piece.decode()
    return seen


def run_id(text):
    return re.search(r"run_\w{26}", text)[0]


def outcome(done):
    assert "Sanitizer" not in done.stderr, done.stderr
    return done.returncode, done.stdout


def offered(done, decision):
    """The arguments of the `reprise decide` command that a waiting run printed."""
    lines = [line for line in done.stderr.splitlines() if "reprise decide " in line]
    return next(words for words in map(shlex.split, lines) if decision in words)[1:]


def test_help_and_version():
    overview = reprise("--help").stdout
    for command in COMMANDS:
        assert f"\n  {command} " in overview
        status, text = outcome(reprise(command, "--help"))
        assert status == 0 and text.startswith(f"Usage: reprise {command}")
    assert re.fullmatch(r"reprise \d+\.\d+\.\d+\n", reprise("--version").stdout)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["rnu"], "unknown command 'rnu'"),
        (["run"], "either a TASK or --script"),
        (["run", "a", "--script", "b"], "either a TASK or --script"),
        (["run", "two", "words"], "unexpected argument 'words'"),
        (["run", "a", "--modle=b"], "unknown option --modle"),
        (["run", "a", "--model", "b", "--model", "c"], "--model is given twice"),
        (["run", "a", "--model="], "--model needs a value"),
        (["run", "a", "--json=1"], "--json takes no value"),
        (["run", "a", "--var", "x"], "NAME=VALUE"),
        (["run", "--script", "missing.py"], "missing.py does not exist"),
        (["run", b"caf\xe9"], "the task is not UTF-8"),
        (["list", "--limit", "ten"], "--limit takes a whole number"),
        (["show"], "expected RUN"),
        (["show", "../\x1b[2J"], r"'../\x1b[2J' is not a run's id"),
    ],
)
def test_bad_usage_is_refused_before_a_server_starts(tmp_path, args, cause):
    done = reprise(*args, "--data", tmp_path / "data")
    assert outcome(done) == (2, "") and cause in done.stderr
    assert not (tmp_path / "data").exists()


def test_a_task_shows_its_steps_and_prints_its_answer(server, model, tools):
    task = model.task(block("print(lookup(key=1)['receipt'])\n1 / 0"), block("final_answer('é')"))
    done = server.cli("run", "-", "--tool", "lookup", "--instructions", "Be kind.", input=task)
    assert outcome(done) == (0, "é\n")
    shown = ["Step 1", "1 / 0", 'lookup({"key":1}) succeeded', "stdout | 1", "ZeroDiv", "Step 2"]
    assert re.search(".*".join(map(re.escape, shown)), done.stderr, re.DOTALL), done.stderr
    assert done.stderr.count("Step 1") == 1
    assert "Be kind." in model.conversations(task)[0][0]["content"]


def test_scripts_variables_and_policy(server, write):
    first = write(b'\xef\xbb\xbftext = """a\r\nb"""\r\n')
    second = write("final_answer([text, big, word, pair])")
    variables = ["--var", f"big={2**80}", "--var", "word=007", '--var=pair=[1, "="]']
    scripts = ["--script", first, "--script", second]
    done = server.cli("run", *scripts, *variables, "--memory-mb", "200", "--json")
    run = json.loads(done.stdout)
    assert run["answer"] == ["a\nb", 2**80, "007", [1, "="]]
    assert run["agent"]["policy"]["memory_mb"] == 200
    assert server.steps(run)[0]["executed_code"] == 'text = """a\nb"""\n'

    done = server.cli("run", "--script", write("print(1)".encode("utf-16")))
    assert outcome(done) == (2, "") and "is not UTF-8" in done.stderr
    done = server.cli("run", *scripts, "--memory-mb", "lots")
    assert outcome(done) == (2, "") and "agent.policy.memory_mb" in done.stderr


def test_no_text_reaches_the_terminal_raw(server, model):
    nasty = "\x1b[2J\x9b\u202e\U000e0041\r"
    steps = [f"# \x1b[1m\nprint({nasty!r})\nlookup(key={nasty!r})\nraise OSError({nasty!r})"]
    task = model.task(*map(block, [*steps, f"final_answer({nasty!r})"])) + nasty
    ran = server.cli("run", task, "--tool", "lookup", text=False)
    shown = ["show", run_id(ran.stderr.decode())]
    others = [server.cli(*args, text=False) for args in (["list"], shown, [*shown, "--json"])]
    for done in [ran, *others]:
        assert done.returncode == 0 and (done.stdout + done.stderr).isascii()
        assert not re.search(rb"[\x00-\x09\x0b-\x1f]", done.stdout + done.stderr)
    assert ran.stdout == rb"\x1b[2J\u{009b}\u{202e}\u{e0041}\x0d" + b"\n"
    assert json.loads(others[-1].stdout)["answer"] == nasty


def test_list_and_show(server):
    good = server.script("print('hello')", "final_answer({'a': 1})")
    bad = server.script("1 / 0")
    rows = [line.split()[:2] for line in server.cli("list").stdout.splitlines()]
    assert rows == [["ID", "STATUS"], [bad["id"], "failed"], [good["id"], "succeeded"]]
    assert json.loads(server.cli("list", "--json", "--status", "succeeded").stdout) == [good]
    assert json.loads(server.cli("list", "--json", "--limit", "1").stdout) == [bad]

    status, text = outcome(server.cli("show", good["id"]))
    assert status == 0 and "stdout | hello" in text and 'Answer   | {"a":1}' in text
    shown = json.loads(server.cli("show", bad["id"], "--json").stdout)
    assert shown == bad | {"steps": server.steps(bad)}
    done = server.cli("show", NO_SUCH_RUN)
    assert outcome(done) == (2, "") and "not_found" in done.stderr


def test_cancel_and_ctrl_c(server, write):
    running = server.submit(script=[SLEEP])
    assert outcome(server.cli("cancel", running["id"]))[0] == 0
    assert server.wait(running)["status"] == "cancelled"
    assert outcome(server.cli("cancel", server.script("1")["id"]))[0] == 1

    process = start("run", "--script", write(SLEEP), REPRISE_URL=server.url, REPRISE_API_KEY=KEY)
    interrupted = run_id(read_until(process, SLEEP))
    process.send_signal(signal.SIGINT)
    assert outcome(finish(process)) == (3, "")
    assert server.get(f"/v1/runs/{interrupted}")["status"] == "cancelled"


def test_a_failed_run_is_forked_and_charges_once(server, tools, write):
    code = "paid = charge(cents=5)\nfinal_answer(%s['receipt'])"
    failed = server.cli("run", "--tool", "charge", "--script", write(code % "piad"))
    assert outcome(failed) == (1, "") and "NameError" in failed.stderr
    fork = ["fork", run_id(failed.stderr), "--from-step", "1", "--code", write(code % "paid")]

    assert 'step 1  charge({"cents":5})' in server.cli(*fork, "--dry-run").stdout
    assert len(server.items("/v1/runs")) == 1
    forked = server.cli(*fork, "--writes", "deny")
    assert outcome(forked) == (0, "1\n") and "succeeded, from the journal" in forked.stderr
    assert forked.stderr.count("(reused, not sent again)") == 1
    assert "Writes, with any reused: 1 done\n" in forked.stderr
    assert "reused" not in failed.stderr
    assert len(tools.received("charge")) == 1


def test_replay_exits_by_its_verdict(server):
    steady = server.script("1 / 0")
    assert outcome(server.cli("replay", steady["id"])) == (0, "identical\n")
    noisy = server.script("print(open('/dev/urandom', 'rb').read(16).hex())")
    done = server.cli("replay", noisy["id"])
    assert outcome(done) == (1, "diverged\n")
    assert f"recorded | {server.steps(noisy)[0]['stdout']}" in done.stderr


def test_decide(server, tools, write):
    waiting = server.cli("run", "--script", write("1"), "--approval", "every_step")
    assert outcome(waiting) == (4, "")
    run = run_id(waiting.stderr)
    assert outcome(server.cli("decide", run, "approve", "--id", "stale"))[0] == 2
    edit = ["--code", write("final_answer(2)"), "--comment", "Better."]
    assert outcome(server.cli(*offered(waiting, "approve"), *edit)) == (0, "2\n")
    assert "is not waiting" in server.cli("decide", run, "approve").stderr

    tools.handlers["charge"] = lambda exchange: exchange.hang_up()
    doubt = server.cli("run", "--script", write("charge(cents=1)['n']"), "--tool", "charge")
    assert outcome(doubt) == (4, "") and 'charge({"cents":1})' in doubt.stderr
    done = server.cli("decide", run_id(doubt.stderr), "happened", "--result", '{"n": 9}')
    assert outcome(done) == (0, "9\n") and len(tools.received("charge")) == 1


def test_a_followed_run_outlives_a_restart(server, model):
    restarted = threading.Event()

    def reply(exchange):
        restarted.wait(PATIENCE)
        exchange.say(block("final_answer(7)"))

    process = start("run", model.task(reply), REPRISE_URL=server.url, REPRISE_API_KEY=KEY)
    read_until(process, "run_")
    server.kill()
    read_until(process, "trying again")
    server.keep_port()
    server.start()
    restarted.set()
    assert outcome(finish(process)) == (0, "7\n")


def test_keys_and_addresses(serve, tmp_path):
    server = serve(env={"REPRISE_API_KEY": None})
    found = {"REPRISE_URL": server.url + "/", "REPRISE_DATA": str(server.data)}
    assert outcome(reprise("list", "--json", **found)) == (0, "[]\n")
    assert "refused the key" in reprise("list", **found, REPRISE_API_KEY="wrong").stderr

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        done = reprise("list", REPRISE_URL=url, REPRISE_API_KEY=KEY)
    assert outcome(done) == (2, "") and f"cannot reach {url}" in done.stderr
    assert "not an http" in reprise("list", REPRISE_URL="localhost").stderr


@pytest.mark.parametrize("host", ["a.invalid", "127.0.0.1.invalid", "localhost@a.invalid"])
def test_the_key_file_is_not_sent_to_another_host(tmp_path, tools, host):
    (tmp_path / "admin.key").write_text("secret\n")
    # Whatever is sent for another host arrives at this proxy.
    env = {"REPRISE_URL": f"http://{host}", "REPRISE_DATA": str(tmp_path), "http_proxy": tools.url}
    done = reprise("list", **env)
    assert outcome(done) == (2, "") and "set REPRISE_API_KEY" in done.stderr
    assert tools.requests == []
    reprise("list", **env, REPRISE_API_KEY="given")
    assert [request.headers["Authorization"] for request in tools.requests] == ["Bearer given"]


def test_default_settings_need_no_variable(tmp_path):
    """In a network namespace, so that the default address is this test's own."""
    session = """
        "$0" run --script examples/primes.py --var limit=10
        mkfifo ~/ready
        "$0" serve >~/ready &
        read -r line <~/ready
        "$0" list | grep -c succeeded
        "$0" list --data ~/.local/share/reprise | grep -c succeeded
        kill $! && wait $!
    """
    alone = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
    done = subprocess.run(
        [*alone, "sh", "-ec", session, BINARY],
        env=clean_environment(HOME=str(tmp_path)),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert outcome(done) == (0, '{"count":4,"largest":7}\n1\n1\n'), done.stderr


def test_a_temporary_server_serves_a_whole_story(tmp_path, model):
    data = ["--data", tmp_path / "it's data"]
    env = {"OPENAI_BASE_URL": f"{model.url}/v1"}
    task = model.task(block("x = 4"), block("final_answer(x)"))
    done = reprise("run", task, "--model", "tiny", "--approval", "every_step", *data, **env)
    for _ in range(2):
        assert outcome(done) == (4, "")
        done = reprise(*offered(done, "approve"), **env)
    assert outcome(done) == (0, "4\n")
    assert [request.json["model"] for request in model.requests] == ["tiny", "tiny"]
    assert "Answer   | 4" in reprise("show", run_id(done.stderr), *data).stdout


def test_model_names_a_configured_model_first(tmp_path, model, write):
    config = write(json.dumps({"models": {"small": model.config(model="theirs")}}))
    task = model.task(block("final_answer(1)"))
    done = reprise("run", task, "--model", "small", "--config", config, "--data", tmp_path)
    assert outcome(done) == (0, "1\n") and model.requests[0].json["model"] == "theirs"


def test_commands_share_or_await_a_temporary_server(tmp_path, write):
    first = start("run", "--script", write(SLEEP), "--data", tmp_path)
    sleeping = run_id(read_until(first, SLEEP))
    second = start("run", "--script", write("2"), "--data", tmp_path)
    read_until(second, "waiting")
    assert outcome(reprise("cancel", sleeping, "--data", tmp_path))[0] == 0
    assert outcome(finish(first)) == (3, "")
    assert outcome(finish(second)) == (0, "2\n")


def test_a_temporary_server_ends_with_a_killed_command(tmp_path, write):
    process = start("run", "--script", write(SLEEP), "--data", tmp_path)
    read_until(process, SLEEP)
    port = int((tmp_path / "temporary.url").read_text().rsplit(":", 1)[1])
    socket.create_connection(("127.0.0.1", port)).close()
    process.kill()
    finish(process)

    def released():
        with (tmp_path / "temporary.url").open() as turn:
            try:
                fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    # The server holds this lock for as long as it lives.
    assert eventually(released)


def test_a_server_that_cannot_start_says_why(server, tmp_path, write):
    config = write('{"sandbox": {"backend": "chroot"}}')
    done = reprise("list", "--config", config, "--data", tmp_path / "data")
    assert outcome(done) == (2, "") and "sandbox.backend" in done.stderr
    done = reprise("list", "--config", write("{}"), "--data", server.data)
    assert outcome(done) == (2, "") and f"a server is using {server.data}" in done.stderr


def test_doctor(tmp_path, model, write):
    data = ["--data", tmp_path / "data"]
    status, text = outcome(reprise("doctor", *data))
    assert status == 0 and re.search(r"ok +sandbox.*memory_mb: \w.*note +model", text, re.DOTALL)
    assert not (tmp_path / "data").exists()

    config = ["--config", write(json.dumps({"models": {"default": model.config()}}))]
    model.scripts["Say OK."] = ["OK"]
    status, text = outcome(reprise("doctor", *data, *config))
    assert status == 0 and "default (scripted) answered" in text and len(model.requests) == 1

    model.scripts["Say OK."] = [lambda to: to.respond({"error": {"message": "No such key"}}, 401)]
    status, text = outcome(reprise("doctor", *data, *config))
    assert status == 1 and re.search(r"FAIL +model.*No such key.*\n +Remedy", text)

    status, text = outcome(reprise("doctor", "--data", write("") / "x", "--config", write("{")))
    assert status == 1 and re.findall(r"FAIL +(\w+)", text) == ["configuration", "data"]
