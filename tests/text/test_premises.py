import pytest

from groundsteer.text.premises import find_presupposed_objects, presupposes_text


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What is the cat doing?", ["cat"]),
        ("What color is the red car next to the benches?", ["car", "benches"]),
        ("Describe the teddy bear.", ["teddy bear"]),
        ("Is the dog asleep?", ["dog"]),
        ("What is the color of this bus?", ["bus"]),
        ("What is on the man's plate?", ["man", "plate"]),
        ("Is there a cat on the sofa?", []),
        ("Is the cat visible?", []),
        ("Is this the cat or the dog?", []),
        ("How do I fix the bicycle?", []),
        ("Where is the nearest hospital?", []),
        ("Is the dog in the picture?", []),
        ("How many dogs are there?", []),
        ("Describe this image in detail.", []),
        ("Describe the scene in the photo.", []),
        ("What is the capital of France?", []),
        ("What is the weather like?", []),
        ("What is the main subject?", []),
        ("What is the total?", []),
        ("What are the people in the background doing?", ["people"]),
        ("What would the dog do if a cat came?", []),
        ("¿Qué hace el gato?", []),
    ],
)
def test_definite_objects_of_a_question_are_premises(question, expected):
    assert find_presupposed_objects(question) == expected


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What does the sign say?", True),
        ("Transcribe this page.", True),
        ("What word is written here?", True),
        ("Read the text in the image.", True),
        ("Is there any text?", False),
        ("What is the cat doing?", False),
    ],
)
def test_a_request_to_read_presupposes_text(question, expected):
    assert presupposes_text(question) is expected
