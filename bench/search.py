"""Searching documents: how often the right passage is found, and how long a search takes."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import mean, median, quantiles

import numpy as np
import yaml

from bench.harness import machine
from bench.harness.filler import VOCABULARY, WORDS_A_PASSAGE, Filler
from bench.harness.table import Table, verdict
from treadle.app import running
from treadle.core.words import STOP_WORDS
from treadle.knowledge.documents.faculty import DocumentFaculty
from treadle.knowledge.documents.shelf import Filter, Shelf
from treadle.runtime.engine import Engine
from treadle.spec.settings import load_settings

SIZES = (10_000, 100_000)
PASSAGES_A_FILE = 20
SEARCHES = 100
TARGET_MS = 50
MODES = ("keyword", "vector", "hybrid")

_SET = yaml.safe_load((Path(__file__).parent / "data" / "search.yaml").read_text())
_QUERIES = [query for kind in _SET["queries"].values() for query in kind]
_AGENT = """
apiVersion: loom/v1
kind: Agent
metadata: {name: reader}
spec:
  system_prompt: Search.
  knowledge: {folders: [docs], passage_characters: 1500, overlap_characters: 0}
"""


async def run() -> str:
    machine.unpin(os.getpid())  # as another benchmark may have left it
    with machine.scratch_folder() as folder:
        async with _serving(folder) as (engine, shelf):
            for name, text in _SET["passages"].items():
                (folder / "docs" / f"{name}.txt").write_text(text)
            await _indexed(shelf)
            recall = await _recall(shelf)
            real = await engine.knowledge.search.embed(list(_SET["passages"].values()))
    words = " ".join([*_SET["passages"].values(), *_QUERIES]).lower().split()
    with machine.scratch_folder() as folder:
        async with _serving(folder) as (engine, shelf):
            filler = Filler([word for word in words if word.isalpha()], real)
            return f"{recall}\n\n{await _speed(engine, shelf, folder / 'docs', filler)}"


@asynccontextmanager
async def _serving(folder: Path) -> AsyncIterator[tuple[Engine, Shelf]]:
    """A server without listeners, in this process. Its chat model is never called."""
    for name in ("agents", "docs"):
        (folder / name).mkdir()
    (folder / "agents" / "reader.yaml").write_text(_AGENT)
    (folder / "treadle.yaml").write_text("embedding: {provider: local, timeout_seconds: 60}\n")
    environ = {
        "TREADLE_DB_KEY": secrets.token_hex(32),
        "TREADLE_LLM_PROVIDER": "openai",
        "OPENAI_BASE_URL": "http://127.0.0.1:1/v1",
    }
    async with running(load_settings(folder, data=folder / "data", environ=environ)) as engine:
        yield engine, DocumentFaculty.among(engine.visits.visit("bench", "reader").faculties).shelf


async def _indexed(shelf: Shelf) -> int:
    shelf.look_again(force=False)
    while not (progress := await shelf.progress()).is_done:
        if obstacles := shelf.obstacles():
            raise SystemExit(" ".join(obstacles))
        await asyncio.sleep(0.5)
    return progress.passages


async def _recall(shelf: Shelf) -> Table:
    async def is_found(query: str, name: str, mode: str) -> bool:
        found = await shelf.find(query, None, Filter(), 5, mode=mode)
        return f"docs/{name}.txt" in [each.entry.path for each in found]

    hits = {
        kind: [[await is_found(*each, mode) for mode in MODES] for each in queries.items()]
        for kind, queries in _SET["queries"].items()
    }
    hits["all"] = [each for some in hits.values() for each in some]
    return Table(
        "Recall@5",
        ("Queries", "Count", *map(str.capitalize, MODES)),
        [
            (kind, str(len(some)), *(f"{mean(column):.2f}" for column in zip(*some, strict=True)))
            for kind, some in hits.items()
        ],
        [
            f"The model-labelled set in bench/data/search.yaml: {len(_SET['passages'])} passages, "
            "and one right passage a query. The embedding model is all-MiniLM-L6-v2.",
            "The paraphrases were written to avoid their passages' words.",
        ],
    )


async def _speed(engine: Engine, shelf: Shelf, docs: Path, filler: Filler) -> Table:
    embedder, made, rows = engine.knowledge.search.embedder, [], []
    real_embed = embedder.embed

    async def embed(texts: list[str], *, are_queries: bool = False) -> list[bytes]:
        if are_queries:
            return await real_embed(texts, are_queries=True)
        made.append(filler.vectors(len(texts)))
        return [vector.tobytes() for vector in made[-1]]

    embedder.embed = embed
    asked = await real_embed(_QUERIES, are_queries=True)
    for size in SIZES:
        for number in range(len(os.listdir(docs)), size // PASSAGES_A_FILE):
            sections = (f"# {filler.text(3)}\n{filler.text()}\n" for _ in range(PASSAGES_A_FILE))
            (docs / f"{number}.md").write_text("".join(sections))
        assert await _indexed(shelf) == size
        exact = await _share_exact(shelf, np.concatenate(made), asked)
        kinds = {
            "6 words": lambda: filler.text(6, skip=len(STOP_WORDS)),
            "6 very common words": lambda: filler.commonest(6),
        }
        for kind, query in kinds.items():
            times = [await _time(engine, shelf, query()) for _ in range(SEARCHES)]
            p95 = quantiles(times, n=20)[-1]
            figures = f"{median(times):.1f}", f"{p95:.1f}", verdict(p95 < TARGET_MS)
            rows.append((f"{size:,}", kind, *figures, f"{exact:.3f}"))
    return Table(
        "Search time",
        ("Passages", "Query", "Median ms", "p95 ms", f"p95 under {TARGET_MS} ms", "Exact top 5"),
        rows,
        [
            f"{SEARCHES} hybrid searches a row in the encrypted store, each with the embedding of "
            "a new query by the real model, and after a write that empties the page cache. They "
            "run in this process, on all cores, and without gRPC.",
            f"A passage is {WORDS_A_PASSAGE} words drawn by Zipf's law from {VOCABULARY:,}, of "
            f"which the {len(STOP_WORDS)} commonest are stop words. A query's words are drawn "
            "likewise from the others, or from the commonest twenty of those.",
            "The passages' vectors are made up: blends of three real ones, with noise.",
            f"Exact top 5: for the {len(_QUERIES)} queries of the labelled set, the share of the "
            "five nearest vectors that the search by signs, then vectors, finds.",
        ],
    )


async def _time(engine: Engine, shelf: Shelf, query: str) -> float:
    await engine.database.probe()  # a commit
    began = time.perf_counter()
    found = await shelf.find(query, None, Filter())
    milliseconds = 1000 * (time.perf_counter() - began)
    assert len(found) == 5 and not shelf.obstacles()
    return milliseconds


async def _share_exact(shelf: Shelf, vectors: np.ndarray, asked: list[bytes]) -> float:
    holder = (await shelf.opened())[0].holder
    among, shares = holder.among(holder.scope(holder.sizes.keys())), []
    for query in asked:
        fifth = float(np.sort(vectors @ np.frombuffer(query, "<f4"))[-5])
        shares += [cosine >= fifth - 1e-5 for _, cosine in await among.by_vector(query, 5)]
    return mean(shares)
