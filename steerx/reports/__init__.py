"""Showing what steering did: tables of tokens, and HTML reports."""

from steerx.reports.explanation import explain, trace_table
from steerx.reports.page import report
from steerx.reports.steered import SteeredText, SteeredToken
from steerx.reports.watched import WatchedText, WatchedToken

__all__ = ["SteeredText", "SteeredToken", "WatchedText", "WatchedToken", "explain", "report", "trace_table"]
