"""TNDP's parts: its reward is the env's, a head's estimator has the DUG's mean, and a new head needs no edit."""

import re
import runpy

import gymnasium as gym
import pytest
import torch

from bed_agents import TNDP, PredictionHead, register_head
from bed_agents.tndp import parts, presets
from bed_agents.tndp.encoders.base import Encoder, Encoding, Inputs, every_row, mlp
from bed_agents.tndp.heads.rows import DotProductHead
from bed_envs import BedError, Belief, Simulator, make_task
from bed_envs.support.seeding import stream
from bed_eval import exact_value


def trainer_of(agent, env):
    return parts.make_trainer(env.unwrapped.task, agent.policy.network, agent.policy.optimizer, agent.settings)


@pytest.mark.parametrize(
    ("env_id", "options", "settings"),
    [
        ("DecisionAL-v0", {"n_candidates": 12}, {"preset": "paper", "layers": 1}),
        ("DecisionAL-v0", {"n_candidates": 12, "price": 0.01}, {"gp_features": True}),
        ("Dosing-v0", {"utility": "information", "price": 0.02}, {"teacher": False}),
    ],
)
def test_the_trainer_s_reward_is_that_of_an_env_with_its_head(env_id, options, settings, monkeypatch):
    env = gym.make(env_id, horizon=3, **options)
    agent, task, steps = TNDP("TNDPPolicy", env, seed=0, batch_size=5, **settings), env.unwrapped.task, []
    problem = task.sample(5, stream(0, "test"))
    monkeypatch.setattr(task, "sample_training", lambda *_: problem)
    trainer_of(agent, env).collect(stream(1, "test"), 1.0, lambda step: not steps.append(step))

    simulator = Simulator(task, problem, agent.predictor.adopt(task))
    assert len(steps) == 3
    for step in steps:
        torch.testing.assert_close(step.feedback.reward.float(), simulator.step(step.action).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("counts", [[(1, 1), (1, 1)], [(3, 2), (4, 3), (1, 2)], [(2, 1), (5, 3)], [(9, 1), (1, 9)]])
def test_the_payoff_head_s_estimator_has_the_mean_of_the_dug_and_less_noise(counts):
    head = TNDP("TNDPPolicy", gym.make("Trial-v0")).policy.network.prediction_head
    successes, failures = torch.tensor(counts, dtype=torch.float64).T
    now, is_tried = successes / (successes + failures), torch.arange(len(counts)) == 0
    # The exact Beta posteriors after a success on arm 0, and after a failure.
    later = torch.stack([(successes + y * is_tried) / (successes + failures + is_tried) for y in (1, 0)])
    chances, dug = torch.stack([now[0], 1 - now[0]]), later.amax(1) - now.max()

    estimate = head.estimate_gain(*(Belief(mean, mean, mean) for mean in (now.expand(2, -1), later)))
    assert chances @ estimate == pytest.approx(float(chances @ dug), abs=1e-12)
    assert chances @ estimate.square() <= chances @ dug.square() + 1e-12


def test_a_head_of_one_s_own_learns_and_is_stored(root, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "HEADS", dict(parts.HEADS))
    runpy.run_path(str(root / "examples/own_head.py"))
    env = gym.make("Trial-v0", horizon=6, price=0.01)
    agent = TNDP("TNDPPolicy", env, head="beta", exact_labels=False, seed=0, width=32)
    untrained = exact_value(env, agent)
    agent.learn(15_000).save(tmp_path / "agent")
    assert exact_value(env, TNDP.load(tmp_path / "agent")) > untrained + 0.06
    del parts.HEADS["beta"]
    with pytest.raises(BedError, match="register_head"):
        TNDP.load(tmp_path / "agent")


def test_a_head_that_can_t_serve_is_refused():
    class Nameless(PredictionHead):
        pass

    for name, head, cause in [
        ("a", int, "subclass"),
        ("a", Nameless, "kind"),
        ("payoffs", parts.PayoffHead, "built"),
    ]:
        with pytest.raises(BedError, match=cause):
            register_head(name, head)


def test_the_base_case_knows_nothing_of_the_aids(root):
    folder = root / "agents/tndp"
    base = [folder / "network.py", folder / "train.py", *folder.glob("encoders/*.py"), *folder.glob("heads/*.py")]
    base += folder.glob("training/*.py")
    asks = re.compile(r"tndp\.aids|settings\.(gp_features|hints|teacher|exact_labels|tries)\b")
    assert len(base) > 15 and [path.name for path in base if asks.search(path.read_text())] == []


def test_an_encoder_is_one_class_and_one_entry(monkeypatch):
    class Counts(Encoder):
        """Reads each arm's successes and patients."""

        def __init__(self, layout, settings):
            super().__init__(layout, settings)
            self.summarise, self.embed = (
                mlp(2 * layout.n_arms, 32, settings.width),
                mlp(layout.n_arms, 32, settings.width),
            )

        def read(self, state, targets, whole=True):
            zero, clock = torch.zeros_like(state.candidates[..., 0]), state.steps_left[:, None]
            history = state.history_x, self.results_of(state), state.candidates, state.context, state.history_mask
            return Inputs(*history, clock, zero, zero + 1, zero, every_row(state), state.action_mask)

        def forward(self, inputs):
            counts = torch.cat([inputs.history * inputs.outcomes, inputs.history], 2).sum(1)
            return Encoding(self.summarise(counts), inputs.history[:, :0], self.embed(inputs.queries))

    entry = parts.EncoderEntry(lambda plan, head: (Counts(plan.layout, plan.settings), DotProductHead), ("payoffs",))
    monkeypatch.setitem(parts.ENCODERS, "counts", entry)
    env = gym.make("Trial-v0", horizon=4, price=0.001)
    agent = TNDP("TNDPPolicy", env, tokens="counts", seed=0, batch_size=32)
    assert exact_value(env, agent.learn(4000)) > 0.58


def test_turning_one_aid_off_takes_along_what_depends_on_it():
    assert presets.make_settings(make_task("Trial-v0"), tries=1).explore == 0
    assert presets.make_settings(make_task("Screening-v0"), hints=False).designs
    with pytest.raises(BedError, match="layers=2 has no effect"):
        presets.make_settings(make_task("DecisionAL-v0"), tokens="arms", layers=2)
