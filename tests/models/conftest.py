import pytest

from tests.support.families import write_family


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    """family_folder(name, **config fields) is a tiny model's folder, written once."""
    folders = {}

    def folder(family, **fields):
        key = repr((family, fields))
        if key not in folders:
            folders[key] = write_family(tmp_path_factory.mktemp(family), family, **fields)
        return folders[key]

    return folder
