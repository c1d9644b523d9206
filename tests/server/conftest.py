import pytest
import torch

from ..chat_models import save_chat_model
from .processes import serving

SCRIPTED = "tests.server.scripted"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def gpu_folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"), torch.bfloat16)


@pytest.fixture(scope="package")
def server(folder):
    """It runs three sequences, and lets three wait."""
    sizes = "--max-sequences", 3, "--max-queue", 3, "--max-tokens", 3 * 4096
    with serving(folder, *sizes, "--stall-timeout", 2, module=SCRIPTED) as running:
        yield running
        assert "Traceback" not in "".join(running.log)
