import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

import shoal
import shoal.torch
from shoal.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [page for pattern in ("*.md", "docs/*.md", "benchmarks/*.md") for page in sorted(ROOT.glob(pattern))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S), 1)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_every_example_runs(code, tmp_path):
    (script := tmp_path / "example.py").write_text(code)
    launcher = [] if "shoal.spawn" in code else ["-m", "shoal", "run", "-n", "2"]
    result = subprocess.run([sys.executable, *launcher, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_the_reference_lists_exactly_the_commands_options_and_variables_of_the_code():
    text = (ROOT / "docs/reference.md").read_text()
    sections = dict(re.findall(r"^## shoal (\w+)\n(.*?)(?=^## )", text, re.M | re.S))
    commands = app.commands
    assert sections.keys() == commands.keys()
    for name, command in commands.items():
        parameters = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
        options = {option for parameter in parameters if not parameter.hidden for option in parameter.opts}
        first_cells = " ".join(re.findall(r"^\| (.*?) \|", sections[name], re.M))
        documented = set(re.findall(r"`(-[\w-]+)", first_cells)) - {"-np"}  # one of mpirun's options
        assert documented == options
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert set(re.findall(r"`(SHOAL_\w+)", text)) == set(re.findall(r'"(SHOAL_\w+)"', source))


def test_each_command_of_the_tutorial_prints_what_the_page_shows(tmp_path):
    text = (ROOT / "docs/tutorial.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"^```python\n(.*?)^```", text, re.M | re.S)[1])
    steps = re.findall(r"^```sh\n(.*?)^```\s+^```text\n(.*?)^```", text, re.M | re.S)
    assert len(steps) == 5
    for commands, expected_output in steps:
        for command in commands.splitlines():
            arguments = [sys.executable, "-m", *shlex.split(command)]
            result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        # Only the last command's output is shown. Its process IDs, mantissas and percentages vary between runs.
        escaped_line = re.escape(expected_output.splitlines()[0])
        pattern = re.sub(r"\d{4,}(?=\\\)|e)|\d+(?=%)", r"\\d+", escaped_line)
        assert re.search(pattern, result.stdout + result.stderr)


def test_the_docstring_of_each_public_function_names_its_parameters():
    functions = [getattr(shoal, name) for name in shoal.__all__] + [shoal.torch.empty]
    functions += [method for name, method in inspect.getmembers(shoal.Group, callable) if not name.startswith("_")]
    for function in functions:
        parameters = set() if inspect.isclass(function) else inspect.signature(function).parameters.keys() - {"self"}
        assert function.__doc__, function
        assert parameters <= set(re.findall(r"\w+", function.__doc__)), function
