"""An Ollama and a llama-server of the tests' own, on loopback, with one small real model.

The model's own chat template knows neither tools nor thinking. Those in chat_templates/ add both,
so that the servers' own parsers run.
"""

import os
import re
import signal
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from postgres_support import free_port, program, running

WEIGHTS = "HuggingFaceTB/SmolLM2-360M-Instruct"
PLAIN, ABLE = "plain", "able"  # in Ollama: with the model's own template, and with ours
TEMPLATES = Path(__file__).with_name("chat_templates")


@dataclass(frozen=True)
class ModelServer:
    url: str
    log_file: Path

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")


@contextmanager
def _serving(command, home, port, ready, **env):
    """With none of the user's settings, keys or proxies."""
    home.mkdir()
    env |= {"HOME": str(home), "TMPDIR": str(home), "PATH": os.defpath}
    with running(command, home / "log", ready, signal.SIGINT, cwd=home, env=env):
        yield ModelServer(f"http://127.0.0.1:{port}", home / "log")


@contextmanager
def ollama_server(home):
    """Has no model yet."""
    port = free_port()
    settings = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with _serving([program("ollama"), "serve"], home, port, "Listening on", **settings) as server:
        assert "Ollama cloud disabled: true" in server.log
        yield server


def import_model(server):
    """Has Ollama convert the weights. Returns its GGUF file, which llama-server can load too."""

    import ollama
    from huggingface_hub import constants, hf_hub_download

    constants.HF_HUB_DISABLE_TELEMETRY = True
    client = ollama.Client(server.url, trust_env=False)
    names = (
        "config.json tokenizer.json tokenizer_config.json special_tokens_map.json model.safetensors"
    )
    files = {name: client.create_blob(hf_hub_download(WEIGHTS, name)) for name in names.split()}
    client.create(PLAIN, files=files, quantize="q8_0")
    client.create(ABLE, from_=PLAIN, template=(TEMPLATES / "ollama.tmpl").read_text())
    return Path(re.search(r"^FROM (.+)$", client.show(PLAIN).modelfile, re.MULTILINE)[1])


def llama_server(home, gguf, window, *flags):
    port = free_port()
    fixed = f"--host 127.0.0.1 --port {port} --ctx-size {window} --offline --no-ui --parallel 1"
    command = [program("llama-server"), "--model", gguf, *fixed.split(), *flags]
    return _serving(command, home, port, "server is listening on")
