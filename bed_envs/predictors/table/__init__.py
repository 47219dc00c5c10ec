"""The model of real tables: a GP that copes with skewed columns and outcomes, categories, outliers and failed runs."""

from bed_envs.predictors.table.failures import avoiding_failures, chance_to_work
from bed_envs.predictors.table.model import TableGP, TablePosterior
from bed_envs.predictors.table.outcomes import Forecast, gross_outliers

__all__ = ["Forecast", "TableGP", "TablePosterior", "avoiding_failures", "chance_to_work", "gross_outliers"]
