"""The API that `mirada serve` answers, and what it shares with the lab: a FastAPI application behind guards."""

from mirada.server.access import Access
from mirada.server.application import new_application, serve

__all__ = ["Access", "new_application", "serve"]
