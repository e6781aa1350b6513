import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ferrolane


@pytest.fixture
def installed():
    ferrolane.install()
    yield
    ferrolane.uninstall()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def dask_on_one_thread():
    with pytest.importorskip("dask").config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def python(tmp_path):
    """Runs a new interpreter in an empty folder, with none of our variables but those given."""

    def run(*arguments, stdin="", timeout=120, **variables):
        env = {name: value for name, value in os.environ.items() if "FERROLANE" not in name}
        for name in ("OMP_NUM_THREADS", "PYTEST_ADDOPTS"):
            env.pop(name, None)
        return subprocess.run(
            [sys.executable, *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=env | variables,
            timeout=timeout,
            check=False,
        )

    return run


@pytest.fixture(scope="session")
def driver_folder(tmp_path_factory):
    """A folder whose libcuda.so.1 is `fake_driver.c`."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("fake_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    return folder
