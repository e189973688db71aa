"""Answer extraction and verification. docs/answers.md states the rules."""

from d3gen.answers.extraction import extract_answer
from d3gen.answers.verifier import check_answer

__all__ = ["check_answer", "extract_answer"]
