"""Made-up passages and vectors, as embedding 100,000 real ones takes too long."""

from collections.abc import Sequence

import numpy as np

from treadle.core.words import STOP_WORDS

WORDS_A_PASSAGE = 150
VOCABULARY = 50_000
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprtvz" for vowel in "aiou"]


class Filler:
    def __init__(self, real_words: Sequence[str], real_vectors: Sequence[bytes]) -> None:
        """As in English, the stop words are the commonest. The rest follow in a random order."""
        self._chance = chance = np.random.default_rng(0)
        made_up = {"".join(each) for each in chance.choice(_SYLLABLES, (2 * VOCABULARY, 4))}
        others = [*sorted({*real_words} - STOP_WORDS), *sorted(made_up)]
        others = chance.permutation(others[: VOCABULARY - len(STOP_WORDS)])
        self._words = np.array([*sorted(STOP_WORDS), *others], dtype=object)
        weights = 1 / np.arange(1, VOCABULARY + 1)
        self._shares = np.cumsum(weights / weights.sum())
        self._real = np.frombuffer(b"".join(real_vectors), "<f4").reshape(len(real_vectors), -1)

    def text(self, words: int = WORDS_A_PASSAGE, *, skip: int = 0) -> str:
        """By Zipf's law, without the `skip` commonest words."""
        draws = self._chance.uniform(self._shares[skip - 1] if skip else 0, self._shares[-1], words)
        return " ".join(self._words[np.searchsorted(self._shares, draws)])

    def commonest(self, words: int) -> str:
        """Some of the twenty commonest words that are no stop words."""
        return " ".join(self._chance.choice(self._words[len(STOP_WORDS) :][:20], words, False))

    def vectors(self, count: int) -> np.ndarray:
        """Each is a random blend of three real ones, with noise half as long."""
        chance = self._chance
        picked = self._real[chance.integers(len(self._real), size=(count, 3))]
        blends = _unit((picked * chance.dirichlet([1, 1, 1], count)[:, :, None]).sum(axis=1))
        return _unit(blends + 0.5 * _unit(chance.normal(size=blends.shape))).astype("<f4")


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
