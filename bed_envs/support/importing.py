"""Finding a user's code by its name."""

from pkgutil import resolve_name
from typing import Any

from bed_envs.support.errors import BedError


def import_object(name: str) -> Any:
    """The module or object called "module" or "module:name"."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        if isinstance(error, BedError):
            raise
        raise BedError(
            f"Can't import {name!r}: {error}. Check the name, and run from the folder that holds it."
        ) from error
