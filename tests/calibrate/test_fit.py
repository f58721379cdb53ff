"""Each fit must recover a known signal from synthetic hidden states."""

import torch

from groundsteer.calibrate import fit_answers, fit_guard
from groundsteer.calibrate.fit import select_layers
from groundsteer.calibrate.fit_answers import AnswerTable
from groundsteer.calibrate.fit_claims import ClaimProbes, WordTable
from groundsteer.calibrate.fit_guard import CandidateTable
from groundsteer.calibrate.training_data import TrainingData
from groundsteer.scoring.bootstrap import compute_auc

NUM_ROWS, HIDDEN_SIZE, NUM_LAYERS = 2000, 16, 3
IMAGE_INDICES = torch.arange(NUM_ROWS) // 5
READOUT = torch.eye(HIDDEN_SIZE)[:, 8:10] * 30


def generate_hidden_states(seed, layer_index):
    """Every layer encodes `in_scope`, and only `layer_index` encodes `is_absent`."""
    torch.manual_seed(seed)
    in_scope, is_absent = torch.rand(NUM_ROWS) < 0.5, torch.rand(NUM_ROWS) < 0.3
    hidden_states = torch.randn(NUM_ROWS, NUM_LAYERS, HIDDEN_SIZE) * 0.5
    hidden_states[:, :, 0] += 5
    hidden_states[:, :, 1] += in_scope[:, None] * 4 - 2
    hidden_states[:, layer_index, 2] += is_absent * 2 - 1
    return hidden_states, in_scope, is_absent


def build_word_table(seed, layer_index=0):
    hidden_states, is_object, is_absent = generate_hidden_states(seed, layer_index)
    return WordTable(
        IMAGE_INDICES, hidden_states, is_object, is_absent.float(), is_object, is_object, is_object
    )


def build_candidate_table(seed, layer_index=0):
    """The model prefers token 0, which may mention an object, to token 1, which never does."""
    hidden_states, is_mention, is_absent = generate_hidden_states(seed, layer_index)
    all_true = torch.ones(NUM_ROWS, 2, dtype=torch.bool)
    return CandidateTable(
        IMAGE_INDICES,
        hidden_states,
        is_prose=all_true[:, 0],
        token_ids=torch.arange(2).repeat(NUM_ROWS, 1),
        logprobs=torch.tensor([0.6, 0.3]).log().repeat(NUM_ROWS, 1),
        is_rerankable=all_true,
        label_weight=is_mention[:, None] * torch.tensor([1.0, 0]),
        p_absent=is_absent[:, None] * torch.tensor([1.0, 0]),
        mentioned_before=~all_true,
        mentioned_later=~all_true,
        rarity=all_true.float(),
    )


def build_answer_table(seed, layer_index=0):
    """The model's false-negative rate is 10%, and its false-positive rate 50%."""
    hidden_states, is_question, is_absent = generate_hidden_states(seed, layer_index)
    all_true = torch.ones(NUM_ROWS, dtype=torch.bool)
    return AnswerTable(
        IMAGE_INDICES,
        hidden_states,
        is_existence_question=is_question,
        is_ground_truth=is_question,
        is_present=~is_absent,
        answered_yes=torch.rand(NUM_ROWS) < torch.where(is_absent, 0.5, 0.9),
        is_rerankable=all_true,
        is_paraphrase=~all_true,
    )


def fit_answer_rules(answers):
    yes_direction = fit_answers.compute_yes_direction(READOUT, torch.tensor([True, False]))
    negative_states = answers.hidden_states[~answers.is_existence_question, 0]
    return fit_answers.fit_rules(answers, negative_states, 0, yes_direction)


def test_claim_probes_detect_objects_and_give_calibrated_probabilities():
    probes, test = ClaimProbes.fit(build_word_table(0), 0), build_word_table(1)
    assert ((probes.object_probe(test.hidden_states[:, 0]) > 0) == test.is_object).float().mean() > 0.99
    objects = test[test.is_object]
    p_absent = probes.absence_probe(objects.hidden_states[:, 0]).sigmoid()
    assert compute_auc(p_absent, objects.p_absent > 0.5) > 0.98
    assert abs(p_absent.mean() - objects.p_absent.mean()) < 0.03


def test_steering_vectors_suppress_absent_objects_and_keep_present_ones():
    rules = fit_guard.fit_rules(build_candidate_table(0), 0, torch.arange(2), READOUT)
    test = build_candidate_table(1)
    hidden_states = test.hidden_states[:, 0]
    fired_mask = fit_guard.compute_fired_mask(rules, hidden_states)
    logit_deltas = (
        fired_mask.float() @ rules.steering_vectors @ READOUT / hidden_states.norm(dim=1, keepdim=True)
    )
    is_unchanged = ((test.logprobs + logit_deltas).argmax(1) == 0).float()
    is_mention, is_absent = test.label_weight[:, 0] > 0, test.p_absent[:, 0] > 0
    assert is_unchanged[is_mention & is_absent].mean() < 0.2
    assert is_unchanged[is_mention & ~is_absent].mean() > 0.9
    assert is_unchanged[~is_mention].mean() > 0.98


def test_answer_rules_reduce_false_positives_without_adding_false_negatives():
    train, test = build_answer_table(0), build_answer_table(1)
    rules = fit_answer_rules(train)
    fired_mask = fit_guard.compute_fired_mask(rules, test.hidden_states[:, 0])
    yes_logit_delta = fired_mask.float() @ rules.steering_vectors @ (READOUT[:, 0] - READOUT[:, 1])
    answers_yes = torch.where(yes_logit_delta == 0, test.answered_yes, yes_logit_delta > 0).float()
    assert answers_yes[test.is_existence_question & ~test.is_present].mean() < 0.05
    assert answers_yes[test.is_existence_question & test.is_present].mean() > 0.87
    assert fired_mask[~test.is_existence_question].float().mean() < 0.005


def test_a_template_with_more_false_negatives_does_not_raise_the_threshold():
    train, test = build_answer_table(0), build_answer_table(1)
    train.is_paraphrase = torch.rand(NUM_ROWS) < 0.5
    train.answered_yes &= ~(train.is_paraphrase & (torch.rand(NUM_ROWS) < 0.6))
    _, no_rule_fired = fit_guard.compute_fired_mask(fit_answer_rules(train), test.hidden_states[:, 0]).T
    assert no_rule_fired[test.is_existence_question & test.is_present].float().mean() < 0.15


def test_each_probe_selects_the_layer_that_encodes_its_signal():
    tables = build_word_table(0, 1), build_candidate_table(0, 2), build_answer_table(0, 0)
    data = TrainingData([10, 20, 30], *tables, torch.arange(2), READOUT, torch.zeros(HIDDEN_SIZE))
    layers, _ = select_layers(data)
    assert (layers.claim_index, layers.prose_index, layers.answer_index) == (1, 2, 0)


def test_training_data_without_labelled_candidates_is_insufficient():
    tables = build_word_table(0), build_candidate_table(0), build_answer_table(0)
    data = TrainingData([10], *tables, torch.arange(2), READOUT, torch.zeros(HIDDEN_SIZE))
    assert data.has_enough_examples()
    data.candidates.label_weight.zero_()
    assert not data.has_enough_examples()
