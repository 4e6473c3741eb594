"""Says what the library makes of a model."""

from kfac_tags.report.table import Report, explain

__all__ = ["Report", "explain"]
