import pytest

from steerx._support.terminal import harmless, table


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("a\x1b[2Jb\x1b]0;title\x07", r"a\x1b[2Jb\x1b]0;title\x07"),
        ("\x9b31m over\rwritten\x08", r"\x9b31m over\rwritten\x08"),
        ("abc\u202edef", r"abc\u202edef"),
        ("two\r\nlines\tand 👩‍👩‍👧 שלום", "two\nlines\tand 👩‍👩‍👧 שלום"),
    ],
)
def test_only_what_commands_a_terminal_is_spelt_out(text, shown):
    assert harmless(text) == shown
    assert harmless(shown) == shown


def test_a_table_aligns_wide_characters_and_leaves_numbers_as_written():
    shown = table([["日本", "1.50"], ["\x1b[1m", "007"]], ["name", "n"], numbers_from=1)
    assert shown.splitlines() == ["name        n", "日本     1.50", r"\x1b[1m   007"]


def test_prose_is_wrapped():
    lines = table([["word " * 20, ""], ["", "1"]], ["plain", "steered"], wrap=20).splitlines()
    assert "".join(lines).count("word") == 20
    assert max(map(len, lines)) <= 47
    assert table([], ["a", "b"]) == "a  b"
