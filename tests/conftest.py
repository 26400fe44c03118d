import gc
import os
import signal
from functools import cache

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ["MIRADA_CACHE_GB"] = "0"  # tests leave no packed weights in the user's cache

import hypothesis
import pytest
import tiny
from assistants import model_with
from downloads import skip_if_unreachable

import mirada

hypothesis.settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
hypothesis.settings.register_profile("emulated", hypothesis.settings.get_profile("quick"), max_examples=10)
hypothesis.settings.load_profile("quick")


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would the commands that tests start and interrupt."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """What the tests import stays to the end, so the garbage collector need not walk it again and again."""
    gc.freeze()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """name -> (folder, the transformers model that was saved there). Tests must change neither."""
    made = {}

    def get(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            made[name] = folder, tiny.save(name, folder)
        return made[name]

    return get


@pytest.fixture(scope="session")
def llama(saved):
    return mirada.load(saved("llama")[0])


@pytest.fixture(scope="session")
def templated(tmp_path_factory):
    """The name of a template in `templates/` -> a tiny chat model that has it."""
    return cache(lambda name: model_with(name, tmp_path_factory.mktemp("assistant")))


@pytest.fixture(scope="session")
def real():
    """Loads a Hub model, and keeps the last two."""
    loaded = {}

    def get(name):
        if name not in loaded:
            with skip_if_unreachable(name):
                loaded[name] = mirada.load(name)
            if len(loaded) > 2:
                del loaded[next(iter(loaded))]
        return loaded[name]

    return get
