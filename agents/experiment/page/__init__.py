"""The HTML report on a campaign."""
