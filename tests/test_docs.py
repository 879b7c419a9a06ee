"""The examples of the manual. A block with a title is a file of that page's project."""

import asyncio
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, agent_file

from treadle.spec.settings import load_settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PROGRAMS = ("treadle ", "grpcurl ", "python ")
BLOCK = re.compile(r'^```(\w+)(?: title="(.+)")?\n((?s:.*?))^```$', re.MULTILINE)


def examples(page):
    blocks = BLOCK.findall(page.read_text())
    files = {title: text for _, title, text in blocks if title}
    commands = [line for kind, _, text in blocks if kind == "sh" for line in text.splitlines()]
    return files, [line for line in commands if line.startswith(PROGRAMS)]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.parent == ROOT else pytest.mark.slow)
        for page in PAGES
        if any(examples(page))
    ],
)
async def test_the_examples_work(page, serve, model):
    files, commands = examples(page)
    has_agent = any(path.startswith("agents/") for path in files)
    server = await serve(files if has_agent else files | {"agents/a.yaml": agent_file()})
    model.otherwise = "A scripted answer."
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = server.env | {"TREADLE_SERVER": server.address, "PATH": path}
    checks = [f"pytest -q -p no:cacheprovider {name}" for name in files if name.startswith("test_")]
    # Only a machine with the `local` extra can check that page without a warning.
    strict = "" if "provider: local" in "".join(files.values()) else "--strict"

    for name, text in files.items():
        if text.startswith("server:"):  # a page may show several
            assert not load_settings(server.root, None, server.root / name).warnings, name

    for command in (f"treadle validate {strict} .", *commands, *checks):
        if shutil.which(command.split()[0], path=path):
            process = await asyncio.create_subprocess_shell(
                command.replace("127.0.0.1:60051", server.address),
                cwd=server.root,
                env=env,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
            )
            output, _ = await process.communicate()
            assert process.returncode == 0, f"{command}\n{output.decode()}"
        else:
            assert command.startswith("grpcurl ") and not os.environ.get("CI")


def anchors(page):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_every_file_example_has_a_name(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / (target or page.name)
        assert file.exists() and (not anchor or anchor in anchors(file)), (target, anchor)
    assert [
        kind for kind, title, _ in BLOCK.findall(text) if kind in ("yaml", "python") and not title
    ] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {index.parent / each for each in re.findall(r"\]\((.+?)\)", index.read_text())}
    assert listed == set(PAGES[1:]) - {index}


def test_the_reference_is_current():
    for name, page in runpy.run_path(str(ROOT / "docs" / "generate.py"))["PAGES"].items():
        assert (ROOT / "docs" / "reference" / name).read_text() == page(), "run: make docs"
