"""A TNDP's files, and what keeps those of earlier releases working."""

from bed_agents.tndp.storage.files import CARD, KIND, read, read_card

__all__ = ["CARD", "KIND", "read", "read_card"]
