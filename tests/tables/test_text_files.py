import warnings

import pytest

from kvgrove.errors import InvalidRequest
from kvgrove.tables import text_files

TEXTS = ["t\n£5\n", "Schön, Größe übel\n", "review\nПрекрасно\n", "a,b\n1,😊\n", "x\n½ ± § ™\n "]


@pytest.fixture
def read(tmp_path):
    def read_bytes(content, encoding=None):
        (tmp_path / "rows").write_bytes(content)
        return text_files.read_text(str(tmp_path / "rows"), encoding)

    return read_bytes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_without_a_warning_however_short(read, encoding):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [read(text.encode(encoding)) for text in ["", *TEXTS]] == ["", *TEXTS]


def test_windows_1252_is_read_with_a_warning_however_late_it_shows(read):
    text = "a plain line\n" * 100_000 + "Café, “très bon”\n"
    with pytest.warns(UserWarning, match="read as Windows-1252.*--encoding"):
        assert read(text.encode("cp1252")) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("id,text\n1,Деньги списали дважды\n2,Где посылка?\n", "cp1251"),
        ("id,text\n1,Πού είναι το δέμα μου\n", "cp1253"),
        ("id,text\n1,我的包裹在哪里\n", "gbk"),
        ("id,text\n1,Where is my parcel?\n", "utf-16-le"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(read, text, encoding):
    with pytest.raises(InvalidRequest, match="--encoding"):
        read(text.encode(encoding))
    assert read(text.encode(encoding), encoding) == text


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"review\nGood\0\0", None, "line 2: a byte here is zero"),
        (b"id,text\n1,It is late.\0\n2,Where is it now?\n\n", None, "line 2: a byte here is zero"),
        (b"review\ncaf\xe9\n", "utf-8", "line 2: .* not text in utf-8"),
        ("review\nGood\n".encode("utf-16")[:-1], None, "not clearly text"),
        (b"%PDF-1.7\n\x81\x8d\0 ", None, "not clearly text"),
    ],
)
def test_what_is_no_text_is_refused(read, content, encoding, message):
    with pytest.raises(InvalidRequest, match=message):
        read(content, encoding)
