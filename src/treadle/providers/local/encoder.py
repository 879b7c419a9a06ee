"""A sentence encoder in ONNX form, as sentence-transformers exports one. All here blocks."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer, Truncation

from treadle.core.errors import Fault, ProviderError
from treadle.providers.local.source import cached_snapshot, locate

_GRAPHS = ("onnx/model.onnx", "model.onnx")
_TOKENIZER, _POOLING, _LENGTH = (
    "tokenizer.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
)
_USUAL_TOKENS = 256
_AT_ONCE = 8  # texts of about one length, so that little is padding


def folder_of(model: str, root: Path) -> Path:
    """Uses the network only if the model is not on this machine."""
    folder = locate(model, root).folder
    if folder is None and not ((folder := cached_snapshot(model)) and _graph_in(folder)):
        from treadle.providers.local.hub import fetch_files

        folder = fetch_files(model, (_POOLING, _LENGTH, _TOKENIZER), _GRAPHS)
    if not (folder and _graph_in(folder)):
        problem = f"{model} has no {_GRAPHS[0]} with a {_TOKENIZER}. Name a model that does"
        raise ProviderError(Fault.SETUP, problem)
    return folder


class Encoder:
    def __init__(self, folder: Path) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = max((os.cpu_count() or 2) - 1, 1)  # one is the server's
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(
            str(_graph_in(folder)), options, providers=["CPUExecutionProvider"]
        )
        tokenizer = Tokenizer.from_file(str(folder / _TOKENIZER))
        longest = _keys(folder / _LENGTH).get("max_seq_length") or _USUAL_TOKENS
        tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=longest)
        self._tokenizer = tokenizer.compile()
        self._takes_first = bool(_keys(folder / _POOLING).get("pooling_mode_cls_token"))

    def encode(self, texts: Sequence[str]) -> list[list[float]]:
        ids = [list(self._tokenizer.encode(text).ids) for text in texts]
        order = sorted(range(len(ids)), key=lambda at: len(ids[at]))
        vectors: dict[int, list[float]] = {}
        for start in range(0, len(order), _AT_ONCE):
            chosen = order[start : start + _AT_ONCE]
            vectors.update(zip(chosen, self._pooled([ids[at] for at in chosen]), strict=True))
        return [vectors[at] for at in range(len(ids))]

    def _pooled(self, rows: list[list[int]]) -> Any:
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        mask = np.zeros_like(ids)
        for at, row in enumerate(rows):
            ids[at, : len(row)], mask[at, : len(row)] = row, 1
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        inputs = {each.name: given[each.name] for each in self._session.get_inputs()}
        states = self._session.run(None, inputs)[0]
        if states.ndim == 3:  # a vector for each token; their sum points as their mean does
            states = states[:, 0] if self._takes_first else (states * mask[:, :, None]).sum(axis=1)
        return states.tolist()


def _graph_in(folder: Path) -> Path | None:
    found = (folder / name for name in _GRAPHS if (folder / name).is_file())
    return next(found, None) if (folder / _TOKENIZER).is_file() else None


def _keys(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}
