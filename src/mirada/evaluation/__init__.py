"""Measuring a model on labelled data. Only `scoring` calls a model; the readers and metrics stand alone."""

from mirada.evaluation.examples import Example, Layout, Span
from mirada.evaluation.reading import TASKS, read_examples
from mirada.evaluation.scoring import default_model, evaluate, score

__all__ = ["TASKS", "Example", "Layout", "Span", "default_model", "evaluate", "read_examples", "score"]
