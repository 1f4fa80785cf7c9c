from functools import cache

import pytest

from tests.pruner.models.transformers.folders import make_folder


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Makes each folder once. Tests must leave it as it is, and give lists as tuples."""

    @cache
    def folder(kind, architecture=None, **settings):
        home = tmp_path_factory.mktemp(kind)
        settings = {k: list(v) if isinstance(v, tuple) else v for k, v in settings.items()}
        return make_folder(home, kind, architecture=architecture, **settings)

    return folder
