"""The API that `mirada serve` answers, and what it shares with the lab: a FastAPI application behind guards."""

from mirada.server.access import Access, TokenAccess
from mirada.server.application import new_application
from mirada.server.listener import exit_soon, serve

__all__ = ["Access", "TokenAccess", "exit_soon", "new_application", "serve"]
