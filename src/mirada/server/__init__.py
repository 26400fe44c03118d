"""What Mirada's web applications share: a FastAPI application behind guards, served on loopback."""

from mirada.server.application import new_application, serve

__all__ = ["new_application", "serve"]
