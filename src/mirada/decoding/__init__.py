"""From logits to text. Nothing here knows more of a network than that it can be stepped."""

from mirada.decoding.beams import BeamSearch
from mirada.decoding.options import Options
from mirada.decoding.request import Feed, Request, Sequence
from mirada.decoding.sampling import Sampling
from mirada.decoding.speculation import Speculation
from mirada.decoding.text import TextStream

__all__ = ["BeamSearch", "Feed", "Options", "Request", "Sampling", "Sequence", "Speculation", "TextStream"]
