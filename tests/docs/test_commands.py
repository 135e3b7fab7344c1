"""The manual's commands parse, its links lead somewhere, and its layers are the enforced ones."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from kvgrove.cli import build_app

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def commands():
    for path, text in sorted(PAGES.items()):
        for language, block in BLOCK.findall(text):
            if language == "sh":
                joined = block.replace("\\\n", " ")
                for line in re.findall(r"(?:^|/)kvgrove ([a-z-].*)", joined, re.MULTILINE):
                    yield pytest.param(line, id=f"{path.name}: {line[:40]}")


def parse(line):
    """Read a command's arguments with the real parser, and run nothing."""
    arguments, command = shlex.split(line, comments=True), typer.main.get_command(build_app())
    while arguments and arguments[0] in getattr(command, "commands", ()):
        command = command.commands[arguments.pop(0)]
    return command.make_context("kvgrove", arguments)


@pytest.mark.parametrize("line", list(commands()))
def test_a_command_parses(line, capsys):
    try:
        assert not parse(line).args
    except typer.Exit:
        assert capsys.readouterr().out.startswith("kvgrove "), "Only --version ends at once."


def test_a_wrong_command_does_not_parse():
    with pytest.raises(Exception, match="extra argument"):
        parse("serve Qwen/Qwen3-8B")


def anchors(text):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
            target = (path.parent / file).resolve() if file else path
            if not target.exists() or (anchor and anchor not in anchors(target.read_text("utf-8"))):
                broken.append(f"{path.name}: {file}#{anchor}")

    assert not broken


def test_the_tour_has_the_layers_that_are_enforced():
    tour = PAGES[ROOT / "docs" / "architecture.md"].partition("| Layer |")[2].partition("\n\n")[0]
    contract = re.search(
        r"^layers = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M
    )

    described = [re.findall(r"\w+", cell) for cell in re.findall(r"^\| (`.*?) \|", tour, re.M)]
    enforced = [re.findall(r"\w+", layer) for layer in re.findall(r'"(.*)"', contract[1])]
    assert described == enforced
    assert len(enforced) > 10
