"""Opening an address that holds a secret. Every user of a machine can read a browser's command line."""

import html
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

REDIRECT = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url={address}">
<title>Mirada</title>
<a href="{address}">{address}</a>
"""


@contextmanager
def opened_in_browser(address: str) -> Iterator[None]:
    """The browser is given a page that leads there, in a folder that only this user can read until the block ends."""
    with tempfile.TemporaryDirectory(prefix="mirada-lab-") as folder:
        page = Path(folder) / "open.html"
        page.write_text(REDIRECT.format(address=html.escape(address)), encoding="utf-8")
        threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
        yield
