import typing
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch

from bed_agents import make_agent
from bed_envs import BedError, make_task
from bed_envs.support.seeding import stream
from bed_eval import compare


def test_the_adapter_gives_a_tiny_pfns_probability_of_improvement(tmp_path):
    pytest.importorskip("pfns")
    from pfns.model.bar_distribution import BarDistributionConfig
    from pfns.model.transformer_config import TransformerConfig

    torch.manual_seed(0)
    borders = torch.linspace(-4, 4, 17)
    model = TransformerConfig(
        criterion=BarDistributionConfig(borders=borders.tolist()), emsize=8, nhid=8, nlayers=1
    ).create_model()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    torch.save(model.eval(), tmp_path / "tiny.pt")
    task = make_task("TopK-v0", n_candidates=20, horizon=2)
    state, name = task.sample(1, stream(0, "test")).state, f"pfns4bo:path={tmp_path / 'tiny.pt'}"
    pool, y = state.candidates[0], (state.history_y[0] - state.history_y.mean()) / state.history_y.std()
    unit = (pool - pool.amin(0)) / (pool.amax(0) - pool.amin(0))
    with torch.no_grad():
        logits = torch.cat(
            [model(x=unit[state.history_row[0]][None], y=y[None, :, None], test_x=x[None, None])[0] for x in unit]
        )
        expected = logits.softmax(1) @ ((borders[1:] - y.max()) / 0.5).clamp(0, 1)
        torch.testing.assert_close(make_agent(name, task).score(state)[0], expected, atol=1e-4, rtol=0)
    assert not compare(task, [name], 2).failures


class Positional(torch.nn.Module):
    """The calling convention of pfns4bo's TransformerModel: three tensors by position, with the sequence first."""

    def __init__(self):
        super().__init__()
        self.criterion = SimpleNamespace(pi=lambda logits, best: logits[..., 0] - best)

    def forward(self, *args, **kwargs):
        if len(args) == 3:
            x, y, designs = args
            assert x.shape[1] == y.shape[1] == designs.shape[1] == 1
            return designs + y.max()


def test_the_published_calling_convention(tmp_path, monkeypatch):
    (tmp_path / "model.pt").touch()
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: Positional())
    task = make_task("TopK-v0", n_candidates=600, horizon=2)
    state = task.sample(2, stream(0, "test")).state
    scores = make_agent(f"pfns4bo:path={tmp_path / 'model.pt'}", task).score(state)
    assert scores.argmax(1).tolist() == state.candidates[..., 0].argmax(1).tolist()


def test_the_published_class_gives_its_authors_probability_of_improvement(tmp_path, monkeypatch):
    pytest.importorskip("pfns4bo")
    monkeypatch.setattr(torch.nn.modules.transformer, "Optional", typing.Optional, raising=False)
    from pfns4bo import bar_distribution, encoders, transformer
    from pfns4bo.scripts.acquisition_functions import general_acq_function

    torch.manual_seed(0)
    encoder = encoders.VariableNumFeaturesEncoder(torch.nn.Linear(6, 8), 6)
    options = {"y_encoder": torch.nn.Linear(1, 8), "decoder_dict": {"standard": (None, 16)}}
    model = transformer.TransformerModel(encoder, 8, 2, 8, 1, **options).eval().requires_grad_(False)
    model.criterion = bar_distribution.FullSupportBarDistribution(torch.linspace(-4, 4, 17))
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    torch.save(model, tmp_path / "tiny.pt")
    task, name = make_task("TopK-v0", n_candidates=20, horizon=2), f"pfns4bo:path={tmp_path / 'tiny.pt'}"
    state = task.sample(1, stream(0, "test")).state
    pool = state.candidates[0]
    unit = (pool - pool.amin(0)) / (pool.amax(0) - pool.amin(0))
    options = {"acq_function": "pi", "apply_power_transform": False, "znormalize": True, "return_actual_ei": True}
    expected = general_acq_function(model, unit[state.history_row[0]], state.history_y[0], unit, **options)
    torch.testing.assert_close(make_agent(name, task).score(state)[0], expected, atol=1e-5, rtol=0)
    with pytest.raises(BedError, match="up to 6 columns"):
        make_agent(name, make_task("TopK-v0", dim=7))


def test_nothing_is_downloaded_or_unpickled_unasked(tmp_path):
    pytest.importorskip("pfns")
    (tmp_path / "bad.pt").write_text("no model")
    for name, message in [
        ("pfns4bo", "download=true"),
        ("pfns4bo:path=absent.pt", "not a file"),
        (f"pfns4bo:path={tmp_path / 'bad.pt'}", "Can't load"),
    ]:
        with pytest.raises(BedError, match=message):
            make_agent(name, "TopK-v0")


def test_our_own_pfn_beats_random_search():
    assert (
        compare(gym.make("TopKMixed-v0", dim=4, horizon=10), ["pfn-pi", "random"], 100)
        .difference("pfn-pi", "random")
        .low
        > 0
    )
