"""`ModelTask`: a task from a prior, a likelihood and a utility."""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from itertools import cycle
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bed_envs.core.functions import Precision, is_slow
from bed_envs.core.layout import Layout
from bed_envs.core.mechanistic.designs import Box, Pool, WithCovariates
from bed_envs.core.mechanistic.model import Likelihood, Model, Run
from bed_envs.core.mechanistic.parts import NamedValues
from bed_envs.core.mechanistic.prior import MAX_STATES, Prior, cpu_float32_defaults, is_dataframe
from bed_envs.core.mechanistic.scenarios import checked_truths, draw_scenario
from bed_envs.core.state import Belief, Problem, State, Truth
from bed_envs.core.task import Task
from bed_envs.core.vocabulary import JointDraws, Vocabulary
from bed_envs.predictors.enumerated.enumeration import Enumeration
from bed_envs.predictors.learned.untrained import Untrained
from bed_envs.predictors.sampled.particles import MAX_PARTICLES, Particles
from bed_envs.predictors.sampled.rare_regions import Stakes
from bed_envs.support.errors import BedError, check_choice, check_flag, check_int
from bed_envs.support.figures import COLOURS
from bed_envs.support.seeding import integers, sobol, stream, uniform
from bed_envs.tasks.model_covariates import GivenCovariates
from bed_envs.tasks.model_inputs import GivenDecisions, GivenDesigns, unknowns_of
from bed_envs.tasks.model_priors import ParsedPrior, single_precision_prior
from bed_envs.tasks.model_simulation import History, ModelSimulation
from bed_envs.tasks.numpy_code.adapter import NumpyAdapter
from bed_envs.utilities.parameters import (
    Choice,
    Estimate,
    Information,
    Labelled,
    ParameterUtility,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The sizes on which the user's functions are tested. They differ, so that a mixed-up axis shows.
_TEST_PROBLEMS, _TEST_DRAWS, _TEST_DESIGNS = 7, 11, 13
_BOX_POINTS = 1024  # among which the test designs and the cheapest design of a box are found


class ModelTask(ModelSimulation):
    """Learn about a mechanistic model's parameters, in order to decide.

    The functions get tensors with leading axes that broadcast, so they index from the end, as in `design[..., 0]`.
    The likelihood, the utility, the estimate and the harm may instead be NumPy or SciPy code, even for one draw alone.
    The predictor is exact if the prior is finite, and otherwise a particle posterior. Each function gets float32 if
    that changes none of its values, and else float64, unless a subclass states one `precision` for all.

    Args:
        prior: a distribution of torch's or a frozen one of SciPy's; a dict of them, in which a function such as
            `lambda mu, tau: Normal(mu, tau)` depends on the entries that it names; or a table of draws, as a DataFrame
            or a dict of tensors, or what `learn_prior` made of one. `parameters` then has the same form.
        likelihood: `(parameters, design)` to the distribution of a result: one number, or an event of shape `(R,)`.
        simulate: in place of `likelihood`, `(parameters, design, rng)` to results. A TNDP's head is then the predictor.
        bounds: a (low, high) pair for each design column, perhaps by name. An action in [-1, 1] maps linearly to them.
        candidates: in place of `bounds`, a pool of designs `(N, D)`, perhaps as a DataFrame.
        covariates: a distribution or a table, in any form of a prior, from which each step's subject is drawn. They are
            seen before the design is chosen, and follow its columns wherever a function gets a design.
        utility: `(decision, parameters)` to a payoff, for each of `decisions`; or "information".
        decisions: the options to choose among, `(K,)` or `(K, A)`; or their names, for which `utility` gets 0 to K - 1.
        estimate: in place of those two, `parameters` to the numbers to estimate, under squared error.
        cost: `design` to its cost, which is 1 otherwise. `gym.make` takes a `budget`, a `price` and a `delay`.
        allowed: `(history, designs (B, N, D))` to booleans `(B, N)`: which designs a `History` permits.
        harm: `(parameters, design)` to the utility that running the design loses.
        repeats: a row of the pool can be run again, with fresh noise.
        horizon: the number of experiments.
        n_particles: the size of the posterior. A finite prior is enumerated up to this many states, or 4,096.
        exchangeable: the prior's first axis lists parts, such as sources, whose order changes nothing.
        enumerate_prior: a table's rows are the only possible truths, and not draws of a smooth prior that is learned
            from them. By default that is so below 500 distinct rows.
        held_out: other rows like the table's, or a share of its own that is then not learned from. They are the truths
            on which `compare` scores agents.
    """

    def __init__(
        self,
        prior: Any,
        likelihood: Likelihood | None = None,
        *,
        simulate: Run | None = None,
        bounds: Any = None,
        candidates: Any = None,
        covariates: Any = None,
        utility: Callable[[Tensor, Any], Tensor] | str = "decision",
        decisions: Any = None,
        estimate: Callable[[Any], Tensor] | None = None,
        cost: Callable[[Tensor], Tensor] | None = None,
        allowed: Callable[[History, Tensor], Tensor] | None = None,
        harm: Callable[[Any, Tensor], Tensor] | None = None,
        repeats: bool = False,
        horizon: int = 10,
        n_particles: int = 1000,
        exchangeable: bool = False,
        enumerate_prior: bool | None = None,
        held_out: Any = None,
    ) -> None:
        if (likelihood is None) == (simulate is None):
            raise BedError("Give either a likelihood, or simulate= for a model that can only be run.")
        self.designs = GivenDesigns.of(bounds, candidates)
        self.cost, self.rule, self.harm_function = cost, allowed, harm
        self.decisions = None if decisions is None else GivenDecisions.of(decisions)
        self.candidates, rng = self.designs.candidates, stream(0, "trial")
        max_states = max(check_int("n_particles", n_particles, 16, MAX_PARTICLES), MAX_STATES)
        with cpu_float32_defaults():
            self._parsed_prior = ParsedPrior.of(prior, enumerate_prior, held_out)
        self.learns_prior = self._parsed_prior.is_learned
        prior = Prior(self._parsed_prior.prior, check_flag("exchangeable", exchangeable), max_states)
        self.covariates = None if covariates is None else GivenCovariates(covariates)
        model = Model(prior, likelihood, self._design_space(), simulate)
        box = model.bounds
        designs = self.candidates if box is None else (2.4 * sobol(_BOX_POINTS, len(box)).float() - 1.2).clamp(-1, 1)
        designs = self._for_many_subjects(designs)
        self._test_designs = designs[integers(rng, len(designs), _TEST_PROBLEMS, _TEST_DESIGNS)]
        model, utility, estimate = self._adapt_numpy_code(model, utility, estimate)
        self.model = model.inspected(self._test_designs, rng)
        self.layout = Layout(
            design_dim=self.candidates.shape[1],
            n_candidates=len(self.candidates),
            horizon=horizon,
            repeats=check_flag("repeats", repeats) and box is None,
            has_costs=cost is not None,
            result_shape=self.model.result_shape,
            restricted=allowed is not None,
            has_harm=harm is not None,
            exact_results=self.model.needs_exact_results(self._test_designs),
            covariate_dim=designs.shape[1] - self.candidates.shape[1],
        )
        self._max_runs = horizon if self.layout.actions.reusable else 1
        self._precisions = self._needed_precisions()
        self.utility = self._make_utility(utility, estimate)
        if simulate is not None:
            self.predictor = Untrained(self)
        elif model.prior.atoms is None:
            self.predictor = Particles(self.model, n_particles, stakes=self._stakes())
        else:
            self.predictor = Enumeration(self.model)
        self.identity = {"utility": "information" if utility == "information" else "decision"}
        if self.learns_prior:
            self.identity = {**self.identity, "prior": "learned"}
        costs = self.cost_of(designs[None])[0]
        cheapest, row = costs.min(0)
        has_row_costs = box is None and covariates is None and costs.dtype == torch.float64
        self.row_costs = costs if has_row_costs else None
        self.cheapest, self.cheapest_design = float(cheapest), designs[row, : self.layout.design_dim]
        self._check_functions(rng)
        if self._parsed_prior.held_out is not None:
            self._held_out = checked_truths(prior, self._parsed_prior.held_out)
            self.n_cases = len(next(iter(self._held_out.values())))

    def decision(self, estimate: Callable[[Any], Tensor] | None) -> ParameterUtility:
        """The utility behind `utility="decision"`. A subclass may give its own."""
        if estimate is None:
            raise BedError(
                'Say what is decided: utility=FUNCTION with decisions=, estimate=, or utility="information".'
            )
        return Estimate(self.model, estimate)

    def with_parameters(self, problem: Problem, parameters: Any, rng: torch.Generator) -> Problem:
        """The same problems and noise with another truth, which needs the prior's form but may lie outside it."""
        if is_dataframe(parameters):
            parameters = parameters.drop(columns=list(self._parsed_prior.left_out), errors="ignore")
        values = draw_scenario(self.model.prior, parameters, len(problem.state), rng)
        try:
            self._check_truth({name: value[:_TEST_PROBLEMS] for name, value in values.items()})
        except BedError as error:
            raise BedError(f"The model can't take the true parameters {parameters!r:.200}. {error}") from error
        return self._with_values(problem, values)

    def cases(self, start: int, size: int, rng: torch.Generator) -> Problem:
        """Problems whose truths are the held-out rows in turn, if there are any."""
        problem = self.sample(size, rng)
        if self.n_cases is None:
            return problem
        rows = torch.arange(start, start + size, device="cpu") % self.n_cases
        return self._with_values(problem, {name: column[rows] for name, column in self._held_out.items()})

    def validation(self) -> Task:
        """The task on which to choose among models: its truths are draws of the prior, and never the held-out rows."""
        if self.n_cases is None:
            return self
        task = copy(self)
        task.n_cases = None
        return task

    def stand_in(self) -> ModelTask:
        """The task to fingerprint: it has the table's rows in the place of the prior that was learned from them."""
        if self._parsed_prior.for_fingerprint is None:
            return self
        return self._with_model(replace(self.model, prior=Prior(self._parsed_prior.for_fingerprint)))

    def in_single_precision(self) -> ModelTask:
        """The task as the earliest fingerprints knew it, with all its numbers and functions in float32."""
        model, single = self.stand_in().model, Precision.SINGLE
        space = Pool(model.space.rows.float().double()) if isinstance(model.space, Pool) else model.space
        prior = single_precision_prior(model.prior)
        task = self._with_model(replace(model, prior=prior, space=space, precision=single, fixed_precision=single))
        task.candidates = space.candidates if isinstance(space, Pool) else self.candidates
        task._parsed_prior, task._precisions = ParsedPrior(prior), dict.fromkeys(self._precisions, single)
        for cached in ("dtype", "decisions"):
            vars(task.utility).pop(cached, None)
        return task

    def vocabulary(self) -> Vocabulary:
        """The designs, decisions and parameters as the user gave them."""
        vocabulary = Vocabulary(
            design=self.designs.names,
            rows=self.designs.rows,
            bounds=self.model.bounds,
            exact=self.model.precision is not Precision.SINGLE,
            decision=self._decision_as_given,
            unknowns=lambda state, belief: unknowns_of(self.model.prior, self._posterior_draws(state, belief)),
            joint=self._parameter_draws,
        )
        if self.covariates is None:
            return vocabulary
        return replace(vocabulary, covariates=self.covariates.names, encode_covariates=self.covariates.encode)

    def propose(self, points: Tensor, rng: torch.Generator) -> Tensor:
        """Where a search of the box starts: an action `(B, S, D)` for each of the posterior's `points (B, S, P)`.

        By default they are uniform, with a share on the faces. Override it if the good designs are hard to find.
        """
        x = uniform(rng, points.shape[1], self.layout.design_dim, low=-1.1, high=1.1).clamp(-1, 1)
        return x.to(points.device).expand(len(points), -1, -1)

    def draw(self, axes: Axes, state: State, truth: Truth) -> None:
        """Plot the results against the first design column."""
        designs = self.model.design(state.history_x[state.history_mask])
        results = state.history_y[state.history_mask].reshape(len(designs), math.prod(self.layout.result_shape))
        for numbers, colour in zip(results.T, cycle(COLOURS)):
            axes.scatter(designs[:, 0], numbers, c=colour, edgecolors="black", s=50)
        axes.set(xlabel="first design column", ylabel="outcome")

    def glimpse(self, state: State, truth: Truth, count: int) -> tuple[Any, Any]:
        """For pictures: `count` posterior draws of the first problem's parameters, and the true ones as one draw."""
        prior, draws = self.model.prior, self._posterior_draws(state[:1], None)
        return prior.constrain(draws.thinned(count)[0]), prior.as_argument(self.parameters(truth[:1]))

    def _design_space(self) -> Box | Pool | WithCovariates:
        """The designs that the user's functions get."""
        if self.covariates is None:
            return self.designs.space
        if shared := set(self.covariates.names) & set(self.designs.columns):
            raise BedError(f"{min(shared)!r} names both a design column and a covariate. Rename one.")
        return WithCovariates(self.designs.space, self.covariates.known)

    def _for_many_subjects(self, designs: Tensor) -> Tensor:
        """The `designs (N, D)` as the model takes them. With covariates, a few are repeated for many subjects."""
        if self.covariates is None:
            return designs
        return self.with_covariates(designs.repeat(math.ceil(_BOX_POINTS / len(designs)), 1))

    def _adapt_numpy_code(self, model: Model, utility: Any, estimate: Any) -> tuple[Model, Any, Any]:
        """The model and the two functions, callable on tensors where they are NumPy code. So is the harm afterwards."""
        is_pool = isinstance(model.space, Pool)
        designs = model.design(self.candidates if is_pool else self._test_designs.flatten(0, 1), torch.float64)
        adapter = NumpyAdapter(model.prior, designs, is_pool)
        likelihood = adapter.likelihood(model.likelihood)
        self.harm_function = adapter.harm(self.harm_function)
        if self.decisions is not None:
            utility = adapter.utility(utility, self.decisions.options)
        estimate = adapter.estimate(estimate)
        if adapter.needs_float64:
            self.precision = self.precision or Precision.DOUBLE
        return replace(model, likelihood=likelihood, fixed_precision=self.precision), utility, estimate

    def _with_model(self, model: Model) -> ModelTask:
        """A copy that simulates and scores by another `model`. Its predictor is still this task's."""
        task = copy(self)
        task.model, task.utility = model, copy(self.utility)
        vars(task.utility)["model"] = model
        return task

    def _with_values(self, problem: Problem, values: NamedValues) -> Problem:
        """The same problems and noise, with the true parameters `values (B, ...)`."""
        (state, truth), prior = problem, self.model.prior
        points, flat = prior.nearest(values), prior.flatten(values)
        return Problem(state, truth.but(values=points.to(truth.values), parameters=flat.to(truth.parameters)))

    def _make_utility(self, utility: Any, estimate: Callable[[Any], Tensor] | None) -> ParameterUtility:
        """The `Utility` that the arguments `utility`, `decisions` and `estimate` describe."""
        if callable(utility):
            if self.decisions is None or estimate is not None:
                raise BedError("A utility function needs decisions=, the options to choose among, and no estimate=.")
            return Choice(self.model, utility, self.decisions.options)
        if self.decisions is not None:
            raise BedError("decisions= needs a utility function of (decision, parameters).")
        check_choice("utility", utility, ["decision", "information"])
        if utility == "information" and self.model.likelihood is None:
            raise BedError('utility="information" needs a likelihood. With simulate=, give estimate= or decisions=.')
        return Information(self.model) if utility == "information" else self.decision(estimate)

    def _stakes(self) -> Stakes:
        """What the particles must not miss: the utility's labels, and the harms of some designs.

        The search for what is rare tries them on some 100,000 draws, so those that are slow are left out.
        """
        harms = None if self.harm_function is None or is_slow(self.harm_function) else self._some_harms
        if isinstance(self.utility, Labelled) and not is_slow(self.utility):
            return Stakes(self.utility.labels, self.utility.picks, harms)
        return Stakes(harms=harms)

    def _some_harms(self, points: Tensor) -> Tensor:
        """The harms `(B, S, P)` of a few of the test designs under `points (B, S, P)`."""
        designs = self._test_designs.flatten(0, 1).unique(dim=0)
        spaced = designs[torch.linspace(0, len(designs) - 1, _TEST_DESIGNS, device="cpu").long()].to(points.device)
        return self.harms(points, spaced.expand(len(points), -1, -1)).mT

    def _parameter_draws(self, state: State, belief: Belief) -> JointDraws:
        """One problem's posterior, in the form in which the user's functions get the parameters."""
        draws = self._posterior_draws(state, belief)
        return JointDraws(self.model.prior.constrain(draws.points[0]), draws.weights[0])

    def _decision_as_given(self, decision: Tensor) -> Any:
        """One decision as the user knows it: one of `decisions`, or the estimate."""
        if self.decisions is not None:
            return self.decisions.as_given(decision)
        if isinstance(self.utility, Information):
            return None
        shown = self.report(decision[None])[0]
        return shown.item() if shown.numel() == 1 else shown.tolist()

    def _check_functions(self, rng: torch.Generator) -> None:
        """Call the user's functions on axes of unlike sizes, so that an error in them shows when the task is made."""
        model, x = self.model, self._test_designs
        n_draws = 1 if is_slow(model.likelihood) else _TEST_DRAWS  # slow code has had its axes tried already
        points = model.prior.sample(_TEST_PROBLEMS * n_draws, rng).view(_TEST_PROBLEMS, n_draws, -1)
        y = model.sample(points[:, 0], x, rng)
        start = State.start(x, 1, result_shape=model.result_shape)
        self.harms(points, x)
        for state in (start, start.with_results(x[:, :3], y[:, :3])):
            self.allowed(state, x)
        if isinstance(self.utility, Labelled):
            self.utility.labels(points)
        if model.likelihood is None:
            return
        model.outcomes(points, x, validate=True)
        each = [points[..., order] for order in model.prior.relabellings]
        first, *others = (model.log_likelihood(part, x, y) + model.prior.log_density(part) for part in each)
        if not all(torch.allclose(first, other, rtol=1e-3, atol=1e-3) for other in others):
            raise model.error("or the prior changes when the parts are swapped. Leave out exchangeable=True.")
        self.utility.choose(self._posterior_draws(start[:1], None))

    def _check_truth(self, values: NamedValues) -> None:
        """Call the user's functions on a few fixed truths, so that one which they refuse shows at once."""
        x = self._test_designs[: len(next(iter(values.values())))]
        self.model.results(
            values, x, uniform(stream(0, "trial"), *x.shape[:2], *self.layout.result_shape), separately=False
        )
        as_draws = {name: value[:, None] for name, value in values.items()}
        self._harms_of_values(as_draws, x)
        if isinstance(self.utility, Labelled):
            self.utility.labels_of(as_draws)
