"""Agents for the environments of `bed_envs`: TNDP, the baselines, and ask/tell on your own table."""

import lazy_loader

import bed_envs  # noqa: F401 (it registers the envs)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("MaskableTNDPPolicy")  # it needs sb3-contrib, which `import *` must not
