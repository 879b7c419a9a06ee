"""Downloading a model into the Hugging Face cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, errors

from treadle.core.errors import Fault, ProviderError
from treadle.core.logs import log
from treadle.providers.local.chat import ChatFormat
from treadle.providers.local.checkpoint import SMALL_FILES, WEIGHTS, WEIGHTS_INDEX, Checkpoint
from treadle.providers.local.progress import Progress
from treadle.providers.local.source import DEFAULT_MODEL, cached_snapshot

_TIMEOUT_SECONDS = 30


def fetch(hub_id: str, progress: Progress) -> Checkpoint:
    """Uses the network only if a file is missing from the cache."""
    if snapshot := cached_snapshot(hub_id):
        cached = Checkpoint(hub_id, snapshot)
        if not cached.missing_files():
            return cached
    progress.report(f"Looking up {hub_id} on Hugging Face")
    with _explained(hub_id):
        return _download(hub_id, progress)


def fetch_files(hub_id: str, wanted: Sequence[str], one_of: Sequence[str]) -> Path | None:
    """Those that the model has. None, with nothing downloaded, if it has none of `one_of`."""
    with _explained(hub_id):
        offered = _offered(hub_id)
        if not (large := [file for file in one_of if file in offered][:1]):
            return None
        log.info("downloading", model=hub_id)
        for file in (*(file for file in wanted if file in offered), *large):
            _download_file(hub_id, file, lambda _: None)
    return cached_snapshot(hub_id)


@contextmanager
def _explained(hub_id: str) -> Iterator[None]:
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    except (
        httpx2.HTTPError,
        errors.EntryNotFoundError,
        errors.FileMetadataError,
        errors.HFValidationError,
        errors.OfflineModeIsEnabled,
        errors.XetDownloadError,
    ) as error:
        raise _explain(hub_id, error) from error


def _offered(hub_id: str) -> set[str]:
    listing = hub.HfApi().model_info(hub_id, timeout=_TIMEOUT_SECONDS).siblings or []
    return {file.rfilename for file in listing}


def _download(hub_id: str, progress: Progress) -> Checkpoint:
    # One file at a time, because snapshot_download's thread pool would hold up the process's exit.
    offered = _offered(hub_id)
    if not offered >= {"config.json"} or not offered & {WEIGHTS, WEIGHTS_INDEX}:
        raise Checkpoint(hub_id, Path()).unsupported("it has no config.json with safetensors")
    paths = [
        _download_file(hub_id, file, lambda _: None)
        for file in (*SMALL_FILES, WEIGHTS_INDEX)
        if file in offered
    ]
    checkpoint = Checkpoint(hub_id, paths[0].parent)
    checkpoint.config()  # refuse before gigabytes arrive, not after
    ChatFormat(checkpoint)

    sizes = {file: _size(hub_id, file) for file in checkpoint.missing_files()}
    with progress.downloading(hub_id, max(1, sum(sizes.values()))) as arrived:
        earlier = 0
        for file, size in sizes.items():
            _download_file(hub_id, file, arrived, earlier)
            earlier += size
            arrived(earlier)
    return checkpoint


def _size(hub_id: str, file: str) -> int:
    url = hub.hf_hub_url(hub_id, file)
    return hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS).size or 0


def _download_file(
    hub_id: str, file: str, arrived: Callable[[int], None], earlier: int = 0
) -> Path:
    class Counter:
        """As much of a tqdm bar as the hub client uses."""

        def __init__(self, *, total: int | None = None, initial: int = 0, **_: object) -> None:
            self.total, self.n = total, initial

        def update(self, count: int = 1) -> None:
            self.n += count
            arrived(earlier + self.n)

        def __enter__(self) -> Self:
            return self

        def _ignore(self, *_: object, **__: object) -> None:
            pass

        __exit__ = close = refresh = _ignore
        set_postfix_str = set_transfer_postfix_str = update_transfer = _ignore

    counter: Any = Counter
    return Path(hub.hf_hub_download(hub_id, file, tqdm_class=counter))


def _explain(hub_id: str, error: BaseException) -> ProviderError:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return ProviderError(
            Fault.AUTH,
            f"{hub_id} is gated. Accept its terms at https://huggingface.co/{hub_id} "
            "and set HF_TOKEN to a token of that account",
        )
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return ProviderError(
            Fault.SETUP,
            f"{hub_id} is neither a folder in the project nor a model that Hugging Face offers. "
            f"Check the name (for example {DEFAULT_MODEL}), or set HF_TOKEN if it is private",
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return ProviderError(
            Fault.SETUP,
            f"{hub_id} is not on this machine, and HF_HUB_OFFLINE forbids downloading it. "
            "Unset that, or name a folder that holds the model",
        )
    return ProviderError(
        Fault.RATE_LIMIT if status == 429 else Fault.PASSING,
        f"{hub_id} could not be downloaded from Hugging Face "
        f"({f'HTTP {status}' if status else type(error).__name__}). "
        "Check the network and try again, or name a folder that holds the model",
    )
