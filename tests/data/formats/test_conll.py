import pytest

import toolkit as tk
from toolkit.data import conll

CLEAN = '#\tO\nZoë\tB-PER\n"\tO\n\n#topic\tO\n,\tO\nNA\tB-LOC\n'
SENTENCES = [(["#", "Zoë", '"'], ["O", "B-PER", "O"]), (["#topic", ",", "NA"], ["O", "O", "B-LOC"])]


def sentences(rows):
    return [(row["tokens"], row["tags"]) for row in rows]


def test_a_sentence_has_every_column_and_the_line_of_each_word(read):
    assert read("a.conll", "-DOCSTART- -X- O\n\nIt PRP O\nis VBZ O\n\nRome NNP B-LOC") == [
        {"tokens": ["It", "is"], "tags": ["O", "O"], "1": ["It", "is"], "2": ["PRP", "VBZ"], "3": ["O", "O"]},
        {"tokens": ["Rome"], "tags": ["B-LOC"], "1": ["Rome"], "2": ["NNP"], "3": ["B-LOC"]},
    ]
    assert [(r.where, r.word_lines) for r in read.records] == [("a.conll, line 3", [3, 4]), ("a.conll, line 6", [6])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.annotated", CLEAN),
        ("a.txt", CLEAN.replace("\t", " ")),
        ("a.txt", CLEAN.replace("\t", "   ")),
        ("a.txt", CLEAN.replace("Zoë\t", "Zoë ")),
        ("a.txt", CLEAN.replace("\n\n", "\n\t\n \n")),
        ("a.txt", CLEAN.replace("\n", "\t\r\n").encode("utf-16")),
        ("a.iob", "# made by hand\n# id 7\tdomain=en\n" + CLEAN.replace("\n\n", "\n\n# text = x\n")),
        ("a.bio", "# newdoc\n# text = x\n" + CLEAN.replace("\t", " ")),
        ("a.tsv", CLEAN),
        ("a.tsv", "word\ttag\n" + CLEAN.replace('"', '""""')),
        ("a.csv", 'Token,Label\n#,O\nZoë,B-PER\n"""",O\n,\n#topic,O\n",",O\nNA,B-LOC\n'),
        ("a.csv", CLEAN.replace("\t", ",")),
        ("a.csv", CLEAN.replace("\t", ";")),
        ("a.csv", 'Sentence #,Word,Tag\ns 1,#,O\n,Zoë,B-PER\n,"""",O\ns 2,#topic,O\ns 2,",",O\n,NA,B-LOC\n'),
        ("a.tsv", '1\t#\tO\n2\tZoë\tB-PER\n3\t"\tO\n\n1\t#topic\tO\n2\t,\tO\n3\tNA\tB-LOC\n'),
    ],
)
def test_any_usual_layout_gives_the_same_sentences(read, name, content):
    assert sentences(read(name, content, "conll")) == SENTENCES


def test_conllu_gives_forms_and_universal_tags(read):
    words = ["1-2 zum _ _", "1 zu zu ADP", "2 dem der DET", "2.1 x x X", "3 Zoo Zoo NOUN"]
    content = "# sent_id = 1\n#note\n" + "".join(word.replace(" ", "\t") + "\t_" * 6 + "\n" for word in words)
    assert sentences(read("a.conllu", content)) == [(["zu", "dem", "Zoo"], ["ADP", "DET", "NOUN"])]


def test_a_word_may_hold_a_space_between_tabs_and_a_hard_space_anywhere(read):
    assert read("a.conll", "New York\tB-LOC\nis\tO\n")[0]["tokens"] == ["New York", "is"]
    assert read("a.conll", "10\xa0000 O\nis O\n")[0]["tokens"] == ["10\xa0000", "is"]


@pytest.mark.parametrize(("tokens", "tags"), [("a b", "O O"), ("\"['a', 'b']\"", "\"['O', 'O']\"")])
def test_a_table_with_a_sentence_in_each_row_stays_a_table(read, tokens, tags):
    assert read("a.csv", f"tokens,tags\n{tokens},{tags}\n", "conll") == [
        {"tokens": tokens.strip('"'), "tags": tags.strip('"')}
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tO\nb\tO\nlost\n", "line 3: the word 'lost' has no tag"),
        ("a\tO\nb\tO\nlost\t\n", "line 3: the word 'lost' has no tag"),
        ("a\tO\nb\tO\n\n#lost\n", "line 4: the word '#lost' has no tag"),
        ("a\tO\nb\tO\nNew York\n", "line 3: the word 'New York' has no tag"),
        ("a\nb\n", "line 1: the word 'a' has no tag"),
        ("a X O\nb X O\nc X\n", "line 3: 2 columns"),
        ("a O\nb O\nNew York B-LOC\n", "line 3: 3 columns"),
    ],
)
def test_a_word_without_its_tag_is_refused_with_its_line(read, content, message):
    with pytest.raises(tk.ToolkitError, match=f"a.conll, {message}"):
        read("a.conll", content)


def test_a_file_with_no_sentence_ends_is_refused(read, monkeypatch):
    monkeypatch.setattr(conll, "MOST_WORDS", 3)
    with pytest.raises(tk.ToolkitError, match="line 1: a sentence of over 3 words"):
        read("a.conll", "a O\n" * 4)
