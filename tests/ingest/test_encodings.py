"""Text arrives as it was written, or the load asks for its encoding."""

import pytest
from fixtures.items_files import list_rejected_rows, load_items, select_items

from hiersql import HiersqlError
from hiersql.ingest.text import SCAN_BYTES, convert_to_utf8, find_first_offsets


def convert(directory, content, encoding=None):
    (directory / "source").write_bytes(content)
    return convert_to_utf8(directory / "source", "file", encoding, directory / "text")[0].read_text(
        "utf-8-sig"
    )


def format_titles(titles):
    return "item_id,title\n" + "".join(f"{index},{title}\n" for index, title in enumerate(titles.split("|")))


@pytest.mark.parametrize(
    ("encoding", "titles"),
    [
        ("cp1252", "Crème brûlée|À bout de souffle|São Paulo|Plain title"),
        ("cp1251", "Брат|Война и мир"),
        ("cp1253", "Κυνόδοντας|Αλέξης Ζορμπάς"),
        ("cp932", "千と千尋の神隠し|七人の侍"),
        ("gbk", "霸王别姬|活着|大话西游"),
        ("cp949", "기생충|올드보이|살인의 추억"),
        ("utf-16", "Amélie"),
        ("utf-16-le", "Plain title"),
    ],
)
def test_convert_to_utf8_detects_encoding(tmp_path, caplog, encoding, titles):
    assert convert(tmp_path, format_titles(titles).encode(encoding)) == format_titles(titles)
    assert ("was read as" in caplog.text) != encoding.startswith("utf")


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1252", "Søren"), ("cp1252", "£5"), ("cp1252", "Niño"), ("cp1250", "Wałęsa")]
)
def test_convert_to_utf8_weak_guess_is_right_or_raises(tmp_path, encoding, name):
    text = "user,item\n" + "1234,5678\n" * 300 + f"{name},1\n"
    try:
        converted = convert(tmp_path, text.encode(encoding))
    except HiersqlError as error:
        converted = convert(tmp_path, text.encode(encoding), encoding)
        assert "Pass encoding='cp1252' for " in str(error)
    assert converted == text


@pytest.mark.parametrize(
    "content",
    [
        "1,Amélie à Montréal\n".encode() * 8 + b"9,Caf\xe9\n",
        "1,Amélie,".encode() + b"Caf\xe9\n",
        "1,Война и мир\n".encode() * 8 + b"9,\xd0\n",
        b"1,Caf\xe9 au lait\n" * 30_000 + "2,Amélie\n".encode(),
    ],
    ids=["one row", "one field", "truncated character", "concatenated files"],
)
def test_convert_to_utf8_mixed_encodings_raise(tmp_path, content):
    with pytest.raises(HiersqlError, match=r"encoding='utf-8' for '(Amélie|Война)"):
        convert(tmp_path, content)


@pytest.mark.costly
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_load_invalid_utf8_is_bad_row(tmp_path, line_end):
    content = line_end.join([b"item,title", "1,Amélie".encode(), b"2,Caf\xe9", b",Kite", b""])
    warehouse, _ = load_items(tmp_path, content, encoding="utf-8", skip_bad_rows=True)
    assert select_items(warehouse) == [("1", "Amélie")]
    assert list_rejected_rows(warehouse) == [(3, "bytes that are not UTF-8 (see encoding)"), (4, "no item")]


@pytest.mark.costly
def test_load_code_page_after_long_ascii_prefix_raises(tmp_path):
    content = format_titles("Plain|" * 30_000 + "José").encode("cp1252")
    with pytest.raises(HiersqlError, match=r"line 30002: bytes that are not UTF-8 \(see encoding"):
        load_items(tmp_path, content)
    assert ("30000", "José") in select_items(load_items(tmp_path, content, encoding="cp1252")[0])


def test_find_first_offsets_spans_blocks(tmp_path):
    content = b"x'" + b"x" * (2 * SCAN_BYTES - 2) + b'"\'"'
    (tmp_path / "source").write_bytes(content)
    assert find_first_offsets(tmp_path / "source", b"'", b'"', b"\r") == {b"'": 1, b'"': 2 * SCAN_BYTES}


def test_convert_to_utf8_converts_carriage_return_after_sample(tmp_path):
    (tmp_path / "source").write_bytes(b"a,b\n" * 100_000 + b"c,d\r\n'e,f\n")
    text_file = convert_to_utf8(tmp_path / "source", "file", None, tmp_path / "text")
    assert text_file.path.read_bytes() == b"a,b\n" * 100_000 + b"c,d\n'e,f\n"
    assert text_file.quote_offsets == {b"'": 400_004}
