"""A run's learning curve, kept in its folder."""

from pathlib import Path

from pydantic import BaseModel

from bed_envs.support.files import read_document, to_json, write_atomically

KIND, VERSION = "bed-envs learning curve", 1
VALIDATIONS = 5  # in one run


class _Curve(BaseModel):
    points: list[tuple[int, float]]


class LearningCurve:
    """The validation scores in a folder's validation.json."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "validation.json"

    def points(self) -> list[tuple[int, float]]:
        """The steps trained and the mean final net utility, in order."""
        return read_document(self.path, KIND, VERSION, _Curve).points if self.path.exists() else []

    def add(self, steps: int, score: float) -> None:
        """Note a score. It replaces one at the same steps, from before the run was killed."""
        points = dict(self.points()) | {int(steps): float(score)}
        write_atomically(self.path, to_json(KIND, VERSION, {"points": sorted(points.items())}))
