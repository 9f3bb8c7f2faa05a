import csv
import gzip
import io
import random

import pytest

import toolkit as tk
from tests.support.tasks import INPUTS
from toolkit.data import files

CLEAN = 'text,label\n"Café, then\nhome",yes\n"A ""big"" one",no\nplain,yes\n'
ROWS = [
    {"text": "Café, then\nhome", "label": "yes"},
    {"text": 'A "big" one', "label": "no"},
    {"text": "plain", "label": "yes"},
]


def saved(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def test_a_clean_file_gives_its_rows_with_the_lines_where_they_start(read):
    assert read("a.csv", CLEAN) == ROWS
    assert read.places == ["a.csv, line 2", "a.csv, line 4", "a.csv, line 5"]
    assert not read.events


def test_words_for_nothing_and_numbers_stay_text(read):
    cells = ["NA", "null", "None", "nan", "007", "1e3", "true", " spaced "]
    assert read("a.csv", saved([["text", "label"], *zip(cells, cells, strict=True), ["x", ""]])) == [
        *({"text": cell, "label": cell} for cell in cells),
        {"text": "x", "label": ""},
    ]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_byte_order_mark_an_encoding_or_line_ends_change_nothing(read, encoding, newline):
    assert read("a.csv", CLEAN.replace("\n", newline).encode(encoding)) == ROWS
    assert sum(read.events.values()) == (encoding == "cp1252")


def test_a_central_european_file_is_read_right(read):
    content = (INPUTS / "polish-cp1250.csv").read_bytes()
    assert read("a.csv", content) == list(csv.DictReader(content.decode("cp1250").splitlines()))
    assert read("a.csv", encoding="cp1252")[0]["text"].startswith("Proszê")


@pytest.mark.parametrize(
    "head", ["plain", '<meta charset="iso-8859-1">', "~{<:Ky2;S{#,NpJ)l6HK!#~}", "+ADw-b+AD4-", "\x1b[31m", "GIF89a"]
)
@pytest.mark.parametrize("blocks", [0, 2, 9])
def test_utf8_is_read_right_whatever_comes_before_its_first_accent(read, monkeypatch, head, blocks):
    monkeypatch.setattr(files, "BLOCK_BYTES", 64)
    monkeypatch.setattr(files, "SEARCHED_BLOCKS", 4)
    text = head + "a" * (64 * blocks + 63 - len(head)) + "é"  # the accent straddles two blocks
    assert read("a.txt.gz", gzip.compress(text.encode()), "documents") == [{"text": text}]


def test_a_late_accent_in_another_encoding_is_read_right_or_refused(read, monkeypatch):
    text = "plain line\n" * 30_000 + "Proszę o mały zwrot za zamówienie\n" * 2000
    assert read("a.txt", text.encode("cp1250"), "documents") == [{"text": text}]
    monkeypatch.setattr(files, "SEARCHED_BLOCKS", 2)
    with pytest.raises(tk.ToolkitError, match=r"line 30001: .*--encoding"):
        read("b.txt", text.encode("cp1250"), "documents")


@pytest.mark.parametrize(
    "content",
    [
        'text;label\n"Café, then\nhome";yes\n"A ""big"" one";no\nplain;yes',
        'sep=;\ntext;label\n"Café, then\nhome";yes\n"A ""big"" one";no\nplain;yes',
        "\n,\n" + CLEAN.replace("yes\n", "yes\n\n,\n  \n"),
        "My reviews\n" + CLEAN,
        "My reviews,\n,\n" + CLEAN,
        "Reviews; all of them\nExported,2031-01-02\n\n" + CLEAN,
        "Details,Values\n" + CLEAN,
        '"Best" reviews, 5" wide\n\n' + CLEAN,
        CLEAN.replace("text,label", " text , label "),
        ',text,label\n0,"Café, then\nhome",yes\n1,"A ""big"" one",no\n2,plain,yes',
        'Unnamed: 0,text,label\n0,"Café, then\nhome",yes\n1,"A ""big"" one",no\n2,plain,yes',
        'label, text\nyes, "Café, then\nhome"\nno, "A ""big"" one"\nyes, plain',
        'text,label,,\n"Café, then\nhome",yes,,\n"A ""big"" one",no\nplain,yes,',
        CLEAN.replace("plain", "text,label\nplain"),
        CLEAN + "Total:,3\nAverage,\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(read, content):
    assert read("a.csv", content) == ROWS


def test_a_row_that_starts_like_a_total_may_be_an_example(read):
    rows = [["Good", "5"], ["total", "1"], ["So so", "3"], ["Average", "3"]]
    assert read("a.csv", saved([["text", "label"], *rows])) == [{"text": text, "label": label} for text, label in rows]


def test_a_title_is_skipped_above_names_that_are_not_the_usual_ones(read):
    assert read("a.csv", "Umfrage, Mai\nsatz;note\ngut, ja;1,5\nnein;4,0\n") == [
        {"satz": "gut, ja", "note": "1,5"},
        {"satz": "nein", "note": "4,0"},
    ]
    assert read.places == ["a.csv, line 3", "a.csv, line 4"]


def test_a_cell_that_is_a_usual_name_does_not_make_its_row_the_header(read):
    rows = [{"satz": "wo", "art": "question"}, {"satz": "da", "art": "answer"}]
    assert read("a.csv", "satz,art\nwo,question\nda,answer\n") == rows
    assert read("a.csv", "satz,art\r\r\nwo,question\r\r\nda,answer\r\r\n") == rows


def test_a_leading_space_that_the_header_lacks_is_text(read):
    assert read("a.csv", "prompt,completion\na, b\n") == [{"prompt": "a", "completion": " b"}]


def test_one_column_keeps_its_commas(read):
    assert read("a.csv", 'text\nwell, yes\n"no, sir"\n') == [{"text": "well, yes"}, {"text": "no, sir"}]


@pytest.mark.parametrize(
    "rows",
    [
        [["It rained.", "Es regnete."], ["Go!", "Geh!"]],
        [["ham", "see you"], ["spam", "win"], ["ham", "ok"], ["ham", "see you"], ["ham", "late"]],
        [["very good", "4.5"], ["bad", "1"]],
        [["where is it", "question"], ["why", "question"], ["who", "question"], ["here", "answer"]],
    ],
)
def test_a_table_that_plainly_has_no_header_keeps_its_first_row(read, rows):
    assert read("a.tsv", saved(rows, delimiter="\t")) == [{"1": left, "2": right} for left, right in rows]


@pytest.mark.parametrize(
    "content",
    [
        (INPUTS / "one-column-no-header.csv").read_text(),
        "refund\nwhere is my card\nhow do I top up\n",
        "where is my card\nhow do I top up\n",
        "Where is it?,Wo ist es?\nGo!,Geh!\n",
        "Tell us more.,Stars\ngood,5\n",
        "sms,spam\nwin,spam\nwin more,spam\n",
    ],
)
def test_a_first_row_that_may_be_data_or_names_is_asked_about(read, content):
    first, *rest = csv.reader(content.splitlines())
    with pytest.raises(tk.ToolkitError, match=r"a\.csv, line 1: .*--header or --no-header"):
        read("a.csv", content)
    assert [list(row.values()) for row in read("a.csv", header=False)] == [first, *rest]
    named = [dict(zip(first, row, strict=True)) for row in rest]
    assert read("a.csv", header=True) == read("a.csv", text_column=first[0]) == named


def test_the_default_names_of_pandas_are_a_header(read):
    assert read("a.csv", "0,1\na,1\nb,1\n") == [{"0": "a", "1": "1"}, {"0": "b", "1": "1"}]


def test_the_header_flag_holds_for_lines_and_for_words(read):
    assert read("a.txt", "Frage\nwo\n", "lines", header=True) == [{"Frage": "wo"}]
    assert read("a.tsv", "Wort\tKlasse\nRom\tB-LOC\n", "conll", header=True)[0]["tokens"] == ["Rom"]


def test_of_two_columns_with_one_name_neither_wins_unless_they_are_equal(read):
    assert read("a.csv", "text,label,label\na,b,c\n") == [{"text": "a", "label (1)": "b", "label (2)": "c"}]
    assert read("a.csv", "text,label,label\na,b,b\n") == [{"text": "a", "label": "b", "label (2)": "b"}]


def test_an_unnamed_column_of_text_is_kept(read):
    assert read("a.csv", ",label\nfine,yes\n") == [{"column 1": "fine", "label": "yes"}]


def test_an_ambiguous_delimiter_is_asked_for(read):
    content = "a,b;c\nd,e;f\n"
    with pytest.raises(tk.ToolkitError, match=r"a\.csv could be split .*--delimiter"):
        read("a.csv", content)
    assert read("a.csv", content, delimiter=";") == [{"a,b": "d,e", "c": "f"}]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello," she said', "plain"],
        ['"never closed', "plain"],
        ['"opens here', "plain", 'and closes here"'],
        ['"Whole line"', 'a 5" nail'],
        ['"Whole line"', "plain"],
        ['"', '""'],
    ],
)
def test_bare_quote_marks_in_a_tsv_are_text(read, texts):
    content = "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts)
    assert read("a.tsv", content) == [{"text": text, "label": "x"} for text in texts]


def test_excels_unicode_text_is_a_table(read):
    content = saved([["text", "label"], *(row.values() for row in ROWS)], delimiter="\t")
    assert read("a.txt", content.encode("utf-16")) == ROWS
    assert read("a.txt", 'text\tlabel\n"so, then"\tx\n') == [{"text": "so, then", "label": "x"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"a\nb",x\nc, d,x\ne,x\n', "line 4: 3 fields, but expected 2. Quote .* comma"),
        ("a.csv", "text,label\na,b,c\nd,e,f\n", "line 2: 3 fields"),
        ("a.csv", "satz,art\na,b,c\nd,e,f\n", "line 2: 3 fields"),
        ("a.csv", "satz,art\na,b\nwo,denn,question\n", "line 3: 3 fields"),
        ("a.csv", "Title\n\ntext;label\na;x\nb\n", "line 5: 1 field, but"),
        ("a.csv", 'text,label\na,x\n"b,x\nc,x\n', "line 3: a quote is not closed"),
        ("a.csv", 'text,label\n"b,x\nc,x\n"d, e",x\n', "line 2: a quote is not closed"),
        ("a.csv", "text,label\na,x\nlabel,text\nx,b\n", "line 3: the header comes again in another order"),
        ("a.csv", "text,score\na,1\nb,2\nTotal,3\nc,4\nTotal,7\n", "line 4: .* total"),
        ("a.tsv", 'text\tlabel\n"a" b\tx\nc\tx\nd\te\tx\n', "line 4: 3 fields.* tab"),
        ("a.tsv", 'text\tlabel\n"a\nb"\tx\nc\n', "line 4: 1 field"),
    ],
)
def test_a_broken_row_is_refused_with_its_file_and_line(read, name, content, message):
    with pytest.raises(tk.ToolkitError, match=f"{name}, {message}"):
        read(name, content)


def test_a_long_cell_is_read_and_an_oversized_one_refused(read):
    assert read("a.csv", f"text,label\n{'a' * 200_000},x\n") == [{"text": "a" * 200_000, "label": "x"}]
    with pytest.raises(tk.ToolkitError, match="line 2: over 16,777,216 characters"):
        read("a.csv", f"text,label\n{'a' * 2**24},x\n")


@pytest.mark.parametrize("content", ["", "\n\n", "text,label\n"])
def test_a_file_with_no_rows_gives_none(read, content):
    assert read("a.csv", content) == []


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.txt", "|")])
def test_whatever_the_csv_module_writes_is_read_back(read, name, delimiter, quoting):
    pieces = ["a", "word", "é", " ", ",", ";", "\t", "|", '"', "\n", "NA", "007", "\u2028", "#", "\\"]
    for seed in range(100):
        draw = random.Random(seed)
        header = draw.choice([["text", "label"], ["satz", "art"], ["id", "text", "label"], ["w", "x", "y", "z"]])
        rows = [
            ["".join(draw.choices(pieces, k=draw.randint(0, 5))) for _ in header] for _ in range(draw.randint(3, 9))
        ]
        rows = [row for row in rows if "".join(row).strip()]
        content = saved([header, *rows], delimiter=delimiter, quoting=quoting)
        assert read(name, content) == [dict(zip(header, row, strict=True)) for row in rows], content


def test_whatever_is_joined_with_tabs_is_read_back(read):
    for seed in range(100):
        draw = random.Random(seed)
        rows = [["".join(draw.choices(['"', "a", " b", ","], k=4)) + "c", draw.choice(["x", 'y"'])] for _ in range(5)]
        content = "".join("\t".join(row) + "\n" for row in [["text", "label"], *rows])
        assert read("a.tsv", content) == [{"text": text, "label": label} for text, label in rows], content
