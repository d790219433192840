"""Values are counted without parsing, wherever strings and slices happen to end."""

import json

import pytest

from omnitriton.protocol import counts


@pytest.mark.parametrize("text", ["", ",[{" * 40, '",', "\\", '\\",' * 9, "é,\n"])
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_what_is_inside_a_string_is_not_counted(monkeypatch, text, size):
    monkeypatch.setattr(counts, "MOST_VALUES", 20)
    monkeypatch.setattr(counts, "SLICE", size)
    fits = [{text: text}] * 10
    assert not counts.has_too_many_values(json.dumps(fits))
    assert counts.has_too_many_values(json.dumps([*fits, 0]).encode())
