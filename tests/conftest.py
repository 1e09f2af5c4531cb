import os
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from synthetic import quick, write_decathlon
from synthetic_tables import people, quick_sequence, quick_table, visits, write_table
from voxsight import train

# The tests run in two processes, whose threads would otherwise spin against each other.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("VOXSIGHT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"No real data at {folder}; set VOXSIGHT_TEST_DATA.")
    return folder


@pytest.fixture(scope="session")
def blobs(tmp_path_factory):
    """A small Decathlon folder. Tests that change it use `own_blobs`."""
    return write_decathlon(tmp_path_factory.mktemp("blobs"))


@pytest.fixture
def own_blobs(tmp_path):
    return write_decathlon(tmp_path / "data")


@pytest.fixture(scope="session")
def trained(blobs, tmp_path_factory):
    """A run that has learned the blobs well."""
    return train(quick(blobs, tmp_path_factory.mktemp("trained"), num_epochs=4, steps_per_epoch=40))


@pytest.fixture(scope="session")
def people_folder(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("people"), people())


@pytest.fixture(scope="session")
def visits_folder(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("visits"), visits())


@pytest.fixture(params=["segmentation", "scalar", "sequence"])
def any_kind(request):
    """Makes a quick config of each kind from an output folder and fields."""
    make, data = {
        "segmentation": (quick, "blobs"),
        "scalar": (quick_table, "people_folder"),
        "sequence": (quick_sequence, "visits_folder"),
    }[request.param]
    return partial(make, request.getfixturevalue(data))
