"""What a talker is given for a text: the words and the pauses."""

import unicodedata
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnitriton.protocol.errors import RequestError, SetupError
from omnitriton.text import front_end, markdown, number_words, rewriter
from omnitriton.text.chapters import split_chapters
from omnitriton.text.front_end import TextRules
from omnitriton.text.pauses import Pause
from omnitriton.text.scripts import ScriptCheck, romanized
from omnitriton.text.spoken_text import SpokenText
from tools.readings.sets import read_set

DICTIONARY = (
    "SQL: sequel\nnew york: noo york\nNew York Times: the Times\nC#: C sharp\nno: 0\n重庆: 崇庆\ntomato: t[AA1]\n"
)
MARKS = ("[breath]", "[AA1]", "[j]", "[ǐ]", "<strong>", "</strong>")


@pytest.fixture(scope="module")
def rules():
    return TextRules(None, reads_numbers=False, marks=MARKS)


@pytest.fixture(scope="module")
def with_dictionary(tmp_path_factory):
    (path := tmp_path_factory.mktemp("words") / "words.yaml").write_text(DICTIONARY, "utf-8")
    return TextRules(str(path), reads_numbers=False, marks=MARKS)


def said(rules, *pieces, normalize="auto", language="en-us"):
    """A pause is its seconds in braces."""
    reader = rules.front_end(normalize, language)
    items = []
    for piece in pieces:
        reader.add(piece)
        items += iter(reader.next, None)
    reader.close()
    items += iter(reader.next, None)
    assert reader.exhausted
    return "".join(f"{{{item.seconds:g}}}" if isinstance(item, Pause) else item for item in items)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It costs $19.99", "It costs nineteen dollars ninety nine"),
        ("Call (415) 555-0132", "Call four one five, five five five, zero one three two"),
        ("the 1990s", "the nineteen nineties"),
        ("Chapter IV", "Chapter four"),
        ("60 km/h", "sixty kilometers per hour"),
        ("40\u201360°C", "forty to sixty degrees Celsius"),
        ("2025-03-14", "March fourteenth, twenty twenty five"),
        ('She said *"stop"* and left.', 'She said "stop" and left.'),
        ("```js\nlet a = 1\n\n# b\n```\nDone ✅", "Done "),
        ("Shopping list\nMilk\nBread", "Shopping list {0.3}Milk {0.3}Bread"),
        ("eggs\r\nflour\rsalt", "eggs {0.3}flour {0.3}salt"),
        ("Let me check.The shop is open.", "Let me check. The shop is open."),
        (unicodedata.normalize("NFD", "The café opened. 한"), "The café opened. 한"),
        ("Go.\n# Next\nOn\n\nand on\n\n* * *\n\nEnd\n\n", "Go. {1}Next {0.6}On {0.6}and on {1.5}End "),
        ("One.\n\n~~~\n\nTwo.", "One. {1.5}Two."),
        ("    An indented line is read.", " An indented line is read."),
        (
            "a line that is wrapped at just about forty\nEnglish letters",
            "a line that is wrapped at just about forty English letters",
        ),
        ('[pause:2s]a <break time="250ms"/> b<break/>\n\nc[pause:9999s]', "{2}a {0.25}b{0.6}c{60}"),
        ("<think>\nHm, 5.\n</think>\nYes<!-- no -->.", "Yes."),
        ("![Cat](data:image/png;base64," + "A" * 5000 + ") sat", "Cat sat"),
        ("Use List<String> [sic]", "Use List<String> [sic]"),
        ("ﬁne so\u00adft\u00a0\U0001d41b\u200big 1\ufe0f\u20e3 \U0001f468\u200d\U0001f469!", "fine soft big one !"),
        ("So [breath] <strong>far</strong> [j][ǐ] [AA1]", "So [breath] <strong>far</strong> [j][ǐ] [AA1]"),
    ],
)
def test_a_text_is_said_as_a_person_would(rules, text, expected):
    assert said(rules, text) == expected


def test_every_sentence_that_the_rules_were_tuned_on_is_right(rules):
    sentences = read_set("tuning")
    assert [each.text for each in sentences if not each.accepts(rules.preview(each.text, language="en-us"))] == []
    assert sum(each.accepts(each.text) for each in sentences) < len(sentences) / 10, "the scoring accepts anything"


def test_every_unit_that_is_left_to_wetext_has_a_name_there():
    names = {symbol: number_words.unit(symbol, many=True) for symbol in number_words.SYMBOLS.split()}
    assert [symbol for symbol, name in names.items() if name in ("", symbol)] == []


def test_a_request_chooses_how_much_is_rewritten(rules):
    text = "**Pay** $5.Now\n\ngo"
    assert said(rules, text, normalize="off") == text
    assert said(rules, text, normalize="markup") == "Pay $5. Now {0.6}go"
    trained = TextRules(None, reads_numbers=True)
    assert said(trained, text) == "Pay $5. Now {0.6}go"
    assert said(trained, text, normalize="full") == said(rules, text) == "Pay five dollars. Now {0.6}go"


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        ("03/04/2025", "en-us", "March fourth, twenty twenty five"),
        ("03/04/2025", "en-gb", "the third of April, twenty twenty five"),
        ("Es kostet 3 Euro.", "de", "Es kostet 3 Euro."),
        ("Es kostet 3 Euro.", None, "Es kostet 3 Euro."),
        ("Привет, 3 кошки.", None, "Привет, 3 кошки."),
        ("我有2个。占50%。", None, "我有两个。占百分之五十。"),
        ("It is 3 euros.", None, "It is three euros."),
    ],
)
def test_numbers_are_in_the_texts_language_or_stay_digits(rules, text, language, expected):
    assert said(rules, text, language=language) == expected


def test_a_short_text_cannot_ask_for_hours_of_silence(rules):
    with pytest.raises(RequestError, match=r"text_input: its pauses come to over 6\d\d s"):
        said(rules, "a[pause:60s]" * 11)


def test_the_dictionary_takes_whole_words_and_the_longest_entry(with_dictionary):
    text = "SQL, sql, MySQL, SQLs. NEW york or the New York Times in **C#**? No, 去重庆吧 tomato"
    expected = "sequel, sql, MySQL, SQLs. noo york or the the Times in C sharp? zero, 去崇庆吧 t[AA1]"
    assert said(with_dictionary, text) == expected
    assert said(with_dictionary, "SQL 2", normalize="markup") == "sequel 2"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["# Names\r\n\r\nZoe\u0308:  zo ee \r\n", '{"Zoë": "zo ee"}'])
def test_a_dictionary_is_read_as_people_save_it(tmp_path, text, encoding):
    (path := tmp_path / "words").write_bytes(text.encode(encoding))
    assert said(TextRules(str(path), True), "Zoë's") == "zo ee's"


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (None, "cannot be read"),
        (b"SQL,sequel\n", "expected lines such as"),
        (b"a: b\nSQL:\n", "line 2: expected lines such as"),
        (b"a: b\nc: d\na: e\n", "line 3: 'a' is already said as 'b'"),
        ("Zoë: zo ee".encode("cp1252"), "is not UTF-8"),
    ],
)
def test_a_bad_dictionary_is_refused_with_its_cause(tmp_path, data, problem):
    if data:
        (tmp_path / "words").write_bytes(data)
    with pytest.raises(SetupError, match=f"pronunciations: .*{problem}"):
        TextRules(str(tmp_path / "words"), True)


FRAGMENTS = [
    *("word", "The", "a", " ", " ", " ", "\n", "\n", "\r\n", ".", ",", "!", "-", "*", "**", "_", "~", "`"),
    *("```", "#", "# ", "- ", "1. ", "> ", "[", "]", "(", ")", "](", "<", ">", "&amp;", "\\", "/", ":"),
    *("'", "%", "$", "5", "12", "1990", "s"),
    *("km", "Dr", "St.", "March ", "IV", "Henry ", "p.m.", "www.", ".com", "@", "SQL", "New ", "York"),
    *(" Times", "C", "e", "́", "\u200d", "👍", "好", "重", "庆", "。", "<b>", "<!--", "-->"),
    *("|", "---", "[breath]", "[pause:1s]", '<break time="1s"/>', "<think>", "</think>", "x" * 170, "on and on " * 9),
    *(sentence.text + " " for sentence in read_set("tuning")[::4]),
]
SEGMENTERS = [SpokenText.clauses, partial(SpokenText.words, low_latency=False)]


def segments(spoken, pieces):
    found = []
    for piece in pieces:
        spoken.add(piece)
        found += iter(spoken.next, None)
    spoken.close()
    found += iter(spoken.next, None)
    assert spoken.exhausted
    return [segment for segment in found if segment.text or segment.pause]


@settings(deadline=None, derandomize=True, database=None, max_examples=200)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=40), st.sampled_from(["en-us", None]), st.data())
def test_any_division_of_a_text_gives_the_same_words_pauses_and_pieces(with_dictionary, fragments, language, data):
    text = "".join(fragments)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    divided = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    whole = said(with_dictionary, text, language=language)
    assert said(with_dictionary, *text, language=language) == whole
    assert said(with_dictionary, *divided, language=language) == whole
    for segmented in SEGMENTERS:
        one, other = (segments(segmented(with_dictionary.front_end()), pieces) for pieces in ([text], divided))
        assert one == other


def test_ordinary_words_and_finished_sentences_do_not_wait_for_more(rules):
    for text, expected in (("Well, the ", "Well, the "), ("I have 3 cats. ", "I have three cats. "), ("好。", "好。")):
        reader = rules.front_end()
        reader.add(text)
        assert "".join(iter(reader.next, None)) == expected


@pytest.mark.parametrize("unit", ["It was 5 km on. ", "x", "[a ", "<a ", "* ", "1 ", "1", "\u0301", "```\n", "好", " "])
def test_no_step_keeps_more_of_a_long_text_than_of_a_short_one(with_dictionary, unit):
    """Each step's work on a slice depends only on what it holds, so the time grows as the text does."""
    reader = with_dictionary.front_end()
    most = rewriter.BEHIND + rewriter.AHEAD + markdown.LONGEST_CLOSER + 2 * front_end.SLICE
    for _ in range(20):
        reader.add(unit * (front_end.SLICE // len(unit)))
        list(iter(reader.next, None))
        held = [reader._cleaner._held, reader._markdown._text, *(step._text for step in reader._steps)]
        assert max(map(len, held)) < most


def test_a_book_is_read_only_as_far_as_its_first_piece(rules):
    reader = rules.front_end()
    spoken = SpokenText.passages(reader)
    spoken.add(book := "It was a dark night. " * 10_000)
    spoken.close()
    assert spoken.next().text.endswith("night.")
    assert len(book) - reader.unread < 1000


@pytest.mark.parametrize(
    ("text", "script"),
    [("你好", "Chinese"), ("今天天气很好。我用 iPhone 拍照。", "Chinese"), ("Как дела?", "Cyrillic")],
)
def test_a_text_in_a_script_that_the_voice_lacks_is_refused(text, script):
    with pytest.raises(RequestError, match=f"text_input: the text is in {script} .* 'amy' cannot speak"):
        ScriptCheck("amy", "en").add(text, final=True)
    ScriptCheck("native", {"Chinese": "cmn", "Cyrillic": "ru"}[script]).add(text, final=True)


def test_a_foreign_word_is_said_in_latin_letters():
    for text, expected in (("Say 你好 now", "Say Nihao now"), ("Hi Иван", "Hi Ivan"), ("Use π, señor", "Use π, señor")):
        ScriptCheck("amy", "en").add(text, final=True)
        assert romanized(text, "en").split() == expected.split()


def test_a_book_has_a_chapter_for_each_heading():
    parts = [
        "By nobody.\n",
        "# The *start*\nText.\n```\n# a comment\n```\nChapter 2 was dull, she said.\n",
        "Second\n------\n",
        "      CHAPTER IV.\n\nMore.\n",
        "Chapter Five\nThe Storm\n\nEnd.",
    ]
    chapters = split_chapters("\n".join(parts).replace("\n", "\r\n"), "book")
    assert [each.title for each in chapters] == ["book", "The start", "Second", "CHAPTER IV.", "Chapter Five The Storm"]
    assert [each.text for each in chapters] == parts
