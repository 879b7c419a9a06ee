"""Where a model's files are, and where their conversion belongs. Never uses the network."""

import hashlib
import os
import re
from importlib.util import find_spec
from pathlib import Path

import platformdirs
from msgspec import Struct

from treadle.core.errors import Fault, ProviderError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_CONVERTER_VERSION = 1  # raise it when the same files would convert to something else
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class Source(Struct, frozen=True):
    name: str  # as the agent file has it
    folder: Path | None  # None for a model from the hub
    converted: Path  # exists only when complete; its siblings are outdated conversions


def locate(model: str, root: Path) -> Source:
    folder = root / os.path.expanduser(model)  # pathlib's raises on an unknown user
    try:
        if model and folder.is_dir():
            folder = folder.resolve()
            return Source(model, folder, _home(folder.name, str(folder)) / _version(folder))
    except OSError as error:
        raise ProviderError(
            Fault.SETUP, f"The model folder {folder} cannot be read: {error.strerror}"
        ) from error
    if _HUB_ID.fullmatch(model):
        return Source(model, None, _home(model.rpartition("/")[2], model) / _version(None))
    raise ProviderError(
        Fault.SETUP,
        f"There is no model folder at {folder}. Name a folder that holds config.json "
        f"and safetensors weights, or a Hugging Face model such as {DEFAULT_MODEL}",
    )


def models_cache() -> Path:
    return platformdirs.user_cache_path("treadle") / "models"


def cached_snapshot(hub_id: str) -> Path | None:
    """The model's folder in the Hugging Face cache, which may be incomplete."""
    if find_spec("huggingface_hub") is None:
        return None
    # The library's own look-up would import its whole HTTP client.
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "models--" + hub_id.replace("/", "--"))
    try:
        return repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None


def _home(label: str, identity: str) -> Path:
    return models_cache() / f"{label[:80]}-{_digest(identity)}"


def _version(folder: Path | None) -> str:
    stamps = [
        (path.name, (status := path.stat()).st_size, status.st_mtime_ns, status.st_ctime_ns)
        for path in (sorted(folder.iterdir()) if folder else ())
        if path.suffix in (".json", ".jinja", ".safetensors")
    ]
    return _digest((_CONVERTER_VERSION, stamps))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
