"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import argparse
import ast
import importlib
import inspect
import re
import shlex
from contextlib import ExitStack, closing

import pytest
import torch
from support.launchers import Launcher, free_port
from support.system import ROOT

from mesh._cli import bench, debug, doctor, run, status

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
REFERENCE = ROOT / "docs/reference.md"


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def code_of(page):
    return "\n".join(blocks_of(page, "python"))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(ranks, page):
    code = code_of(page)
    size = 1 if re.search(r"(mon.spawn|proc_mesh|Job)\(", code) else 3
    ran = ranks(size, init=False).run(lambda rank: exec(code, {"__name__": "__main__"}) or rank)
    assert ran == list(range(size))


def anchors_of(page):
    """As GitHub makes them from the headings."""
    anchors = set()
    for heading in re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE):
        anchor = stem = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{stem}-{repeats}"
        anchors.add(anchor)
    return anchors


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https:)([^)]+)", prose_of(page)):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def tutorial_jobs():
    """Each job is a list of launchers, and each of those has its arguments and the lines shown."""
    jobs = []
    for block in blocks_of(TUTORIAL, "console"):
        if "mesh run" in block:
            command, *shown = block.splitlines()
            assert command.startswith("$ mesh run "), block
            if not re.search(r"--node-rank [1-9]", command):
                jobs.append([])
            jobs[-1].append((shlex.split(command)[3:], shown))
    return jobs


def run_tutorial_job(folder, script, hosts, code=0):
    """Returns each launcher, after it has ended, with the lines that the tutorial shows for it."""
    (job,) = [job for job in tutorial_jobs() if (job[0][0][-1], len(job)) == (script, hosts)]
    (source,) = [block for block in blocks_of(TUTORIAL, "py") if block.startswith(f"# {script}\n")]
    (folder / script).write_text(source)
    port, ended = free_port(), []
    with ExitStack() as stack:
        for node, (arguments, shown) in enumerate(job):
            env = {}
            if hosts > 1:
                env = {"MESH_HOST_ID": f"host{node}", "MESH_SECRET": "the tutorial's secret"}
                local = ["127.0.0.1" if word == "first-host" else word for word in arguments]
                arguments = ["--master-port", port, *local]
            launcher = Launcher(folder / f"launcher{node}", arguments, env)
            ended.append((stack.enter_context(closing(launcher)), shown))
        for launcher, _ in ended:
            assert launcher.wait() == code, launcher.stderr
    return ended


def assert_output_is_as_shown(ended):
    for launcher, shown in ended:
        assert (sorted(launcher.stdout.splitlines()), launcher.stderr) == (sorted(shown), "")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The launchers start here too.
    return tmp_path


def test_every_script_and_job_of_the_tutorial_has_a_test():
    scripts = [block.splitlines()[0] for block in blocks_of(TUTORIAL, "py")]
    assert scripts == ["# hello.py", "# train.py", "# mistake.py"]
    jobs = [(job[0][0][-1], len(job)) for job in tutorial_jobs()]
    assert jobs == [("hello.py", 1), ("train.py", 1), ("mistake.py", 1), ("train.py", 2)]


def test_the_tutorial_sends_and_reduces(folder):
    assert_output_is_as_shown(run_tutorial_job(folder, "hello.py", hosts=1))


@pytest.mark.parametrize("hosts", [1, 2])
def test_the_tutorial_trains(folder, hosts):
    assert_output_is_as_shown(run_tutorial_job(folder, "train.py", hosts))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        weight, bias = (parameter.item() for parameter in torch.nn.Linear(1, 1).parameters())
    # The same descent on whole batches, with the gradients of the squared error written out.
    for x in torch.linspace(-1, 1, 256, dtype=torch.float64).split(32) * 4:
        error = weight * x + bias - (3 * x + 2)
        weight -= 0.2 * (2 * error * x).mean().item()
        bias -= 0.2 * (2 * error).mean().item()
    saved = {name: tensor.item() for name, tensor in torch.load(folder / "model.pt").items()}
    assert saved == pytest.approx({"weight": weight, "bias": bias}, abs=1e-5)


def test_the_tutorial_shows_the_real_error(folder):
    def on_any_rank(text):
        return re.sub(r"\[rank\d\]|rank \d(?= failed first)", "RANK", text)

    ((launcher, shown),) = run_tutorial_job(folder, "mistake.py", hosts=1, code=1)
    lines = (".*" if line == "..." else re.escape(on_any_rank(line)) for line in shown)
    assert re.fullmatch("\n".join(lines), on_any_rank(launcher.stderr), re.DOTALL), launcher.stderr


def public_modules():
    """Maps each to its `__all__`, without importing it, since some need Lightning."""
    package, modules = ROOT / "mesh", {}
    files = [package / "__init__.py", *package.glob("[!_]*.py"), *package.glob("[!_]*/__init__.py")]
    for file in files:
        name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        listed = re.search(r"^__all__ = (\[.*?\])", file.read_text(), re.DOTALL | re.MULTILINE)
        modules[name] = ast.literal_eval(listed[1])
    return modules


def reference_section(heading):
    """The text up to the next heading of the same level."""
    text = REFERENCE.read_text().split(f"\n{heading}\n")[1]
    return text.split(f"\n{heading.split()[0]} ")[0]


@pytest.mark.parametrize("module", sorted(public_modules()))
def test_the_reference_has_every_public_name(module):
    listed = re.findall(r"`(\w+)[`(]", reference_section(f"## {module}"))
    assert set(public_modules()[module]) - set(listed) == set()


def plain_signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


@pytest.mark.parametrize("module", sorted(m for m in public_modules() if "lightning" not in m))
def test_the_reference_has_the_real_signatures(module):
    entries = re.findall(r"^- `(\w+)(\([^`]*\))`", reference_section(f"## {module}"), re.MULTILINE)
    shown = {name: " ".join(signature.split()) for name, signature in entries}
    for name in shown.keys() & public_modules()[module]:
        assert shown[name] == plain_signature(getattr(importlib.import_module(module), name)), name


def test_the_reference_has_every_command_and_flag():
    commands = argparse.ArgumentParser().add_subparsers()
    for command in (bench, debug, doctor, run, status):
        command.add_parser(commands)
    for name, parser in commands.choices.items():
        flags = {flag for action in parser._actions for flag in action.option_strings}
        listed = re.findall(r"`(-[\w-]+)`", reference_section(f"### mesh {name}"))
        assert set(listed) == flags - {"-h", "--help"}, name
