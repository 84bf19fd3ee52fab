import pytest

from lightning_cfg.errors import ConfigError
from lightning_cfg.utils.validation import check_bool, check_known_keys, check_misspelled_keys


def test_check_known_keys_unrelated_key_lists_known_keys():
    with pytest.raises(ConfigError, match=r"section has the unknown key 3\. Expected one of match, force"):
        check_known_keys(["match", 3], ("match", "force"), "section")


def test_check_misspelled_keys_only_similar_key_raises():
    with pytest.raises(ConfigError, match=r"'matche'\. Did you mean 'match'"):
        check_misspelled_keys(["batch_size", "match", "matche"], ("match",), "section")


@pytest.mark.parametrize("value", [1, "true", None])
def test_check_bool_other_type_raises(value):
    with pytest.raises(ConfigError, match=f"strict must be true or false, got {value!r}"):
        check_bool(value, "strict")
