import gc
import os
import sys
from pathlib import Path

import matplotlib
import pytest
import torch

from gaugelab.callbacks import scheduled
from gaugelab.cli.runs import adapters, record

os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks the libraries' millions of objects


@pytest.fixture(autouse=True)
def _seed_and_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    """Every test starts from one seed, in an empty folder, with its own copy of the environment."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["gaugelab"])
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setenv("MPLCONFIGDIR", matplotlib.get_cachedir())  # or fonts are listed anew
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    environment = dict(os.environ)
    yield
    if torch.distributed.is_initialized():  # Lightning leaves its group until the process ends
        torch.distributed.destroy_process_group()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(autouse=True)
def _render_figures_only_on_request(request, monkeypatch):
    """Rendering is most of a tiny run's time. Figures are still built."""
    if not request.node.get_closest_marker("figures"):
        for module in (scheduled, record, adapters):
            monkeypatch.setattr(module, "publish_figure", lambda *_: None)


@pytest.fixture
def real_data():
    if "GAUGELAB_DATA" not in os.environ:
        pytest.skip("GAUGELAB_DATA does not name a folder of real data")
    return Path(os.environ["GAUGELAB_DATA"])
