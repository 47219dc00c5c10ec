"""The path under which a stock algorithm's zip from release 0.1.0 pickles its layout."""

from bed_envs.core.layout import Layout as Layout
