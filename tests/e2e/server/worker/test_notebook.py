"""What models write from the habit of notebooks, and the files that people upload."""

import base64
import json
import re
from textwrap import dedent

from smolagents.utils import truncate_content

from tests.e2e.server.tools.test_mcp_in_the_wild import PIXEL, URL
from tests.support.access import member
from tests.support.durability import Gate, answer, crash, saved_steps
from tests.support.files import artifacts
from tests.support.server import ROOT, eventually
from tests.support.services import block

HUB_TOOL = """
from smolagents import CodeAgent, DuckDuckGoSearchTool, HfApiModel, Tool, load_tool, utils
from smolagents.agent_types import AgentImage, AgentText
from smolagents.default_tools import FinalAnswerTool
from smolagents.gradio_ui import GradioUI
from smolagents.utils import AgentError, RateLimiter, truncate_content
import smolagents.models

class Tidy(Tool):
    name, description, output_type = "tidy", "Trims text.", "string"
    inputs = {"text": {"type": "string", "description": "The text."}}

    def forward(self, text: str, agent: CodeAgent | None = None):
        RateLimiter(6000).throttle()
        if not text:
            DuckDuckGoSearchTool()
        return AgentText(utils.truncate_content(text.strip(), 4))
"""


def identical(server, run):
    replay = server.replay(run)["replay"]
    assert replay["verdict"] == "identical", replay


def test_python_and_pip_are_commands(serve, backend):
    code = """
        import os, subprocess, sys
        open("job.py", "w").write("#!/usr/bin/env python\\nimport sys; print(sys.version)")
        os.chmod("job.py", 0o755)
        def run(command):
            done = subprocess.run(command, shell=True, capture_output=True, text=True)
            return done.returncode, done.stdout + done.stderr
        assert run("python job.py") == run("./job.py") == (0, sys.version + "\\n")
        pips = ["pip", "pip3", sys.executable + " -m pip"]
        [run(f"{pip} install -q absent") for pip in pips]
    """
    refusals = answer(serve(sandbox=backend).script(dedent(code)))
    assert [status for status, _ in refusals] == [1] * 3
    assert all(re.search("absent.*operator.*runtime build", words) for _, words in refusals)


def test_pip_knows_the_runtime(serve_data):
    commands = ["pip install -U NumPy 'pandas>=2' numpy==2.2.6", "python -c 'import six'"]
    commands += ["pip list | grep -q openpyxl==", "pip show six", "pip install numpy==2.2.60"]
    code = f"import os\n[os.system(command) == 0 for command in {commands!r}]"
    assert answer(serve_data().script(code, runtime="data")) == [True] * 4 + [False]


def test_help_display_and_images_need_no_import_and_no_package(serve, tools):
    host = f"127.0.0.1:{tools.server_port}"
    tools.handlers["pixel"] = lambda exchange: exchange.respond(base64.b64decode(PIXEL))
    server = serve(policy_ceiling={"allow_hosts": [host]})
    for code, words in [("help(str.partition)", "separator"), ("help(charge)", "charge(cents")]:
        assert words in server.steps(server.script(code, tools=["charge"]))[0]["stdout"]
    run = server.script(
        "display([1], 'a')",
        f"show_image('{URL}'); show_image({{'a': ['words', '{URL}']}}); show_image('{PIXEL}')",
        f"show_image('{tools.url}/pixel')",
        "from IPython.display import Image, Markdown, clear_output, display\n"
        f"clear_output(wait=True); display(Markdown('# Hi'), Image('{URL}'))",
        "import IPython.terminal",
        policy={"allow_hosts": [host]},
    )
    steps = server.steps(run)
    assert [step["stdout"] for step in steps[:4]] == ["[1]\n'a'\n", "", "", "# Hi\n"]
    assert [step["images"] for step in steps[1:4]] == [[URL] * 3, [URL], [URL]]
    assert run["error"]["code"] == "missing_dependency"
    identical(server, run)
    assert server.script(f"show_image('{tools.url}/pixel')")["status"] == "failed"
    assert len(tools.received("pixel")) == 1


def test_notebook_lines_become_python(server, model):
    cases = [
        ("%matplotlib inline\n%load_ext autoreload\n%autoreload 2\nprint(1)", "1\n"),
        ("%%time\nfor i in (1, 2):\n    !echo {i} it\\'s\n%time print(3)", "1 it's\n2 it's\n3\n"),
        ("!echo a b | awk '{print $2}' \\\n  | awk '{print}'\n%timeit -n 1 x = 2", "b\n"),
        ("lines = !echo a; echo b\nprint(lines)", "['a', 'b']\n"),
        ("%%writefile job.py\nv = 5 % 3\nprint('''!a''')", ""),
        ("%run job.py\n!python job.py\nprint(v)", "!a\n!a\n2\n"),
        ("%%bash\nfor w in a 'b c'; do\n  echo ${w}\ndone", "a\nb c\n"),
        ("  %mkdir d\n  %cd d\n  %env A=b\n  !echo $A $PWD", "b /workspace/d\n"),
        ("%matplotlib inline\nls = 4\nprint((7\n%ls\n!= 3), '''\n!a\n%ls''')", "False \n!a\n%ls\n"),
    ]
    others = ["!pip install absent", "pip install absent", "%pip install absent", "%sql x", "len?"]
    replies = map(block, [*(code for code, _ in cases), *others, "final_answer(1)"])
    run = server.run(task=model.task(*replies), agent={"max_steps": 20, "max_repairs": 0})
    steps = server.steps(run)
    assert [(s["stdout"], s["error"]) for s in steps[: len(cases)]] == [(c[1], None) for c in cases]
    *installs, unknown, helped, _ = steps[len(cases) :]
    assert all("reprise runtime build" in step["observation"] for step in installs)
    assert installs[0]["preview"]["subprocesses"] == ["subprocess.run: pip install absent"]
    assert "no notebook's % or ! lines" in unknown["observation"]
    assert "number of items" in helped["stdout"]
    identical(server, run)
    assert server.script("!echo a")["error"]["code"] == "syntax_error"


def test_a_hub_tool_may_import_what_it_likes_of_smolagents(serve):
    server = serve(tools={"tidy": {"type": "python", "source": HUB_TOOL}})
    run = server.script("[tidy(' plum '), tidy('damsons')]", tools=["tidy"])
    assert answer(run) == ["plum", truncate_content("damsons", 4)]
    message = server.script("tidy('')", tools=["tidy"])["error"]["message"]
    assert "DuckDuckGoSearchTool needs the package smolagents" in message


def test_a_wrong_import_names_the_runtime_that_has_it(serve):
    server = serve(runtimes={"ml": {"packages": ["Scikit_Learn==1.0"]}}, projects={"blue": {}})
    wanted = {"pandas": "data", "docx": "data", "fastparquet.api": "data", "sklearn": "ml"}
    hiding = "import sys, os; sys.path[:] = [os.path.dirname(os.__file__)]\nimport "
    for module, runtime in wanted.items():
        run = server.script(hiding + module)
        assert f'"runtime": "{runtime}"' in run["error"]["message"]
    for caller, module in [
        (server, "panda"),
        (server, "json.pandas"),
        (member(server, "blue"), "docx"),
    ]:
        assert caller.script(hiding + module)["error"]["message"].endswith('runtime "default"')
    server.stop()
    del server.config["runtimes"]
    identical(server.start(), run)


def test_a_step_from_before_these_habits_still_fails_as_it_did(server):
    export = (ROOT / "tests/e2e/formats/export-1-habits.jsonl").read_bytes()
    done = server.cli("import", "-", input=export.decode())
    assert done.returncode == 0, done.stderr
    run = server.get(f"/v1/runs/{json.loads(export.splitlines()[0])['run']}")
    assert "NameError" in server.steps(run)[0]["stdout"]
    identical(server, run)
    code = "import os\ndisplay(1)\nos.system('python -V')"
    assert answer(server.fork(run, from_step=2, code=code, agent={"tools": []})) == 0


def test_figures_are_shown_and_kept(serve_data, model):
    server = serve_data()
    steps = [
        "import matplotlib; matplotlib.use('Agg')\nimport matplotlib.pyplot as plt\n"
        "plt.rc('figure', figsize=(1, 1))\nplt.plot([1]); plt.figure(); plt.plot([2]); plt.show()\n"
        "print(plt.get_fignums())",
        "plt.bar(['a'], [3]); plt.show(); plt.savefig('/outputs/own.png')",
        "import numpy, PIL.Image\nfigure, axes = plt.subplots()\nfigure.show(); display(axes)\n"
        "PIL.Image.new('CMYK', (2, 2)).show(); show_image(numpy.ones((2, 2))); plt.show()",
        "PIL.Image.new('RGB', (2, 2)).save('a.bmp'); show_image('a.bmp')",
        "import IPython.display\nplt.plot([3]); plt.show(); final_answer(1)",
    ]
    run = server.run(task=model.task(*map(block, steps)), agent={"runtime": "data", "vision": True})
    steps = server.steps(run)
    assert [(step["error"], step["stderr"]) for step in steps] == [(None, "")] * 5
    assert [len(step["images"]) for step in steps[:4]] == [2, 1, 4, 1]
    assert steps[0]["stdout"].endswith("/outputs/figure-1-2.png]\n[]\n")
    assert "not shown: a step can show 4" in steps[2]["stdout"]
    kept = {artifact["path"]: artifact for artifact in artifacts(server, run)}
    numbers = ["1-1", "1-2", "3-1", "3-2", "3-3", "3-4", "5-1"]
    assert sorted(kept) == [*(f"figure-{number}.png" for number in numbers), "own.png"]
    assert (
        kept["own.png"]["size"] == len(steps[1]["images"][0].partition(",")[2].rstrip("=")) * 3 // 4
    )


def test_the_data_runtime_writes_and_reads_what_people_upload(serve_data):
    code = """
        import docx, pandas as pd, PIL.Image, pypdf, zipfile
        from reportlab.pdfgen.canvas import Canvas
        table = pd.DataFrame({"city": ["Zürich", None], "at": pd.Timestamp("2020-01-02")})
        table.to_excel("/outputs/a.xlsx", index=False)
        table.to_parquet("/outputs/a.parquet")
        letter = docx.Document(); letter.add_paragraph("Grüße"); letter.save("/outputs/a.docx")
        page = Canvas("/outputs/a.pdf"); page.drawString(9, 9, "Grüße"); page.save()
        for kind in ("png", "jpg", "gif", "webp", "tiff"):
            PIL.Image.new("RGB", (3, 2)).save(f"/outputs/a.{kind}")
            assert PIL.Image.open(f"/outputs/a.{kind}").size == (3, 2)
        assert pd.read_parquet("/outputs/a.parquet").to_csv() == table.to_csv()
        assert pd.read_excel("/outputs/a.xlsx").to_csv() == table.to_csv()
        assert "| Zürich" in table.to_markdown()
        [docx.Document("/outputs/a.docx").paragraphs[0].text,
         pypdf.PdfReader("/outputs/a.pdf").pages[0].extract_text().strip(),
         {entry.date_time[0] for entry in zipfile.ZipFile("/outputs/a.xlsx").infolist()}]
    """
    server = serve_data()
    run = server.script(dedent(code), runtime="data")
    assert answer(run) == ["Grüße", "Grüße", [1980]]
    identical(server, run)


def test_the_habits_outlive_a_restart(serve_data, model):
    server = serve_data(tools={"tidy": {"type": "python", "source": HUB_TOOL}})
    first = """
        from IPython.display import Markdown, display
        from os import system
        import matplotlib.pyplot as plt, IPython.display as ipd
        title, show, ask, word = Markdown("# Hi"), plt.show, help, tidy(" a ")
        system("python -V"); plt.figure(figsize=(1, 1)); show(); plt.plot([1])
    """
    gate = Gate.saying(
        block(
            "ipd.display(title); drawn = plt.gcf(); assert drawn.axes; plt.close()\n"
            "plt.savefig('a.png'); display(drawn); show()\n"
            "final_answer([system('pip list'), word, len(plt.imread('a.png'))])"
        )
    )
    run = server.submit(
        task=model.task(block(dedent(first)), gate), agent={"runtime": "data", "tools": ["tidy"]}
    )
    gate.wait()
    eventually(lambda: saved_steps(server, run))
    crash(server)
    run = server.wait(run)
    assert answer(run) == [0, "a", 100]
    assert [run["resumed"][key] for key in ("steps_run", "lost", "changed")] == [0, [], []]
    assert server.steps(run)[1]["stdout"].startswith("# Hi\n[The figure was saved")
