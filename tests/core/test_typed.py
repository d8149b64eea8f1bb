import pytest

from oracle.core import typed
from oracle.declare import UsageError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    text = "caf\xe9 \xb1 1\xa0\u20ac\n<meta charset='koi8-r'>\n"
    (path := tmp_path / "file").write_bytes(text.replace("\n", end).encode(encoding))
    assert typed.read_text(path) == text


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("n = 1ZEROS", typed.read_toml),
        ("n = [0x1ZEROS]", typed.read_toml),
        ('{"n": 1ZEROS}', lambda path: typed.read_json(path, "a config")),
        ('{"n": 1ZEROS}', lambda path: typed.read_record(path, "a case")),
    ],
)
def test_a_number_of_5000_digits_is_a_usage_error(tmp_path, text, read):
    (path := tmp_path / "file").write_text(text.replace("ZEROS", "0" * 5000))
    with pytest.raises(UsageError, match=r"file is .*digits"):
        read(path)
