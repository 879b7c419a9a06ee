"""From files as people save them to passages, and the keys of `knowledge`."""

import pytest
from backend_support import compiler_for, survey
from hypothesis import given
from hypothesis import strategies as st
from knowledge_support import RETURNS
from support import agent_file
from test_documents import pdf

from treadle.core.errors import TreadleError
from treadle.knowledge.documents.chunking import Cutter
from treadle.knowledge.documents.globs import Globs
from treadle.knowledge.documents.reading import content_of
from treadle.spec.problems import SpecError
from treadle.tools.documents.process import Parsers


def read(kind, data, size=1000):
    data = data.encode() if isinstance(data, str) else data
    return content_of(kind, data, Cutter(size, size // 10), Parsers())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("ending", ["\r\n", "\r"])
async def test_encodings_and_line_endings_change_nothing(encoding, ending):
    text = RETURNS + "Café: 5 €.\n"
    plain = await read("markdown", text)

    saved = await read("markdown", text.replace("\n", ending).encode(encoding))

    assert (saved.chunks, saved.metadata) == (plain.chunks, plain.metadata)
    assert ("Windows-1252 was assumed" in saved.note) == (encoding == "cp1252")


async def test_markdown_is_cut_at_real_headings_only():
    text = (
        "---\nNo keys here\n\n---\nTop\n===\n```\n# code\n```\n### Deep\nA.\n## Bare\n## Last\nB."
    )

    content = await read("markdown", text)

    places = ["", "Top", "Top > Deep", "Top > Bare", "Top > Last"]
    assert [chunk.place for chunk in content.chunks] == places and content.metadata == {}
    assert "# code" in content.chunks[1].text


async def test_every_row_keeps_its_header_and_its_number():
    rows = "".join(f"{n},Item number {n}\n" for n in range(1, 10))

    content = await read("csv", f"id,name\n{rows}", size=100)

    assert [chunk.place for chunk in content.chunks] == ["rows 1-3", "rows 4-6", "rows 7-9"]
    assert content.chunks[2].text.startswith("id: 7; name: Item number 7\n")


@pytest.mark.parametrize(
    ("kind", "data", "expected"),
    [
        ("text", b"PK\3\4\1\2\3\4" * 9, "it is binary"),
        ("text", "Größe\nüber\nalles ä".encode() + b"\xff", ":3: the byte 0xff"),
        ("markdown", "---\na: 1\na: 2\n---\n", ":3: "),
        ("csv", 'a,b\n1,"open\n2,3\n', "line 2 is never closed"),
        ("pdf", pdf(""), "may be a scan"),
    ],
    ids=["binary", "damaged", "front matter", "quote", "scan"],
)
async def test_a_broken_file_is_explained(kind, data, expected):
    with pytest.raises(SpecError, match=expected):
        await read(kind, data)


@given(st.text("ab .\n。", max_size=600), st.integers(0, 50))
def test_passages_are_bounded_and_lose_nothing(text, overlap):
    pieces = [chunk.text for chunk in Cutter(100, overlap).text(text)]
    joined, letters = "".join("".join(pieces).split()), "".join(text.split())

    assert all(0 < len(piece) <= 100 and piece in text for piece in pieces)
    rest = iter(joined)
    assert all(letter in rest for letter in letters) and (overlap or joined == letters)


@pytest.mark.parametrize(
    ("glob", "matched"),
    [
        ("*.md", "a.md old/b.MD x/old/c.md"),
        ("**/*.md", "a.md old/b.MD x/old/c.md"),
        ("old", "old/b.MD x/old/c.md"),
        ("./old/", "old/b.MD"),
        ("old/**", "old/b.MD"),
        ("x\\**\\c.md", "x/old/c.md"),
    ],
)
def test_globs(glob, matched):
    paths = ["a.md", "bold.txt", "old/b.MD", "x/old/c.md"]
    assert list(filter(Globs([glob]).match, paths)) == matched.split()


@pytest.mark.parametrize(
    ("knowledge", "expected"),
    [
        ({"limit": 3}, '"knowledge.folders" is missing'),
        ([], "needs at least one folder"),
        ({"folders": [{"path": "d", "exlude": ["x"]}]}, 'Did you mean "exclude"'),
        ({"folders": ["d"], "overlap_characters": 600}, "more than half"),
        ({"folders": ["d"], "index": "lance"}, 'Did you mean "lancedb"'),
        ([".treadle"], "private to the server"),
    ],
)
def test_wrong_keys_are_explained(tmp_path, knowledge, expected):
    assert expected in str(survey(tmp_path, agent_file(knowledge=knowledge)).rejections)


def test_an_agent_that_is_sent_names_only_folders_of_the_project(tmp_path):
    compiler, look = compiler_for(tmp_path)
    with pytest.raises(TreadleError, match="only name a folder of the project"):
        compiler.plan({"a.yaml": agent_file(knowledge=["../other"]).encode()}, look).require_built()
