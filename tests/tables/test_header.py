"""No line of a table is lost: it is a record, or it is counted, or the file is refused."""

import re

import pytest
from hypothesis import event, given, seed, settings
from hypothesis import strategies as st

from kvgrove.errors import InvalidRequest
from kvgrove.tables.records import open_records


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "rows.csv"

    def read_table(content, *fields, **keywords):
        path.write_bytes(content.encode())
        with open_records(str(path), fields, **keywords) as records:
            return [list(record.cells.values()) for record in records], records.skipped

    return read_table


@pytest.mark.parametrize("fields", [["text"], []])
@pytest.mark.parametrize(
    "content",
    [
        "id,type,text\n1,image,A photo,\n2,text,Hello,\n3,text,Bye,\n",
        "id,type,text,note\n1,image,A photo\n2,text,Hello\n3,text,Bye\n",
    ],
)
def test_a_cell_that_equals_a_field_does_not_become_the_header(read, content, fields):
    rows, skipped = read(content, *fields)
    assert ([row[2] for row in rows], skipped) == (["A photo", "Hello", "Bye"], "")


@pytest.mark.parametrize(
    "content",
    [
        "id,text,kind\n1,Hello,note\n2,Fine,review\n3,Bye,note\n",
        "id,text,kind\n\n2,Fine,review\n3,Bye,note\n",
        "id,text\n1\n2\nreview\n3\n",
        "text\nHello\nFine\nreview\nBye\n",
        "id,text,kind\n1,a,b\n2,c,d\n\nid,review,kind,n\n" + "1,a,b,c\n" * 9,
    ],
)
def test_lines_that_look_like_a_table_are_never_skipped(read, content):
    with pytest.raises(InvalidRequest, match=r"line 1 has no column 'review'.* --header-line \d"):
        read(content, "review")


@pytest.mark.parametrize(
    "above",
    [
        "March\n",
        "March,,\n,,\n",
        ",March,\n",
        "Shop\nMarch 2024\n\n",
        "# Source: shop\n",
        "```csv\n",
    ],
)
@pytest.mark.parametrize("fields", [["review"], []])
def test_a_title_is_skipped_and_counted(read, above, fields):
    rows, skipped = read(above + "id,review,kind\n1,Good,a\n2,Bad,b\n", *fields)
    count = above.count("\n")
    assert rows == [["1", "Good", "a"], ["2", "Bad", "b"]]
    assert f"{count} above the header at line {count + 1}" in skipped


@pytest.mark.parametrize(
    "above",
    [
        "Exported on March 3, 2024\n",
        "Texts, March\n",
        "Exported,2024-03-03\n",
        "Shop\nAccount,1234\nFrom,March\nTo,April\nBy,Kim\n\n",
    ],
)
@pytest.mark.parametrize("fields", [["review"], []])
def test_a_line_of_several_cells_is_skipped_only_with_the_flag(read, above, fields):
    content = above + "id,review\n1,Good\n2,Bad\n"
    with pytest.raises(InvalidRequest, match=r"line \d.*--header-line"):
        read(content, *fields)
    rows, _ = read(content, *fields, header_line=above.count("\n") + 1)
    assert rows == [["1", "Good"], ["2", "Bad"]]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("id,text,\n1,Late,called\n2,Lost,\n", [["1", "Late", "called"], ["2", "Lost", ""]]),
        (",text\n0,Late\n1,Lost\n", [["0", "Late"], ["1", "Lost"]]),
        ('answer\nfirst\n""\nthird\n""\n', [["first"], [""], ["third"], [""]]),
        ("text\nGood\nBad, very\nFine\n", [["Good"], ["Bad, very"], ["Fine"]]),
        ("Sales, March\n\nid;price\n1;2,5\n2;3,5\n", [["1", "2,5"], ["2", "3,5"]]),
        ("id,tags\n1,a;b\n2,c;d\n", [["1", "a;b"], ["2", "c;d"]]),
        ('| id | text |\n|---|---|\n| 1 | "Fine" film |\n', [["1", '"Fine" film']]),
    ],
)
def test_a_clear_table_needs_no_flag_and_no_field(read, content, rows):
    assert read(content)[0] == rows


@pytest.mark.parametrize(
    "content",
    [
        "text,\nLate,called\nLost,mailed\n",
        "text,\nLate,n/a\nLost,3\nWet,4\n",
        "name\nSmith,John\nDoe,Jane\n",
        "price\n1,5\n2,5\n3,5\n",
        "text\n\nGood, really\nBad, very\n",
        "1,Good\n2,Bad\n",
        '"remark"\t"nights"\n"1"\t"cold"\t2\n"2"\t"kind"\t5\n',
        "# Source: shop\ntext\nGood\n",
    ],
)
def test_a_line_that_could_be_a_row_never_becomes_the_header(read, content):
    with pytest.raises(InvalidRequest, match=r"line \d.*--header-line"):
        read(content)


def test_where_two_lines_could_be_the_header_the_user_says_which(read):
    content = "review\nnice, review\nfine, really\n"
    with pytest.raises(InvalidRequest, match=r"line 1 and line 2.*--header-line"):
        read(content, "review")
    assert read(content, "review", header_line=1)[0] == [["nice, review"], ["fine, really"]]
    assert read(content, "review", header_line=2)[0] == [["fine", "really"]]
    with pytest.raises(InvalidRequest, match="line 9: there is no header"):
        read(content, "review", header_line=9)


def test_one_column_whose_cells_all_have_a_comma_is_read_by_its_name_or_line(read):
    content, rows = "text\nGood, really\nBad, very\n", [["Good, really"], ["Bad, very"]]
    assert read(content, "text")[0] == read(content, header_line=1)[0] == rows
    with pytest.raises(InvalidRequest, match=r"header has one cell.*--header-line 1"):
        read("text\n1,Good\n2,Bad\n", "text")


@pytest.mark.parametrize(
    ("content", "count"),
    [
        ("\ufeffid,review\r\n1,Good\r\n\ufeffid,review\r\n2,Bad\r\n", "1 repeating the header"),
        ('\ufeff"id","review"\n1,Good\n\ufeff"id","review"\n2,Bad\n', "1 repeating the header"),
        ("\ufeffreview\nGood\n\ufeffreview\nBad\n", "1 repeating the header"),
        ("id,review\n1,Good\nid,review,\n2,Bad\n", "1 repeating the header"),
        ("March,\nid,review\n1,Good\nMarch,\n,\nid,review\n2,Bad\n", "Skipped 4 lines"),
        ("March\nid,review\n1,Good\n\ufeffApril\nid,review\n2,Bad\n", "1 titles"),
        ("| id | review |\n|---|:--:|\n| 1 | Good |\n| 2 | Bad |\n", "1 Markdown"),
        ("Notes\n\nid | review\n--- | ---\n1 | Good\n2 | Bad\n", "Skipped 3 lines"),
        ("| review |\n| - |\n| Good |\n\n| Bad |\n", "1 Markdown, 1 empty"),
    ],
)
def test_joined_files_and_markdown_give_only_their_rows(read, content, count):
    rows, skipped = read(content, "review")
    assert [row[-1] for row in rows] == ["Good", "Bad"]
    assert count in skipped


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,review\n1,Good\nreview,id\nBad,2\n", "line 3 looks like the header"),
        ("March\nid,review\n1,Good\nApril\nid,review\n2,Bad\n", "line 4 .* a title or a row"),
    ],
)
def test_a_join_that_could_be_read_two_ways_is_refused(read, content, message):
    with pytest.raises(InvalidRequest, match=message):
        read(content, "review")
    assert len(read(content, "review", header_line=content.count("March") + 1)[0]) == 3


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize("between", ["", "3,Good\n"])
def test_a_quote_that_may_join_rows_is_refused_until_a_flag_decides(read, separator, between):
    content = f'id,review\n1,Fine\n2,"Odd\n{between}4,About 5"\n'.replace(",", separator)
    with pytest.raises(InvalidRequest, match=r"line 3: a quote opens here.*--no-quotes"):
        read(content, "review")
    apart = read(content, "review", quotes=False)[0]
    assert (apart[1][1], apart[-1][1], len(apart)) == ('"Odd', 'About 5"', 3 + bool(between))
    assert len(read(content, "review", quotes=True)[0]) == 2
    assert len(read(f'id{separator}review\n1{separator}"Hi\nThanks, Kim"\n', "review")[0]) == 1


NAMES = ["id", "text", "kind", "review"]
CELLS = [
    *NAMES,
    "Text",
    "",
    "7",
    "2.5",
    "a, b",
    "a,b",
    "x;y",
    'say "hi"',
    '"open',
    '5"',
    "two\nlines",
]


@st.composite
def tables(draw):
    """A file as a program or a person writes it, its header and its rows."""
    header = draw(st.permutations(NAMES))[: draw(st.integers(1, 4))]
    separator, width = draw(st.sampled_from(",;\t|")), len(header)
    is_quoted = draw(st.booleans()) or (separator != "\t" and width > 1)
    cells = [c for c in CELLS if is_quoted or (c and "\n" not in c)]
    shapes = ["whole", "whole", "long", "short", "unnamed"] if width > 1 else ["whole"]
    shape = draw(st.sampled_from(shapes))
    if not is_quoted and (width == 1 or shape == "long"):
        cells.remove('5"')  # After '"open', it could give the bytes of a correctly quoted file.
    row = st.lists(st.sampled_from(cells), min_size=width, max_size=width)
    rows = draw(st.lists(row.filter(lambda r: not set(r) <= set(header)), min_size=2, max_size=6))

    def line(cells):
        special = re.compile(f'["\n{separator}]' if is_quoted else "(?!)")
        quoted = ['"' + c.replace('"', '""') + '"' if special.search(c) else c for c in cells]
        return (separator.join(quoted) if any(cells) else separator.join(['""'] * width)) + "\n"

    if shape in ("short", "unnamed"):
        rows[0][-1] = "x"
        header = header[:-1]
    written = header + {"long": ["note"], "unnamed": [""]}.get(shape, [])
    titles = ["", "", "March\n", "March\n\n", f"All{separator}\n", "Shop\nMay 3, 2024\n\n"]
    content = draw(st.sampled_from(titles if len(header) > 1 else [""])) + line(written)
    gaps = ["", "", "", "\n", separator * (width - 1) + "\n"]
    content += "".join(line(r) + draw(st.sampled_from(gaps)) for r in rows)
    return content, header, [r + [""] * (shape == "long") for r in rows]


@seed(24)
@settings(max_examples=300)
@given(tables(), st.booleans())
def test_a_table_gives_exactly_its_rows_or_is_refused_with_a_line(read, table, names_a_field):
    content, header, rows = table
    refusal = None
    try:
        found, _ = read(content, *header[:names_a_field])
    except InvalidRequest as error:
        refusal = str(error)
    event("refused" if refusal else "read")
    if refusal:
        assert re.search(r"line \d", refusal)
        assert re.search("--header-line|--no-quotes", refusal), content
    else:
        assert found == rows


def test_titles_above_a_short_table_with_tabs_are_not_read_as_one_column(read):
    with pytest.raises(InvalidRequest, match="--header-line"):
        read('Shop\nMay 3, 2024\n\nid\ttext\n1\tGood\n"open\t5"\n')
