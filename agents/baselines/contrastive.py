"""Policies that maximise the sPCE bound on information: a fixed plan, and DAD (Foster et al. 2021)."""

import math
import time
from abc import abstractmethod
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from bed_agents.baselines.standardisation import Standardiser, result_origin
from bed_agents.baselines.static_pool import greedy_plan
from bed_agents.core.agent import Agent, Unsupported
from bed_agents.core.needs import BOX, IMAGINES, LIKE_SUBJECTS, MODEL
from bed_agents.planning.boxes import nearest_allowed
from bed_envs.core.draws import take_points
from bed_envs.core.fingerprint import changed, fingerprint
from bed_envs.core.mechanistic.model import chunk_size
from bed_envs.core.mechanistic.task import Mechanistic
from bed_envs.core.state import State
from bed_envs.support.densities import dtype_of
from bed_envs.support.distributions import log_prob_of_jumps, seeded
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.files import PathLike, from_json, to_json, write_atomically
from bed_envs.support.seeding import stream, uniform

KIND, VERSION = "bed-envs contrastive policy", 1
SHIPPED = Path(__file__).parent.parent / "weights" / "contrastive"
DEFAULT_STEPS = 300
_FIRST_DESIGNS = 64  # random designs, from which the plan that training starts with is picked
_GRADIENT_DRAWS = 16  # contrastive draws through which the gradient runs
_NOT_LEARNED = ("payoffs", "costs", "harm", "allowed designs")  # the parts of a task that training never meets


class Contrastive(Agent):
    """A policy that is trained by gradient ascent on sPCE (TNDP's Eq. 2), whatever the task's decision is.

    It loads `path`, which must be for the same prior and likelihood, or else the shipped policy for this task and
    horizon. If there is none, or `steps` is given, it trains when it is made: `steps` updates, each on `batch` episodes
    against `contrastive` draws of the prior.

    Attributes:
        card: the task, and the steps and CPU seconds of training.
    """

    needs = (MODEL, BOX, IMAGINES, LIKE_SUBJECTS)
    name: str
    learning_rate: float

    def __init__(
        self,
        task: Mechanistic,
        steps: int | None = None,
        batch: int = 64,
        contrastive: int = 512,
        path: PathLike | None = None,
    ) -> None:
        self.task = task
        self.card: dict[str, Any] = {"agent": self.name, "env_id": task.env_id, "horizon": task.layout.horizon}
        shipped = SHIPPED / f"{self.name}-{task.env_id}-{task.layout.horizon}.safetensors"
        if path is not None and steps is not None:
            raise BedError("Give either path, to load a policy, or steps, to train one.")
        loads = path is not None or (steps is None and shipped.exists())
        started = time.process_time()
        horizon = task.layout.horizon
        designs = task.random_designs(max(horizon, _FIRST_DESIGNS), stream(0, "plan"))
        plan = designs[:horizon] if loads else designs[greedy_plan(task.model, designs, horizon, True).argmax(1)]
        with seeded(0, designs.device), designs.device:
            self.network = self.build(plan)
        if loads:
            self._load(Path(path or shipped))
        else:
            self.card["origin"] = result_origin(task)
            self._learn(check_int("steps", DEFAULT_STEPS if steps is None else steps, 0), batch, contrastive)
            self.card |= {"batch": batch, "contrastive": contrastive, "seconds": time.process_time() - started}

    @abstractmethod
    def build(self, plan: Tensor) -> Any:
        """A network near `plan (T, D)`. It can `encode` a result, and maps their sum and the step to a design."""

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The next points `(B, D)`."""
        network = self.network.to(state.history_x.device)
        y = self._centred(state.exact_history()[1])
        summary = (network.encode(state.history_x, y) * state.history_mask[..., None]).sum(1)
        return nearest_allowed(self.task, state, network(summary, state.history_mask.sum(1)))

    def _centred(self, y: Tensor) -> Tensor:
        """Results less their origin, in float32. The origin of an older file is 0."""
        return (y - y.new_tensor(self.card.get("origin", 0.0))).float()

    @torch.enable_grad()
    def _learn(self, steps: int, batch: int, contrastive: int) -> None:
        """Take `steps` updates of Adam, at a rate that falls along a cosine."""
        check_int("batch", batch, 2, 10_000)
        check_int("contrastive", contrastive, 1, 100_000)
        optimizer = torch.optim.Adam(self.network.parameters(), betas=(0.9, 0.99))
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = self.learning_rate * (1 + math.cos(math.pi * step / steps)) / 2
            optimizer.zero_grad()
            objective = self._surrogate_objective(batch, contrastive, stream(0, "training", step))
            if not objective.requires_grad:
                raise Unsupported(f"{self.name} follows the likelihood's gradient, which NumPy code lacks. Use `eig`.")
            (-objective).backward()
            if nn.utils.clip_grad_norm_(self.network.parameters(), 1.0).isfinite():
                optimizer.step()
        self.card["steps"] = steps

    def save(self, path: PathLike) -> None:
        """Write the weights, with their card, as one safetensors file."""
        weights = {name: value.cpu() for name, value in self.network.state_dict().items()}
        card = self.card | {"fingerprint": fingerprint(self.task)}
        write_atomically(path, safetensors.torch.save(weights, {"card": to_json(KIND, VERSION, card)}))

    def _load(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                card = from_json(file.metadata()["card"].encode(), KIND, VERSION, path)
            for name, value in self.card.items():
                if card[name] != value:
                    raise Unsupported(f"{path} was made for {name}={card[name]}, not {value}.")
            has_fingerprint = "fingerprint" in card  # files of 0.3.0 and before have none
            if has_fingerprint and (part := changed(card["fingerprint"], self.task, ignore=_NOT_LEARNED)):
                raise Unsupported(f"The model has changed in its {part} since {path} was made. Train a new policy.")
            self.network.load_state_dict(safetensors.torch.load_file(path))
        except (OSError, SafetensorError, KeyError, TypeError, RuntimeError) as error:
            raise BedError(f"{path} is missing, damaged or not a saved {self.name} policy ({error!r:.200}).") from error
        self.card = card

    def _surrogate_objective(self, batch: int, contrastive: int, rng: torch.Generator) -> Tensor:
        """A number whose gradient estimates sPCE's: by reparametrised results, and by the score function for jumps.

        The gradient of ln sum exp(l_j) is the mean of those of the l_j under their softmax, so a few draws suffice.
        """
        model = self.task.model
        true = model.prior.sample(batch, rng)[:, None]
        pool = model.prior.sample(contrastive, rng)[None]
        x, y = self._simulate(true, rng)
        outcomes = model.outcomes(true, x)
        true_log_likelihood = model.log_prob(outcomes, y[:, :, None]).sum(1)
        with torch.no_grad():
            size = chunk_size(contrastive * y[0].numel(), y.device)
            parts = zip(x.split(size), y.split(size), strict=True)
            pool_log_likelihood = torch.cat([model.log_likelihood(pool, *part) for part in parts]).clamp_min(-1e30)
            bound = true_log_likelihood[:, 0] - torch.cat([true_log_likelihood, pool_log_likelihood], 1).logsumexp(1)
            levels = (torch.arange(_GRADIENT_DRAWS, device=y.device) + uniform(rng, batch, 1)) / _GRADIENT_DRAWS
            rows = torch.searchsorted(pool_log_likelihood.softmax(1).cumsum(1), levels).clamp_max(contrastive - 1)
        drawn_log_likelihood = model.log_likelihood(take_points(pool.expand(batch, -1, -1), rows), x, y).mean(1)
        pathwise = (1 - bound.exp()) * (true_log_likelihood[:, 0] - drawn_log_likelihood)
        score = log_prob_of_jumps(outcomes, y[:, :, None].detach()).sum((1, 2))
        return (pathwise + (bound - bound.mean()) * score).mean()

    def _simulate(self, true: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Designs `(B, T, D)` and results `(B, T, ...)`, with their gradients."""
        summary = true.new_zeros(len(true), self.network.summary_width)
        xs, ys = [], []
        with seeded(rng, true.device):
            for step in range(self.task.layout.horizon):
                x = self.network(summary, torch.full((len(true),), step, device=true.device))
                outcomes = self.task.model.outcomes(true, x[:, None])
                y = (outcomes.rsample() if outcomes.has_rsample else outcomes.sample()).to(dtype_of(outcomes))[:, 0, 0]
                summary = summary + self.network.encode(x, self._centred(y))
                xs.append(x)
                ys.append(y)
        return torch.stack(xs, 1), torch.stack(ys, 1)


class _FixedDesigns(nn.Module):
    """One learned design for each step, whatever the results."""

    summary_width = 0

    def __init__(self, designs: Tensor) -> None:
        super().__init__()
        # A sine keeps the designs in the box, and can reach its faces.
        self.angles = nn.Parameter(designs.clamp(-0.999, 0.999).asin())

    def encode(self, x: Tensor, y: Tensor) -> Tensor:
        return x[..., :0]

    def forward(self, summary: Tensor, step: Tensor) -> Tensor:
        return self.angles[step.clamp_max(len(self.angles) - 1)].sin()


class _DeepSet(nn.Module):
    """DAD's network: an encoder of each design and result, and an emitter that reads their sum."""

    summary_width = 32

    def __init__(self, task: Mechanistic, plan: Tensor) -> None:
        super().__init__()
        dim, self.horizon = task.layout.design_dim, task.layout.horizon
        numbers = math.prod(task.layout.result_shape)
        self.scales = Standardiser(dim, numbers)
        self.scales.fit(task)
        self.encoder = nn.Sequential(nn.Linear(dim + 2 * numbers, 128), nn.ReLU(), nn.Linear(128, self.summary_width))
        self.emitter = nn.Sequential(nn.Linear(self.summary_width, 64), nn.ReLU(), nn.Linear(64, dim))
        self.plan = nn.Parameter(self.scales.designs(plan.clamp(-0.999, 0.999).asin()))

    def encode(self, x: Tensor, y: Tensor) -> Tensor:
        numbers = y if y.dim() == x.dim() else y[..., None]
        return self.encoder(torch.cat([self.scales.designs(x), self.scales.results(numbers)], -1))

    def forward(self, summary: Tensor, step: Tensor) -> Tensor:
        designs = self.plan[step.clamp_max(self.horizon - 1)] + self.emitter(summary / math.sqrt(self.horizon))
        return self.scales.raw_designs(designs).sin()


class StaticPlan(Contrastive):
    """`static`: the designs are fixed before any result is seen."""

    name, learning_rate = "static", 0.03

    def build(self, plan: Tensor) -> nn.Module:
        """The designs of the `plan`, as parameters."""
        return _FixedDesigns(plan)


class DAD(Contrastive):
    """`dad`: Deep Adaptive Design. A small network sums the encoded results, and gives the next design."""

    name, learning_rate = "dad", 1e-3

    def build(self, plan: Tensor) -> nn.Module:
        """An encoder of results and an emitter, whose output is added to a fixed plan."""
        return _DeepSet(self.task, plan)
