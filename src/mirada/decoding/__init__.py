"""From logits to text. Nothing here knows more of a network than that it can be stepped."""

from mirada.decoding.beams import BeamSearch
from mirada.decoding.drafting import Speculation
from mirada.decoding.loop import Loop
from mirada.decoding.options import Options
from mirada.decoding.sampling import Sampling
from mirada.decoding.search import Branch, Feed, Search
from mirada.decoding.text import TextStream

__all__ = ["BeamSearch", "Branch", "Feed", "Loop", "Options", "Sampling", "Search", "Speculation", "TextStream"]
