import re
import shlex
from pathlib import Path

import typer

from mapper.cli.arguments import spread_lists
from mapper.cli.commands import app

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
MANUAL = "\n".join(page.read_text() for page in PAGES)
COMMANDS = typer.main.get_command(app).commands


def test_every_link_in_the_docs_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}

    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), (page.name, name)
            assert not anchor or anchor in anchors(target), (page.name, name, anchor)


def test_every_page_that_the_code_names_exists():
    named = {name for file in ROOT.glob("mapper/**/*.py") for name in re.findall(r"docs/\w+\.md", file.read_text())}
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]


def test_every_documented_command_line_parses(monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = "".join(re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)).replace(" $TLS", "")
    lines = re.findall(r"^mapper (.*)", blocks, re.MULTILINE)
    assert len(lines) > 25
    for line in lines:
        name, *arguments = spread_lists(shlex.split(line, comments=True))
        COMMANDS[name].make_context(name, arguments)


def test_every_option_is_documented():
    flags = {option.opts[0] for command in COMMANDS.values() for option in command.params} - {"--output"}
    assert not {flag for flag in flags if flag.startswith("-")} - set(re.findall(r"--[\w-]+", MANUAL))
