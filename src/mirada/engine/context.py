"""What goes with a caller's work from a task down to the scheduler, without being an argument of every task."""

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(eq=False)
class RequestContext:
    """The server makes one for each HTTP request."""

    cache_scope: bytes | None = None  # its prompts are kept for later requests of this scope; with None, only chats are
    cancelled: bool = False
    tokens: Counter[str] = field(default_factory=Counter)  # "prompt", of which "cached", and "generated"
    first_token_at: float | None = None


current_context: ContextVar[RequestContext | None] = ContextVar("current_context", default=None)
