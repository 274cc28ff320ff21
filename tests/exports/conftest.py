import functools

import pytest
from common_exports import DATA, MADE, make


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """From the name of a common export to its folder. Change nothing in it."""

    @functools.cache
    def folder_of(name):
        return make(name, tmp_path_factory.mktemp(name)) if name in MADE else DATA / name

    return folder_of
