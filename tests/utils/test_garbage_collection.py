import gc
from concurrent.futures import ThreadPoolExecutor

from lightning_cfg.utils.garbage_collection import defer_garbage_collection


def get_threshold_inside_block():
    with defer_garbage_collection(), defer_garbage_collection():
        assert gc.isenabled()
        return gc.get_threshold()


def test_deferral_main_thread_restores_threshold():
    original = gc.get_threshold()
    assert get_threshold_inside_block()[0] > original[0]
    assert gc.get_threshold() == original


def test_deferral_other_thread_changes_nothing():
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(get_threshold_inside_block).result() == gc.get_threshold()
