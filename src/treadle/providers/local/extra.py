"""The optional packages that local models need."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from treadle.core.errors import Fault, ProviderError

_MODULES = (
    "ctranslate2",
    "filelock",
    "huggingface_hub",
    "jinja2",
    "ml_dtypes",
    "numpy",
    "safetensors",
    "tokenizers",
)
_FIX = "Run `pip install '.[local]'` in Treadle's checkout"


def require_extra() -> None:
    """Looks for the packages without importing them."""
    if missing := [name for name in _MODULES if find_spec(name) is None]:
        raise ProviderError(
            Fault.SETUP, f"Local models need the `local` extra ({missing[0]} is missing). {_FIX}"
        )


@contextmanager
def importing_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ProviderError(
            Fault.SETUP, f"The `local` extra is missing, outdated or broken ({error}). {_FIX}"
        ) from error
