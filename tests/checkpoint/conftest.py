from functools import cache

import pytest


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """The folder of a family's tiny 16-bit model. Tests share it and must not change it."""
    from .models import build

    @cache
    def save(family, fused=False):
        folder = tmp_path_factory.mktemp(family)
        build(family).save_pretrained(folder, save_original_format=not fused)
        return folder

    return save
