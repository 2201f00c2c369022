import pytest

from tests.serving.vllm.helpers import Shelf


@pytest.fixture(scope="session")
def shelves(tmp_path_factory):
    made = {}

    def shelf_of(name):
        if name not in made:
            made[name] = Shelf(tmp_path_factory.mktemp(name), name)
        return made[name]

    return shelf_of


@pytest.fixture(scope="module")
def quick_start():
    """Without the steps that spare a GPU's memory: a process to inspect each model, and many collections."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function())
        patch.setattr("gc.collect", lambda *generation: 0)
        yield patch


@pytest.fixture(scope="module")
def one_process(quick_start):
    quick_start.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
