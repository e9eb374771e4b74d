from collections import ChainMap, UserDict
from types import MappingProxyType

import pytest


@pytest.mark.parametrize("mapping_type", [MappingProxyType, ChainMap, UserDict])
def test_any_mapping_is_sent_as_json(hookproof, mapping_type):
    inbox = hookproof.inbox()
    hookproof.send(inbox, mapping_type({"a": [mapping_type({"b": 1})]}))
    assert inbox.await_attempts()[0].body == b'{"a": [{"b": 1}]}'


@pytest.mark.parametrize("number", ["nan", "inf", "-inf"])
def test_non_finite_number_is_rejected(hookproof, number):
    with pytest.raises(ValueError, match=r"^payload: "):
        hookproof.send(hookproof.inbox(), {"amount": [float(number)]})


def test_value_with_no_json_form_is_rejected(hookproof):
    with pytest.raises(TypeError, match=r"^payload: JSON cannot represent this object"):
        hookproof.send(hookproof.inbox(), {"a": object()})
