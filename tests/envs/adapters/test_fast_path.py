"""The fast path against the simulator: the same episodes, and never an answer that a user's code would not give."""

import copy
import functools
import pickle
from dataclasses import replace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence

import bed_envs
from bed_envs import GP, BedError, Belief, Layout, Problem, Simulator, State, Task, Truth
from bed_envs.adapters.env import BEDEnv
from bed_envs.adapters.fast.path import MAX_ENVS
from bed_envs.adapters.observations import to_observation
from bed_envs.predictors.conjugate.beta import BetaRates
from bed_envs.support.seeding import normal, stream, uniform
from bed_envs.tasks.decision_al import DecisionAL
from bed_envs.tasks.trial import Trial
from bed_envs.tasks.workup import Workup
from bed_envs.utilities import BestArm, BestPayoff, LogScore, TopPredicted

TOLERANCE = {"rtol": 2e-5, "atol": 2e-5}
SMALL = {"n_candidates": 12, "horizon": 5}
PANEL = {"prior": [0.2, 0.8, 0.0], "p_positive": [[0, 1, 1], [0.3, 0.6, 0], [1, 0.5, 0]], "utility": np.eye(3) + 1e4}
# For each id that has kernels, its documented options. Every one is also tried under each of the `CHARGES`.
OPTIONS = {
    "DecisionAL-v0": [
        {},
        SMALL | {"dim": 3, "n_decisions": 2, "noise": 0},
        SMALL | {"n_initial": 0, "n_decisions": 7},
        SMALL | {"predictor": GP(n_arms=4)},
        SMALL | {"predictor": GP(n_arms=4, noise=0.3, draws=6, keep=2)},
    ],
    "DecisionALPriced-v0": [{}],
    "Trial-v0": [{}, {"n_arms": 5, "skew": 3, "horizon": 7}, {"price": None, "horizon": 4}],
    "Panels-v0": [{}, {"horizon": 10}],
    "Exam-v0": [{}, {"cut": 0.7, "horizon": 6, "price": None}],
    "Diagnosis-v0": [{}, PANEL],
    "Workup-v0": [{}, {"costs": {"examination": 0, "liver scan": 0.1}, "fees": [], "horizon": 3}],
    "TargetedRegression-v0": [{}, SMALL | {"dim": 2, "noise": 0, "n_initial": 0}],
    "TopK-v0": [
        {},
        SMALL | {"k": 1, "dim": 1, "noise": 0.3},
        SMALL | {"recommend": "observed"},
        SMALL | {"n_initial": 0},
    ],
    "TopKMixed-v0": [{}, {"recommend": "predicted"}],
    "TopKMixed-v1": [{}],
    "TopKHPO-v0": [{}],
    "TopKRoutes-v0": [{}],
    "Table-v0": [{}, {"recommend": "observed"}],
    "Table-v1": [{"recommend": "observed"}],
}
CHARGES = [{}, {"price": 0.01}, {"budget": 2.5}, {"price": (0.001, 0.1), "budget": 3}]
WORKUP_CHARGES = [{}, {"budget": 35}, {"budget": 150, "price": (0.0001, 0.01)}, {"price": None}]


def assert_same(fast, general, is_tie=False):
    """Observations, rewards, ends or infos agree: in their types, and in their values to rounding."""
    assert type(fast) is type(general)
    if isinstance(fast, dict):
        assert list(fast) == list(general)
        for name in fast:
            if not (is_tie and name in ("decision", "utility", "net_utility", "is_success", "regret")):
                assert_same(fast[name], general[name])
    elif isinstance(fast, tuple | list) or (isinstance(fast, np.ndarray) and fast.dtype.kind == "O"):
        for pair in zip(fast, general, strict=True):
            assert_same(*pair)
    elif fast is not None:
        assert np.asarray(fast).dtype == np.asarray(general).dtype and np.shape(fast) == np.shape(general)
        if not np.array_equal(fast, general):  # which is far quicker to tell
            np.testing.assert_allclose(fast, general, **TOLERANCE)


def decisions_tie(simulator, first, second):
    """Whether two different decisions are equally good, so that rounding chose between them."""
    if np.array_equal(first, second):
        return False
    utility, belief = simulator.task.utility, simulator.belief
    if isinstance(utility, BestArm):
        worth = utility.chances(belief)[0]
    elif isinstance(utility, TopPredicted):
        worth = utility.settle(simulator.state, belief).mean[0]
    else:
        worth = belief.mean[0]
    return not isinstance(utility, LogScore) and np.allclose(worth[first], worth[second], rtol=0, atol=1e-6)


def play_both(fast, general, seed, episodes=3, reset_options=None):
    """Play the same random actions in two envs, masked ones among them, and compare all that comes back."""
    rng, n_actions = np.random.default_rng(seed), fast.action_space.n
    for episode in range(episodes):
        arguments = {"seed": seed if episode == 0 else None, "options": reset_options}
        ours, theirs = fast.reset(**arguments), general.reset(**arguments)
        action, ended = 0, False
        while True:
            is_tie = decisions_tie(general.unwrapped.episodes.simulator, ours[-1]["decision"], theirs[-1]["decision"])
            assert_same(ours[-1], theirs[-1], is_tie)
            assert_same(ours[1:-1], theirs[1:-1])
            assert data_equivalence(ours[0], theirs[0], exact=True)
            assert_same(fast.unwrapped.action_masks(), general.unwrapped.action_masks())
            if ended:
                break
            action = action if rng.random() < 0.2 else rng.integers(n_actions - (rng.random() < 0.8))
            ours, theirs = fast.step(action), general.step(action)
            ended = ours[2]
        assert_same(fast.unwrapped.history(), general.unwrapped.history())


@pytest.mark.filterwarnings("ignore:.*is out of date")
def test_the_fast_path_gives_the_simulator_s_episodes(env_id, options):
    needed = {name: value for name, value in options(env_id).items() if name != "horizon" or "data" in options(env_id)}
    if env_id not in OPTIONS:
        assert gym.make(env_id, **needed).unwrapped.why_not_fast
        return
    for seed, own in enumerate(OPTIONS[env_id]):
        for charges in WORKUP_CHARGES if env_id == "Workup-v0" else CHARGES:
            fast, general = (gym.make(env_id, fast_path=on, **needed | charges | own) for on in (True, False))
            play_both(fast, general, seed, episodes=4)
            assert fast.unwrapped.why_not_fast is None and general.unwrapped.why_not_fast == "fast_path=False"


@pytest.mark.parametrize(("env_id", "parameters"), [("Trial-v0", [0.1, 0.9]), ("Diagnosis-v0", 5), ("Exam-v0", 1.5)])
def test_a_fixed_truth_is_the_same_on_both_paths(env_id, parameters):
    fast, general = gym.make(env_id), gym.make(env_id, fast_path=False)
    play_both(fast, general, 0, reset_options={"parameters": parameters})


@pytest.mark.parametrize("kind", ["NextStep", "SameStep", "sb3"])
@pytest.mark.parametrize(
    ("env_id", "size", "options"),
    [
        ("Trial-v0", 3, {"horizon": 4}),
        ("DecisionAL-v0", 8, SMALL),
        ("DecisionAL-v0", 2, {"n_candidates": 4, "horizon": 3, "price": 0.01}),
        ("TopK-v0", 2, SMALL | {"budget": 2}),
    ],
)
def test_vector_envs_are_the_same_on_both_paths(env_id, size, options, kind):
    def make(fast_path):
        if kind == "sb3":
            return bed_envs.make_vec_env(env_id, size, seed=0, fast_path=fast_path, **options).venv
        return gym.make_vec(env_id, size, autoreset_mode=kind, fast_path=fast_path, **options)

    fast, general = make(True), make(False)
    assert_same(*(envs.reset() if kind == "sb3" else envs.reset(seed=0) for envs in (fast, general)))
    for step, actions in enumerate(np.random.default_rng(0).integers(fast.episodes.action_space.n, size=(14, size))):
        fast = copy.deepcopy(fast) if step == 7 else fast
        assert_same(fast.step(actions), general.step(actions))
        assert_same(fast.action_masks(), general.action_masks())
        assert_same(getattr(fast, "reset_infos", None), getattr(general, "reset_infos", None))
    replayed, space = fast.episodes.simulator, fast.episodes.observation_space
    assert_same(to_observation(replayed.state, space), to_observation(general.episodes.simulator.state, space))
    assert fast.why_not_fast is None and torch.equal(replayed.truth.values, general.episodes.simulator.truth.values)


def test_large_batches_and_tensors_keep_the_simulator():
    assert gym.make_vec("Trial-v0", MAX_ENVS).why_not_fast is None
    assert "batched" in gym.make_vec("Trial-v0", MAX_ENVS + 1).why_not_fast
    assert "tensors" in gym.make_vec("Trial-v0", 2, tensors=True).why_not_fast
    with pytest.raises(BedError, match="fast_path must be true or false"):
        gym.make("Trial-v0", fast_path="no")


class Doses(Task):
    """A user's task from the library's parts, with costs of its own and rows that can be run again."""

    def __init__(self, utility, predictor, **layout):
        self.layout = Layout(
            design_dim=1, n_candidates=6, horizon=8, context_dim=1, repeats=True, has_costs=True, **layout
        )
        self.utility, self.predictor, self.height = utility, predictor, 1.0

    def cost_of(self, designs):
        return 0.1 + designs[..., 0]

    def sample(self, size, rng):
        doses = uniform(rng, size, 6, 1)
        effect = self.height * torch.sin(5 * doses[..., 0] + normal(rng, size, 1))
        runs = effect[..., None] + 0.2 * normal(rng, size, 6, 3)
        state = State.start(doses, self.layout.horizon, context=doses[:, 0])
        return Problem(state, Truth.of(runs[..., 0], effect if self.layout.ranks else effect[:, :1], repeats=runs))


class CountedArms(Task):
    """Another pairing of the library's parts: Beta posteriors, and the arm most likely to be best."""

    def __init__(self):
        self.trial = Trial(n_arms=3, horizon=6)
        self.layout, self.utility, self.predictor = self.trial.layout, BestArm(3), BetaRates()

    def sample(self, size, rng):
        return self.trial.sample(size, rng)


class Discounted(Workup):
    """Each test that has been run takes a tenth off the others."""

    def costs_after(self, done):
        return super().costs_after(done) * 0.9 ** done.sum(-1, keepdim=True)


def both(factory, **options):
    return [BEDEnv("Mine-v0", factory=factory, fast_path=on, **options) for on in (True, False)]


@pytest.mark.parametrize(
    "factory",
    [
        lambda: Doses(LogScore(), GP(), budget=2.0),
        lambda: Doses(TopPredicted(2), GP(kernel="rbf", noise=0.2), k=2, price=0.01),
        CountedArms,
        Discounted,
    ],
)
def test_a_user_s_task_of_the_library_s_parts_is_fast(factory):
    fast, general = both(factory)
    play_both(fast, general, 1)
    assert fast.why_not_fast is None


class Shifted(GP):
    def __call__(self, state, targets):
        belief = super().__call__(state, targets)
        return Belief(belief.mean, 4 * belief.var, belief.noise)


class Flipped(DecisionAL):
    def observe(self, state, truth, action):
        return super().observe(state, replace(truth, outcomes=-truth.outcomes), action)


class Scored(DecisionAL):
    def metrics(self, decision, state, truth):
        return {"results": state.history_mask.sum(1)}


class Cautious(BestArm):
    def best(self, belief):
        return BestPayoff.best(self, belief)


def halved(method):
    @functools.wraps(method)
    def patched(*arguments):
        return method(*arguments) / 2

    return patched


CHANGES = {
    "a function for a predictor": lambda env, patch: patch.setattr(env.task, "predictor", Shifted(n_arms=4).__call__),
    "a subclass of the predictor": lambda env, patch: patch.setattr(env.episodes, "predictor", Shifted(n_arms=4)),
    "a subclass of the utility": lambda env, patch: patch.setattr(env.task, "utility", Cautious(4)),
    "a subclass that observes": lambda env, patch: patch.setattr(env.task, "__class__", Flipped),
    "a subclass with metrics": lambda env, patch: patch.setattr(env.task, "__class__", Scored),
    "the task's instance": lambda env, patch: patch.setattr(env.task, "report", lambda decision: decision + 10),
    "the task's class": lambda env, patch: patch.setattr(DecisionAL, "report", lambda _, arm: arm + 10, raising=False),
    "the task's base": lambda env, patch: patch.setattr(Task, "report", mock.Mock(side_effect=lambda arm: arm + 10)),
    "the utility's instance": lambda env, patch: vars(env.task.utility).update(
        chances=halved(env.task.utility.chances)
    ),
    "the utility's class": lambda env, patch: patch.setattr(BestArm, "chances", halved(BestArm.chances)),
    "another of our methods": lambda env, patch: patch.setattr(BestArm, "best", BestPayoff.best),
    "the predictor's class": lambda env, patch: patch.setattr(GP, "follower", lambda gp: Shifted(n_arms=4)),
    "the simulator": lambda env, patch: patch.setattr(Simulator, "step", halved(Simulator.step)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_user_s_change_is_never_given_the_kernel_s_answer(change, monkeypatch):
    def first_step(env):
        env.reset(seed=0)
        _, reward, _, _, info = env.step(0)
        return reward, info

    env = BEDEnv("DecisionAL-v0", **SMALL)
    before = first_step(env)
    CHANGES[change](env, monkeypatch)
    task, after = env.task, first_step(env)
    simulator = Simulator(task, task.sample(1, seeded_stream(0)), env.episodes.predictor)
    assert env.why_not_fast and after != before
    assert after[0] == pytest.approx(simulator.step(torch.tensor([0])).item(), abs=1e-6)
    assert after[1]["decision"] == task.report(simulator.decision).item()


def seeded_stream(seed):
    """The generator that `reset(seed=seed)` has always given the sampler."""
    return stream(int(np.random.default_rng(seed).integers(2**63)), "env")


def test_a_patch_reaches_a_vector_env_whose_episodes_never_end_together(monkeypatch):
    envs = gym.make_vec("Trial-v0", 2, autoreset_mode="SameStep")
    envs.reset(seed=0)
    envs.step(np.array([0, 1]))
    monkeypatch.setattr(BestPayoff, "realised", lambda self, decision, state, truth: torch.full((len(state),), 7.0))
    observation, _, _, _, info = envs.step(np.array([2, 1]))
    assert info["utility"].tolist() == [7, 7] and observation["history_mask"].sum(1).tolist() == [0, 2]


def test_another_predictor_does_not_give_a_trial_its_lead():
    assert "metrics" in gym.make("Trial-v0", predictor=GP(n_arms=2)).unwrapped.why_not_fast
    assert gym.make("Trial-v0", predictor=BetaRates()).unwrapped.why_not_fast is None


def test_problems_of_an_unusual_form_take_the_general_path():
    class Reversed(Trial):
        def sample(self, size, rng):
            state, truth = super().sample(size, rng)
            return Problem(state.but(candidates=state.candidates.flip(1)), truth)

    fast, general = both(Reversed)
    play_both(fast, general, 0)
    assert "in order" in fast.why_not_fast


def contexts(env, count):
    return [env.reset()[0]["context"].item() for _ in range(count)]


def test_a_seed_gives_its_problem_and_all_later_ones():
    env, runs = BEDEnv("DecisionAL-v0", **SMALL), []
    for seed in (3, 4, 3):
        observation, _ = env.reset(seed=seed)
        assert (observation["candidates"] == env.task.sample(1, seeded_stream(seed)).state.candidates[0].numpy()).all()
        runs.append(contexts(env, 20))
    env.np_random = np.random.default_rng(3)
    assert runs[0] == runs[2] == contexts(env, 21)[1:] and len({*runs[0], *runs[1]}) == 40


def test_the_sampler_is_asked_for_many_problems_only_by_a_run_of_unseeded_resets():
    env, sizes = BEDEnv("Panels-v0"), []
    sample = env.task.sample
    env.task.sample = lambda size, rng: sizes.append(size) or sample(size, rng)
    for seed in [0, 1, 2, *[None] * 15]:
        env.reset(seed=seed)
    assert sizes == [1, 1, 1, 1, 2, 4, 8] and env.why_not_fast is None


@pytest.mark.parametrize("size", [1, 3])
def test_without_drawing_ahead_each_reset_has_a_stream_of_its_own(size):
    envs, rng = gym.make_vec("Panels-v0", size, draw_ahead=False), np.random.default_rng(5)
    for seed in (5, None, None, None, None):
        drawn = envs.task.sample(size, stream(int(rng.integers(2**63)), "env"))
        assert (envs.reset(seed=seed)[0]["context"] == drawn.state.context.numpy()).all() and not envs.why_not_fast


def test_a_panel_of_many_states_is_not_drawn_far_ahead():
    prior = np.full(100_000, 1e-5)
    env, sizes = BEDEnv("Diagnosis-v0", prior=prior, p_positive=prior[None], utility=prior[:, None], horizon=1), []
    sample = env.task.sample
    env.task.sample = lambda size, rng: sizes.append(size) or sample(size, rng)
    for _ in range(5):
        env.reset()
    assert sizes == [1] * 5


def test_a_sampler_that_replaces_its_predictor_is_followed():
    class Retuned(DecisionAL):
        def sample(self, size, rng):
            self.predictor = replace(self.predictor, noise=2 * self.predictor.noise)
            return super().sample(size, rng)

    fast, general = both(Retuned)
    play_both(fast, general, 0)
    info = fast.reset()[1]
    simulator = Simulator(fast.task, fast.episodes.running.only_episode().draw.problems(range(1)))
    assert info["expected_utility"] == pytest.approx(simulator.expected_utility.item(), abs=1e-6)


def test_a_change_of_the_task_drops_the_problems_that_were_drawn_ahead():
    env, _ = both(lambda: Doses(LogScore(), GP()))
    env.reset(seed=0)
    contexts(env, 9)
    twin = copy.deepcopy(env)
    twin.task.height = 1000.0
    for each, is_large in ((twin, True), (env, False)):
        each.reset()
        assert bool(each.episodes.simulator.truth.outcomes.abs().max() > 10) is is_large and each.why_not_fast is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("env_id", ["DecisionAL-v0", "Workup-v0", "Trial-v0"])
def test_a_copy_goes_on_by_itself_through_the_same_problems(env_id, duplicate):
    def play(env):
        steps = [env.step(1)]
        for _ in range(12):
            steps += [env.reset(), env.step(1)]
        return tuple(steps)

    env = gym.make(env_id, render_mode="rgb_array")
    env.reset(seed=0)
    for _ in range(9):
        env.reset()
    env.step(0)
    twin = duplicate(env)
    assert twin.unwrapped.episodes.simulator.steps_taken == 1  # looking changes nothing
    assert data_equivalence(play(twin), play(env), exact=True)


def test_a_user_may_overwrite_what_an_env_returns():
    env, twin = gym.make("TopK-v0", **SMALL), gym.make("TopK-v0", **SMALL)
    for call in (
        lambda env: env.reset(seed=0),
        lambda env: env.step(3),
        lambda env: env.step(3),
        lambda env: env.reset(),
    ):
        returned, expected = call(env), call(twin)
        assert data_equivalence(returned, expected, exact=True)
        for array in (*returned[0].values(), returned[-1]["decision"], *env.unwrapped.history()):
            array.fill(1)


def test_both_paths_draw_the_same_picture():
    pictures = []
    for fast_path in (True, False):
        env = gym.make("Trial-v0", render_mode="rgb_array", fast_path=fast_path)
        env.reset(seed=0)
        for action in (0, 1, 1):
            env.step(action)
        pictures.append(env.render())
    assert (pictures[0] == pictures[1]).all()
