"""Step 3: arranges labelled completions in the tables that the probes are fitted on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from groundsteer.calibrate import prompts
from groundsteer.calibrate.collector import Collector
from groundsteer.calibrate.fit_answers import AnswerTable, compute_yes_direction
from groundsteer.calibrate.fit_claims import WordTable
from groundsteer.calibrate.fit_guard import CandidateLabeller, CandidateTable
from groundsteer.calibrate.labeling import LabelledCompletion, SelfJudge, group_present_objects
from groundsteer.calibrate.tensor_table import SYNTHETIC_IMAGE_INDEX
from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.images import ImageRecord
from groundsteer.vllm_adapter.offline_engine import GenerationRequest, RecordedCompletion
from steering_kernels import layout

FOLD_COUNT = 2


@dataclass
class TrainingData:
    """The inputs of the fits for guard and retract."""

    # The decoder layers whose hidden states were recorded.
    recorded_layers: list[int]
    words: WordTable
    candidates: CandidateTable
    answers: AnswerTable
    # [num_tokens]: the sorted ids of the tokens that guard may re-rank.
    token_ids: Tensor
    # [hidden_size, num_tokens]: maps a unit-norm residual stream to the logits of `token_ids`.
    readout: Tensor
    # [hidden_size]: see `compute_yes_direction`.
    yes_direction: Tensor

    def has_enough_examples(self) -> bool:
        """Whether there are enough absent and present objects, and any first mention that guard can steer."""
        return self.words.has_enough_examples() and bool(self.candidates.first_mention_probs.any())

    def split_folds(self) -> list[Self]:
        """Return the cross-validation training sets. Set `i` omits images with `index % FOLD_COUNT == i`."""
        return [
            replace(
                self,
                words=self.words[self.words.image_index % FOLD_COUNT != fold],
                candidates=self.candidates[self.candidates.image_index % FOLD_COUNT != fold],
                answers=self.answers[self.answers.image_index % FOLD_COUNT != fold],
            )
            for fold in range(FOLD_COUNT)
        ]


def build_training_data(
    collector: Collector,
    completions: list[LabelledCompletion],
    images: list[ImageRecord],
    lexicon: ClassLexicon,
    self_judge: SelfJudge,
) -> TrainingData:
    """Build the tables. If `images` have complete labels, this also runs the model on yes/no questions."""
    engine, vocabulary = collector.engine, collector.engine.vocabulary
    image_indices: dict[Path | None, int] = {image.path: index for index, image in enumerate(images)}

    def get_image_index(completion: RecordedCompletion) -> int:
        return image_indices.get(completion.request.image_path, SYNTHETIC_IMAGE_INDEX)

    def build_answer_row(
        completion: RecordedCompletion,
        is_existence_question: bool,
        is_present: bool | None = None,
        is_paraphrase: bool = False,
    ) -> AnswerTable:
        return AnswerTable.from_completion(
            completion, get_image_index(completion), is_existence_question, is_present, is_paraphrase
        )

    words = WordTable.concatenate(
        WordTable.from_completion(labelled, get_image_index(labelled.completion)) for labelled in completions
    )

    labeller = CandidateLabeller(completions, images, lexicon, vocabulary.groups)
    candidates = CandidateTable.concatenate(map(labeller.build_table, completions))
    token_ids = candidates.token_ids[candidates.is_rerankable].unique()

    # The yes/no rules need existence questions as positives, and other first tokens as negatives.
    answer_rows = [build_answer_row(completion, is_existence_question=False) for completion, _ in completions]
    if questions := prompts.build_existence_questions(images):
        requests = [GenerationRequest.from_text(question.path, question.text) for question in questions]
        unique_requests = list(dict.fromkeys(requests))
        answers = dict(zip(unique_requests, collector.generate_plain("Existence questions", unique_requests)))
        answer_rows += [
            build_answer_row(
                answers[request],
                is_existence_question=True,
                is_present=question.answer == "yes",
                is_paraphrase=question.task == prompts.PARAPHRASE_TASK,
            )
            for question, request in zip(questions, requests)
        ]
        other_requests = prompts.build_other_question_requests(images, group_present_objects(completions))
        answer_rows += [
            build_answer_row(completion, is_existence_question=False)
            for completion in collector.generate_plain("Other questions", other_requests)
        ]
        answer_rows += [
            build_answer_row(completion, is_existence_question=True)
            for (_, name), completion in self_judge.completions.items()
            if not lexicon.find_classes(name)
        ]

    yes_no_ids = [token_id for token_id, group in enumerate(vocabulary.groups) if group == layout.ANSWERS]
    is_yes = torch.tensor(["yes" in vocabulary.token_texts[token_id].lower() for token_id in yes_no_ids])
    return TrainingData(
        collector.recorded_layers,
        words,
        candidates,
        AnswerTable.concatenate(answer_rows),
        token_ids,
        engine.compute_readout(token_ids.tolist()),
        compute_yes_direction(engine.compute_readout(yes_no_ids), is_yes),
    )
