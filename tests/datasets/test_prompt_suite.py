"""The regression prompt suite, and the requests that a Prompt builds."""

from collections import Counter
from pathlib import Path

import jsonschema_rs
from PIL import Image

from groundsteer.datasets.prompt_suite import SYNTHETIC_KINDS, SuiteSplit, build_cases, load_prompts
from groundsteer.prompt import Prompt, PromptKind, derive_seed

IMAGE_PATHS = [Path(f"images/{index}.jpg") for index in range(60)]
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:,"}}


def test_splits_are_disjoint_and_have_every_kind():
    texts = [
        prompt.text for split in SuiteSplit for prompts in load_prompts(split).values() for prompt in prompts
    ]
    assert len(set(texts)) == len(texts)
    for split in SuiteSplit:
        assert load_prompts(split).keys() == set(PromptKind) - {PromptKind.CUSTOM}
        assert min(map(len, load_prompts(split).values())) >= 4


def test_prompts_of_an_image_depend_only_on_its_file_name(tmp_path):
    cases = build_cases(IMAGE_PATHS, tmp_path, SuiteSplit.FIT, 3)
    single_image_cases = build_cases([Path("elsewhere/7.jpg")], tmp_path, SuiteSplit.FIT, 3)
    assert [case.prompt for case in single_image_cases[:3]] == [
        case.prompt for case in cases if case.path == IMAGE_PATHS[7]
    ]
    assert len({case.prompt.kind for case in single_image_cases[:3]}) == 3
    assert len(set(cases)) == len(cases)
    assert (
        min(Counter(case.prompt.kind for case in cases)[kind] for kind in load_prompts(SuiteSplit.FIT)) >= 5
    )


def test_synthetic_images_are_written_and_cases_are_unique(tmp_path):
    cases = build_cases(IMAGE_PATHS[:1], tmp_path / "new", SuiteSplit.HELD_OUT, 1000)
    assert len(set(cases)) == len(cases)
    assert {case.prompt for case in cases} == {
        prompt for prompts in load_prompts(SuiteSplit.HELD_OUT).values() for prompt in prompts
    }
    assert {Image.open(case.path).size for case in cases if case.prompt.kind in SYNTHETIC_KINDS} == {
        (512, 512)
    }
    assert build_cases([], tmp_path, SuiteSplit.FIT, 2) == []


def test_image_is_inserted_in_the_first_user_message():
    prompt = Prompt(PromptKind.SEVERAL_TURNS, "And now?", system="Be brief.", turns=(("Look.", "Yes."),))
    messages = prompt.build_messages(IMAGE_PART)
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]
    assert [IMAGE_PART in message["content"] for message in messages] == [False, True, False, False]
    assert Prompt.from_text("Hi").build_messages(None) == [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    ]


def test_tool_call_is_constrained_with_or_without_a_tool_parser():
    for prompt in (prompt for split in SuiteSplit for prompt in load_prompts(split)[PromptKind.TOOL_CALL]):
        jsonschema_rs.meta.validate(prompt.grammar)
        assert prompt.build_request_fields()["response_format"]["json_schema"]["schema"] == prompt.grammar
        assert prompt.build_request_fields(tool_parser=True)["tool_choice"]["function"]["name"] == prompt.tool


def test_seed_depends_only_on_file_name_and_prompt_text():
    assert derive_seed(Path("a/1.jpg"), "Hi") == derive_seed(Path("b/1.jpg"), "Hi")
    assert len({derive_seed(path, text) for path in IMAGE_PATHS for text in ("Hi", "Ho")}) == 2 * len(
        IMAGE_PATHS
    )
