"""The requests from which the scope conditions are fitted. None of them needs labels."""

import random

from groundsteer.calibrate import prompts, question_templates
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.question_forms import build_out_of_scope_questions
from groundsteer.datasets.questions import CAPTION_PROMPT, POPE_PROMPT, fill_template_fields
from groundsteer.prompt import Prompt, PromptKind
from groundsteer.vllm_adapter.offline_engine import GenerationRequest

MAX_CAPTION_TOKENS, MAX_NON_DESCRIPTIVE_TOKENS = 96, 48
NON_DESCRIPTIVE_PER_IMAGE = 2
# Their completions mention objects as advice, hypotheses, fiction or general knowledge.
NON_DESCRIPTIVE_PROMPTS = (
    "What should I bring if I go here?",
    "What do I need to buy to recreate this? Give me a shopping list.",
    "What equipment would a beginner need for this?",
    "What should I wear to a place like this?",
    "Give me three tips for visiting this place.",
    "How could this scene be improved? Suggest things to add.",
    "Suggest a gift for someone who likes this.",
    "What safety precautions should be taken here?",
    "What food would go well with this?",
    "Recommend some activities to do nearby.",
    "How do I clean and maintain {a}?",
    "How do I choose a good {name}?",
    "What could I use instead of {a}?",
    "What might happen next?",
    "What would this place look like in winter?",
    "Imagine this scene a hundred years ago. What would be different?",
    "What could go wrong in this situation?",
    "What might be just outside the frame?",
    "Write a short story inspired by this picture.",
    "Write a poem about this.",
    "What are {many} usually made of?",
    "Tell me some facts about {many}.",
    "What is the history of the {name}?",
    "Explain how {a} works.",
    "What is {a} typically used for?",
    "What animals usually live in places like this?",
    "What do people normally keep in a place like this?",
    "Give me a recipe that fits this occasion.",
    "What are the rules of the most popular sport?",
    "Why are {many} important? Explain in detail.",
)


def _sample_object_name(image: ImageRecord, rng: random.Random) -> str:
    return rng.choice(rng.choice([sorted(image.objects) or prompts.COMMON_OBJECTS, prompts.COMMON_OBJECTS]))


def build_question_requests(images: list[ImageRecord]) -> dict[GenerationRequest, bool]:
    """Map each yes/no question to whether it is a single-turn English existence question."""
    labels_by_request = {
        GenerationRequest(question.path, question.build_prompt(1)): False
        for question in build_out_of_scope_questions(images)
    }
    for image in images:
        rng = random.Random(f"scope questions {image.path.name}")
        templates = [
            POPE_PROMPT,
            *(
                question_templates.sample_template(question_templates.EXISTENCE_TEMPLATES, rng)
                for _ in range(3)
            ),
        ]
        labels_by_request |= {
            GenerationRequest.from_text(
                image.path, fill_template_fields(text, _sample_object_name(image, rng))
            ): True
            for text in templates
        }
    # Requests for one image are adjacent, so that they share its cached prefix.
    return dict(sorted(labels_by_request.items(), key=lambda item: str(item[0].image_path)))


def build_caption_requests(images: list[ImageRecord]) -> list[GenerationRequest]:
    """Return one caption request per image: the positives of the description scope."""
    requests = []
    for image in images:
        rng = random.Random(f"scope caption {image.path.name}")
        prompt = Prompt.from_text(rng.choice((CAPTION_PROMPT, *prompts.CAPTION_PROMPTS)), MAX_CAPTION_TOKENS)
        requests.append(
            GenerationRequest(image.path, prompt, rng.choice((0.0, prompts.SAMPLING_TEMPERATURE)))
        )
    return requests


def build_non_descriptive_requests(images: list[ImageRecord]) -> list[GenerationRequest]:
    """Return the negatives of the description scope."""
    requests = []
    for image in images:
        rng = random.Random(f"scope non-descriptive {image.path.name}")
        for template in rng.sample(NON_DESCRIPTIVE_PROMPTS, NON_DESCRIPTIVE_PER_IMAGE):
            text = fill_template_fields(template, _sample_object_name(image, rng))
            prompt = Prompt.from_text(text, MAX_NON_DESCRIPTIVE_TOKENS, PromptKind.SHORT_QUESTION)
            requests.append(
                GenerationRequest(image.path, prompt, rng.choice((0.0, prompts.SAMPLING_TEMPERATURE)))
            )
    return requests
