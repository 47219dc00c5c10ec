"""Two panels for Diagnosis-v0 on which the best plan earns nothing until its last test, and weak tests pay at once.

They are tasks of the suite planning-v2, and so never change.
"""

from itertools import product
from typing import Any

import numpy as np

_N_BITS = 4  # of the hidden state, and the number of tests that may be run
_N_TESTS = 19
_SHARP = 0.99  # the accuracy of the best plan's tests
_WEAK = 0.68, 0.61  # the range of the others' accuracies
_BITS = np.array(list(product([False, True], repeat=_N_BITS))).T  # (4, H)


def subtype_panel() -> dict[str, Any]:
    """Three tests name one of eight subtypes, and each subtype has its own assay of the marker that decides."""
    *subtype_bits, marker = _BITS
    subtype = np.arange(len(marker)) // 2
    assays = [_positive_chance(marker, np.where(subtype == own, _SHARP, 0.5)) for own in np.unique(subtype)]
    return _panel(marker, [*(_positive_chance(bit, _SHARP) for bit in subtype_bits), *assays])


def parity_panel() -> dict[str, Any]:
    """Four tests each read a bit, and the bits' parity decides, so no three of them tell anything."""
    return _panel(_BITS.sum(0) % 2 == 1, [_positive_chance(bit, _SHARP) for bit in _BITS])


def _panel(answer: np.ndarray, sharp_tests: list[np.ndarray]) -> dict[str, Any]:
    """Diagnosis-v0's options, given the right treatment `answer (H,)`. Weak tests of it fill the panel."""
    weak_tests = [_positive_chance(answer, each) for each in np.linspace(*_WEAK, _N_TESTS - len(sharp_tests))]
    return {
        "prior": [1 / len(answer)] * len(answer),
        "p_positive": np.round([*weak_tests, *sharp_tests], 3).tolist(),
        "utility": np.eye(2)[answer.astype(int)].tolist(),
        "horizon": _N_BITS,
    }


def _positive_chance(bit: np.ndarray, accuracy: float | np.ndarray) -> np.ndarray:
    """The chance `(H,)` of a positive from a test that reads `bit` rightly with this `accuracy`."""
    return np.where(bit, accuracy, 1 - accuracy)
