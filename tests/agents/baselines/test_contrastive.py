"""`static` and `dad`: their files, and results of several numbers."""

import pytest
import torch
from torch.distributions import Bernoulli, Independent, Normal

from bed_agents import Live, make_agent
from bed_envs import BedError, ModelTask


def two_peaks(centre=1.0, noise=lambda mean: Normal(mean, 0.5), spread=1.0, **terms):
    """The first number is noise alone. The second tells most at the `centre`."""

    def likelihood(a, x):
        signal = 3 * a * torch.exp(-((x[..., 0] - centre) ** 2))
        return Independent(noise(torch.stack([0 * signal, signal], -1)), 1)

    terms = {"bounds": [(-3, 3)], "estimate": lambda a: a, "horizon": 2, "n_particles": 64} | terms
    return ModelTask(Normal(0.0, spread), likelihood, **terms)


@pytest.mark.parametrize("noise", [lambda mean: Normal(mean, 0.5), lambda mean: Bernoulli(logits=mean)])
def test_a_plan_for_results_of_several_numbers_goes_to_the_informative_design(noise):
    assert Live(two_peaks(noise=noise, bounds=None, candidates=[-2.0, 1.0, 3.0]), "static").ask() == 1.0
    for name in "static", "dad":
        live = Live(task := two_peaks(noise=noise), make_agent(name, task, steps=3))
        live.tell(live.ask(), [0, 1])
        assert live.ask() == pytest.approx(1.0, abs=0.5)


@pytest.mark.parametrize("name", ["static", "dad"])
def test_a_saved_policy_serves_any_decision_and_no_other_model(name, tmp_path):
    make_agent(name, two_peaks(), steps=0).save(path := tmp_path / "policy.safetensors")
    assert make_agent(name, two_peaks(estimate=abs, cost=lambda x: 4 + x[..., 0]), path=path).card["steps"] == 0
    for edit in {"centre": 1.1}, {"spread": 2.0}, {"bounds": [(-3, 4)]}:
        with pytest.raises(BedError, match="model has changed"):
            make_agent(name, two_peaks(**edit), path=path)
