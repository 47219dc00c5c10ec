"""What tests cost, when some of them share a fee."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bed_envs.core.layout import MAX_MAGNITUDE
from bed_envs.core.state import Batch
from bed_envs.data.tables import listed, plain
from bed_envs.support.errors import BedError, check_number, unknown

Fees = Sequence[tuple[float, Sequence[str]]]  # each fee, and the tests of which the first to be run pays it


@dataclass(frozen=True)
class Tariff(Batch):
    """The costs of N tests, and F fees."""

    own: Tensor  # (N,)
    fees: Tensor  # (F,)
    sharers: Tensor  # (F, N), 1 for a test that shares the fee

    @staticmethod
    def named(costs: Mapping[str, float], fees: Fees) -> list[str]:
        """The tests that a user's `costs` and `fees` name. It refuses those of another form."""
        if not isinstance(costs, Mapping):
            raise BedError(f'costs gives columns their prices, as in {{"TSH": 22.78}}, not {costs!r}.')
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in listed(fees)):
            raise BedError(f'fees lists each fee with its tests, as in [(2.10, ["chol", "fbs"])], not {fees!r}.')
        return [*costs, *(name for _, names in fees for name in listed(names))]

    @classmethod
    def checked(cls, tests: Sequence[str], costs: Mapping[str, float], fees: Fees) -> "Tariff":
        """The tariff of `tests`, of which each costs 1 unless `costs` names it."""
        place = {plain(name): row for row, name in enumerate(tests)}
        for name in cls.named(costs, fees):
            if plain(name) not in place:
                raise BedError(f"A price is given for a column that is no test. {unknown('test', name, tests)}")
        tariff = cls(torch.ones(len(tests)), torch.zeros(len(fees)), torch.zeros(len(fees), len(tests)))
        for name, cost in costs.items():
            tariff.own[place[plain(name)]] = check_number(f"The cost of {name!r}", cost, 0, MAX_MAGNITUDE)
        for index, (fee, names) in enumerate(fees):
            tariff.fees[index] = check_number(f"The fee of {names}", fee, 0, MAX_MAGNITUDE)
            tariff.sharers[index, [place[plain(name)] for name in listed(names)]] = 1
        if len(tariff.free()) == len(tests):
            raise BedError("Every test costs 0, so all are known from the start. Give some a price.")
        return tariff

    def costs_after(self, done: Tensor) -> Tensor:
        """What each test would cost `(..., N)`, once those in `done (..., N)` have been run."""
        unpaid = done.to(self.own.dtype) @ self.sharers.T == 0
        return self.own + (unpaid * self.fees) @ self.sharers

    def total(self, tests: Tensor) -> Tensor:
        """What each set of `tests (..., N)` costs, `(...)`."""
        tests = tests.to(self.own.dtype)
        return tests @ self.own + (tests @ self.sharers.T).sign() @ self.fees

    def free(self) -> list[int]:
        """The tests that cost nothing, even as the first."""
        return (self._as_first() == 0).nonzero()[:, 0].tolist()

    def least(self) -> float:
        """The cost of the cheapest first test that is not free."""
        return float(self._as_first()[self._as_first() > 0].min())

    def _as_first(self) -> Tensor:
        return self.own + self.fees @ self.sharers
