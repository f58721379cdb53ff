"""Word list parsing and class mention matching."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibration_artifacts.errors import UserError
from groundsteer.datasets.class_lexicon import ClassLexicon

LEXICON = ClassLexicon.load()


def test_mentions_follow_chair_rules():
    text = (
        "Two Women and a baby elephant share hot dogs, knives and a teddy bear by the train tracks; a "
        "catalog."
    )
    assert [mention.name for mention in LEXICON.find_mentions(text)] == [
        "person",
        "elephant",
        "hot dog",
        "knife",
        "teddy bear",
    ]
    assert LEXICON.find_mention_tokens([" A", " fris", "bee", " and", "", " dogs"]) == [
        (1, "frisbee"),
        (5, "dog"),
    ]


@pytest.fixture
def word_list_path(tmp_path):
    (path := tmp_path / "words.txt").write_text("# Furniture\nchair, seat\ntoilet\nforklift; Lift_Truck\n")
    return path


def test_seat_is_not_a_chair_if_a_toilet_is_mentioned(word_list_path):
    lexicon = ClassLexicon.load(word_list_path)
    assert lexicon.find_classes("The seat is up. It is a white toilet.") == {"toilet"}
    assert lexicon.find_classes("A seat by the window") == {"chair"}


@pytest.mark.parametrize(
    ("labels", "text", "expected"),
    [
        (["forklift", "pallet"], "A worker drives a forklift past a truck", {"forklift"}),
        ([], "A man and a dog", set()),
        (["dog"], "A hot\xa0dog", set()),
        (["dog"], "Two puppies", {"dog"}),
        (["desk"], "A table", set()),
        (["desk", "dining table"], "Desks", {"desk"}),
        (["table"], "A dining table", {"table"}),
        (["train track"], "Train tracks", {"train track"}),
        (["train"], "Train tracks", set()),
        (["shelf", "tomatoes"], "Shelves with a tomato", {"shelf", "tomato"}),
        (["bus", "skis", "glasses"], "Buses, a ski and glasses", {"bus", "skis", "glasses"}),
        (["person"], "Two persons", {"person"}),
        (["café"], "A Café, not a cafétéria", {"café"}),
    ],
)
def test_only_labelled_classes_match_and_keep_their_names(labels, text, expected):
    assert ClassLexicon.load(None, labels).find_classes(text) == expected


def test_label_inherits_synonyms_from_a_custom_word_list(word_list_path):
    assert ClassLexicon.load(word_list_path, ["lift truck"]).find_classes("A forklift and a chair") == {
        "lift truck"
    }


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"# none\n", "no words"), (b"cat\n1, dog", "line 2: '1' is not a name"), (b"caf\xe9", "not UTF-8")],
)
def test_invalid_word_list_raises_user_error(tmp_path, data, message):
    (tmp_path / "words.txt").write_bytes(data)
    with pytest.raises(UserError, match=message):
        ClassLexicon.load(tmp_path / "words.txt")


def test_punctuation_around_a_word_list_entry_is_ignored(tmp_path):
    (path := tmp_path / "words.txt").write_bytes("- pallet, “skid”, platform.".encode())
    assert (
        ClassLexicon.load(path).find_classes("A skid")
        == ClassLexicon.load(path).find_classes("A platform")
        == {"pallet"}
    )


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sets(st.sampled_from(sorted(LEXICON.covered))), st.lists(st.sampled_from(sorted(LEXICON.classes))))
def test_class_subset_yields_the_same_mentions_of_those_classes(classes, phrases):
    text = " and ".join(phrases)
    expected = [mention for mention in LEXICON.find_mentions(text) if mention.name in classes]
    assert ClassLexicon.load(None, classes).find_mentions(text) == expected
