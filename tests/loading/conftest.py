import functools

import pytest

from .checkpoints import quantize, save_plain


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """Gives the folder of a small BF16 model of some kind. Tests share it, and leave it as it is."""
    return functools.cache(lambda kind: save_plain(tmp_path_factory.mktemp("plain"), kind))


@pytest.fixture(scope="session")
def written(plain, tmp_path_factory):
    """Gives the folder of that model, as a library has quantized it."""
    return functools.cache(lambda kind, how: quantize(plain(kind), tmp_path_factory.mktemp("quantized"), how))
