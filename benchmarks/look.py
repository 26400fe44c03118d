"""Mirada's page against BertViz's head view, on bert-base: the file's size, and the time to open it and to switch head.

    pip install --no-deps --target PEER bertviz
    npm install --prefix PEER d3@5.7.0 jquery@2.1.0 requirejs@2.3.6
    python -m benchmarks.look --bertviz PEER --tokens 64,128,512

BertViz loads those three scripts from the web. They are served from PEER here, so that no network time counts.
"""

import argparse
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from playwright.sync_api import Error, Page, Route, sync_playwright

import mirada

MODEL = "google-bert/bert-base-uncased"
SCRIPTS = {"require": "requirejs/require.js", "d3": "d3/dist/d3.min.js", "jquery": "jquery/dist/jquery.min.js"}
# A message that is posted from an animation frame arrives once that frame has been painted.
PAINTED = """() => new Promise((done) => requestAnimationFrame(() => {
  const channel = new MessageChannel();
  channel.port1.onmessage = () => done(true);
  channel.port2.postMessage(0);
}))"""
# What shows that a page is drawn, and what a user does to see another head.
DRAWN = {"Mirada": "canvas", "BertViz": "#attention line"}
SWITCH = {
    "Mirada": """(n) => {
      const select = document.querySelector(n % 2 ? "[data-key=head]" : "[data-key=layer]");
      Object.assign(select, { selectedIndex: n }).dispatchEvent(new Event("change"));
    }""",
    "BertViz": "(n) => document.querySelectorAll('svg > g:last-child > rect')[n].dispatchEvent(new Event('dblclick'))",
}


def write_mirada(model: mirada.Model, ids: list[int], path: Path) -> None:
    """All that `mirada look` writes."""
    tokens = mirada.views.tokens(model.tokenizer.decode(ids), model)
    (model.trace(ids) + model.positions() + model.diagram() + tokens).save(path)


def write_bertviz(model: mirada.Model, ids: list[int], path: Path) -> None:
    from bertviz import head_view

    trace = model.trace(ids)
    layers = torch.from_numpy(trace.attention())[:, None].unbind()
    path.write_text(head_view(layers, trace.tokens, html_action="return").data, encoding="utf-8")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def browse(name: str, page: Page, path: Path, switches: int) -> str:
    def show() -> None:
        page.goto(path.as_uri())
        page.wait_for_function("(drawn) => document.querySelector(drawn) !== null", arg=DRAWN[name])
        page.wait_for_function(PAINTED)

    def switch(number: int) -> float:
        """On the page's own clock, from the user's action to the painted frame."""
        work = f"({SWITCH[name]})(n); await ({PAINTED})();"
        timed = f"async (n) => {{ const start = performance.now(); {work} return performance.now() - start; }}"
        return page.wait_for_function(timed, arg=number).json_value()

    opening = seconds(show)
    if name == "Mirada":
        page.click("[data-key=tab-head]")
        page.wait_for_function(PAINTED)
    times = [switch(number) for number in range(1, switches + 1)]
    return f"opens in {opening:.2f} s, switches head in {statistics.median(times):.0f} ms (at most {max(times):.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bertviz", type=Path, help="the folder PEER; without it, only Mirada is measured")
    parser.add_argument("--no-mirada", action="store_true")
    parser.add_argument("--tokens", default="512")
    parser.add_argument("--switches", type=int, default=11, choices=range(1, 12))
    parser.add_argument("--patience", type=float, default=60, help="seconds to wait for a page")
    asked = parser.parse_args()
    writers = {} if asked.no_mirada else {"Mirada": write_mirada}
    if asked.bertviz:
        sys.path.append(str(asked.bertviz))
        writers["BertViz"] = write_bertviz

    def serve(route: Route) -> None:
        file = SCRIPTS[route.request.url.rpartition("/")[2].partition(".")[0]]
        route.fulfill(path=asked.bertviz / "node_modules" / file)

    model = mirada.load(MODEL)
    text = model.tokenizer.encode_many([Path(__file__).with_name("paragraphs.txt").read_text(encoding="utf-8") * 2])[0]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        for count in map(int, asked.tokens.split(",")):
            for name, write in writers.items():
                path, ids = Path(folder) / f"{name}-{count}.html", model.tokenizer.wrap(text[: count - 2]).ids
                writing = seconds(lambda: write(model, ids, path))  # noqa: B023 (called at once)
                print(
                    f"{name}, {len(ids)} tokens: {path.stat().st_size / 1e6:.1f} MB, written in {writing:.1f} s",
                    flush=True,
                )
                with playwright.chromium.launch(
                    executable_path=shutil.which("chromium"), args=["--disable-gpu"]
                ) as browser:
                    page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)
                    page.set_default_timeout(1000 * asked.patience)
                    page.route(re.compile("^http"), serve)
                    try:
                        print(" ", browse(name, page, path, asked.switches), flush=True)
                    except Error as error:
                        print("  fails:", error.message.splitlines()[0], flush=True)


if __name__ == "__main__":
    main()
