"""The per-frame result, and the writer and reader of result directories. Imports no torch."""

from surgseg.inference.results.reading import Results, read_results
from surgseg.inference.results.result import Result
from surgseg.inference.results.saving import save_results
from surgseg.inference.results.study import write_study
from surgseg.inference.results.summary import read_summary

__all__ = ["Result", "Results", "read_results", "read_summary", "save_results", "write_study"]
