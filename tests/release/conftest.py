import shutil
import sys
from pkgutil import resolve_name

import gymnasium as gym
import pytest


@pytest.fixture
def clone(tmp_path, monkeypatch, small_data, root):
    """A folder like a user's clone. What a page registers is forgotten afterwards."""
    shutil.copytree(root / "examples", tmp_path / "examples")
    (tmp_path / "data").symlink_to(small_data)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("bed_agents.core.registry._AGENTS", dict(resolve_name("bed_agents.core.registry:_AGENTS")))
    known, imported = set(gym.registry), set(sys.modules)
    yield
    for env_id in set(gym.registry) - known:
        del gym.registry[env_id]
    for name in set(sys.modules) - imported:
        if name.startswith("examples."):  # its next import must register its task again
            del sys.modules[name]
