"""treadle sessions export --format ipynb."""

import asyncio

import nbformat
import pytest
from cli_support import client_of
from support import one_agent, weave
from workspace_support import upload

from treadle.testing import call

pytestmark = pytest.mark.slow
TOOLS = {"builtin": ["run_python", "shell_execute", "file_write", "workspace"]}
FILES = {
    **one_agent(tools=TOOLS, config={"allow_code_execution": True}),
    "treadle.yaml": "tools: {shell_execute: {allow_unsandboxed: true}}",
}


def python(code, **more):
    return call("run_python", {"code": code, **more})


async def export(server, path):
    await client_of(server)("sessions", "export", "s", "-o", str(path))
    notebook = nbformat.read(path, as_version=nbformat.NO_CONVERT)
    nbformat.validate(notebook)
    return notebook


def outputs(notebook):
    """Of each call: what it printed up to its exit code, and how many figures it made."""
    return [
        (
            "".join(each.get("text", "") for each in cell.outputs).partition("[Saved")[0].strip(),
            sum("image/png" in each.get("data", ()) for each in cell.outputs),
        )
        for cell in notebook.cells
        if cell.source.startswith("%%")
    ]


async def test_a_notebook_tells_the_session_in_order(serve, model, tmp_path):
    server = await serve(FILES)
    await upload(server, "private.txt", b"unrelated")
    model.will(python("6 * 7"), python("print(1)", nonsense=1), call("run_python", "{"), "42.")
    await weave(server, "What is it?", session_id="s")

    notebook = await export(server, tmp_path / "s.ipynb")

    _, _, question, ran, refused, answer = notebook.cells
    assert question.source.endswith("What is it?") and answer.source.endswith("42.")
    assert ran.source == "%%run_python\n6 * 7" and outputs(notebook) == [("42\n[Exit code 0]", 0)]
    assert refused.cell_type == "markdown" and "print(1)" in refused.source
    assert "private.txt" not in str(notebook)


async def test_it_runs_from_top_to_bottom_and_prints_the_same(serve, model, tmp_path):
    from nbclient import NotebookClient

    server = await serve(FILES)
    await upload(server, "data.csv", b"1\n2\n")
    shell = {"command": "echo $WORD {x}; cat ../sum; exit 3", "env": {"WORD": "{hi} $x"}}
    model.will(
        call("file_write", {"path": "lib/k.py", "content": "K = 10\n"}),
        python("from lib.k import K\nx = K + sum(map(int, open('data.csv')))\nx"),
        call("file_write", {"path": "lib/k.py", "content": "K = 20\n", "mode": "append"}),
        python("from lib.k import K\nprint(K, file=open('sum', 'w'), flush=True)\nx"),
        python("open('sum', 'w').write('lost')\nwhile True: pass", timeout_seconds=1),
        python("def broken(:"),
        call("shell_execute", {**shell, "working_dir": "lib"}),
        call("workspace", {"action": "delete", "filename": "sum"}),
        python("import os, sys\nprint(os.path.exists('sum'))\nos.chdir('lib')\nsys.exit(0)"),
        python("import matplotlib.pyplot as plt\n_ = plt.plot([1, 2])"),
        "Done.",
    )
    await weave(server, "Work it out.", session_id="s")
    notebook = await export(server, tmp_path / "s.ipynb")
    recorded = outputs(notebook)

    # The kernel is reached through socket files, and opens no port.
    runner = NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}})
    runner.km = runner.create_kernel_manager()
    runner.km.transport, runner.km.ip = "ipc", str(tmp_path / "k")
    await asyncio.to_thread(runner.execute, cleanup_kc=True)

    assert outputs(notebook) == recorded and len(recorded) == 6
    assert recorded[0] == ("13\n[Exit code 0]", 0) and "NameError" in recorded[1][0]
    assert recorded[3:] == [
        ("{hi} $x {x}\n20\n[Exit code 3]", 0),
        ("False\n[Exit code 0]", 0),
        ("[Exit code 0]", 1),
    ]
