import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.helpers import device


@pytest.fixture(scope="package")
def elsewhere():
    """Calls a function in the process that has the test device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), device.install) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()
