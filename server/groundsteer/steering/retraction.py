"""Decides which tokens of one completion are committed and which are retracted.

A flagged claim is regenerated from its first token, with that token banned. The retry fails if no other
word is plausible, or if the next object mentioned is flagged too. The sentence is then truncated at the
last position where a period is plausible and grammatical. Without such a position, the retry moves back
through the words that introduce the claim, as in "on a wooden bench", and then the sentence is restarted
with another first word. If that fails too, the model's original text is regenerated.
"""

import math
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from groundsteer.steering.claims import (
    ABSENT_COLUMN,
    CLAIM_COLUMN,
    SENTENCE_END,
    Claim,
    ClaimFinder,
    continues_word,
)
from groundsteer.steering.reasoning import ReasoningDelimiters
from groundsteer.steering.request_args import RetractionPolicy
from groundsteer.steering.vocabulary import Vocabulary
from groundsteer.text.pos_tagging import introduces_noun
from groundsteer.text.truncation import can_end_sentence
from steering_kernels import layout

# The maximum logit gap, in nats, from the top token to a sentence's new first word or to its period. A
# sentence has many valid starts and ends, so this exceeds the limit for a replacement word.
MAX_FIRST_WORD_GAP = MAX_PERIOD_GAP = math.log(50)
# A retry may not repeat any of this many preceding tokens, which would duplicate a list item.
REPETITION_WINDOW = 24
# A failed retry moves back by at most this many words.
MAX_BACKTRACK_WORDS = 3
# Once this many tokens are uncommitted, they are committed even if the clause or word has not ended.
MAX_UNCOMMITTED_TOKENS = 48
# The maximum number of tokens before a position that the text rules read.
CONTEXT_TOKENS = 80


class Rollback(NamedTuple):
    """Truncate the completion to `num_kept_tokens`, and ban or force a token at the next position."""

    num_kept_tokens: int
    banned_token_id: int | None = None
    forced_token_id: int | None = None


@dataclass
class _SentenceState:
    # The index of its first word. None before that word, and if the sentence cannot be restarted.
    first_word: int | None = None
    is_restarted: bool = False
    # The token indices at which a period could end the sentence, ascending.
    clause_ends: list[int] = field(default_factory=list)
    # The first token index of the retry that is not yet accepted.
    retry_start: int | None = None
    # The earlier token indices at which that retry can start instead, ascending.
    backtrack_starts: list[int] = field(default_factory=list)
    # The first token ids of the retracted claims. A reworded mention is flagged whatever its `p_absent`.
    retracted_ids: set[int] = field(default_factory=set)
    # The first token index of the claim that is being retracted. A restart keeps that of the original text.
    claim_start: int = 0
    # The first token indices of the claims that every retry failed to remove.
    restored_starts: frozenset[int] = frozenset()
    # True once no further retraction is attempted in this sentence.
    is_final: bool = False

    def find_last_clause_end(self, max_index: int) -> int | None:
        count = bisect_right(self.clause_ends, max_index)
        return self.clause_ends[count - 1] if count else None


class RetractionController:
    """The retraction state machine of one completion."""

    def __init__(
        self,
        policy: RetractionPolicy,
        vocabulary: Vocabulary,
        prompt_token_ids: Collection[int],
        max_tokens: int,
        delimiters: ReasoningDelimiters,
        is_reasoning: bool,
    ) -> None:
        """At most `max_tokens` are delivered. One more is generated, to get the last one's hidden state."""
        self.policy, self.vocabulary = policy, vocabulary
        self.prompt_token_ids, self.max_tokens = prompt_token_ids, max_tokens
        self.num_retries_left = policy.retries
        self.token_ids: list[int] = []
        # For each token, the gate values of the hidden state that produced it. Its claim columns therefore
        # describe the previous token.
        self.gate_values: list[np.ndarray] = []
        # No rollback removes these tokens, so they can be delivered.
        self.num_committed_tokens = 0
        self.finder, self.sentence = ClaimFinder(), _SentenceState()
        self.is_between_sentences, self.sentence_start = False, 0
        self.delimiters, self.is_reasoning = delimiters, is_reasoning
        # The index of the first token after any reasoning.
        self.answer_start = 0
        # The rollback that the next token follows, and the retraction count to record on that token.
        self.pending_rollback: Rollback | None = None
        self.num_retractions = 0

    @property
    def is_idle(self) -> bool:
        """Whether a sentence of the answer has just ended, and no claim awaits more text."""
        return self.is_between_sentences and not (
            self.is_reasoning or self.finder.pending or self.finder.candidate
        )

    def get_gate_values(self, start: int, end: int) -> np.ndarray:
        """Return the rows of tokens `start` to `end`, with claim columns that describe the token itself."""
        rows = np.array(self.gate_values[start : end + 1])
        for column in (CLAIM_COLUMN, ABSENT_COLUMN):
            rows[:-1, column], rows[-1, column] = rows[1:, column], layout.UNSET
        return rows[: end - start]

    def skip_tokens(self, token_ids: list[int], gate_values: list[np.ndarray]) -> None:
        """Append and commit the rest of a sentence that has no flagged word, without reading it."""
        self.token_ids += token_ids
        self.gate_values += gate_values
        end = self.sentence_start = len(self.token_ids)
        self.finder = ClaimFinder(end, self._get_text(self.answer_start, end))
        self.sentence, self.is_between_sentences = _SentenceState(), True
        self.num_committed_tokens = end - 1

    def add_token(self, token_id: int, gate_values: np.ndarray, is_last: bool) -> Rollback | None:
        """Append a sampled token, and return the rollback that the scheduler must apply, if any.

        `gate_values` is the [NUM_GATE_VALUES] row that produced the token. It is stored and modified.
        """
        position, token_text = len(self.token_ids), self.vocabulary.token_texts[token_id]
        is_extra_token = position == self.max_tokens
        is_partial_word = is_extra_token and continues_word(token_text)
        if is_partial_word or position == self.answer_start:
            # The previous token cannot be a claim: it is reasoning, or part of a truncated word.
            gate_values[CLAIM_COLUMN] = layout.UNSET
        self.finder.set_probe_values(gate_values.tolist())
        self.token_ids.append(token_id)
        self.gate_values.append(gate_values)
        if rollback := self.pending_rollback:
            self.pending_rollback, gate_values[layout.RETRACTIONS] = None, self.num_retractions
            if rollback.banned_token_id is not None and not self._is_plausible_retry(position):
                return self._abandon_retry()
        was_reasoning = self.is_reasoning
        self.is_reasoning = self.delimiters.advance(was_reasoning, token_id)
        if was_reasoning or self.is_reasoning:
            self.num_committed_tokens = position
            self.answer_start = self.sentence_start = position + 1
            self.finder, self.sentence = ClaimFinder(position + 1), _SentenceState()
            return None
        # Neither the end-of-turn token nor the token after `max_tokens` adds to the text.
        is_end_of_text = is_extra_token or (is_last and not token_text)
        for claim in self.finder.finish() if is_end_of_text else self.finder.add_token(token_text):
            if rollback := self._check_claim(claim):
                return rollback
        self._track_sentences(position, token_text)
        self.num_committed_tokens = max(self.num_committed_tokens, self._find_commit_boundary())
        return None

    def _get_text(self, start: int, end: int) -> str:
        token_ids = self.token_ids[max(start, end - CONTEXT_TOKENS) : end]
        return "".join(map(self.vocabulary.token_texts.__getitem__, token_ids))

    def _is_plausible_retry(self, position: int) -> bool:
        token_id, gap = self.token_ids[position], self.gate_values[position][layout.RETRY_GAP]
        token_text, group = self.vocabulary.token_texts[token_id], self.vocabulary.groups[token_id]
        if position == self.sentence.first_word:
            return gap <= MAX_FIRST_WORD_GAP and group != layout.ANSWERS and _is_capitalized(token_text)
        is_new_word = group == layout.WORDS and token_id not in self.token_ids[-REPETITION_WINDOW - 1 : -1]
        return gap <= layout.PLAUSIBLE_NATS and is_new_word

    def _can_retract(self, claim: Claim) -> bool:
        token_id = self.token_ids[claim.first_token]
        # Never retract a word from the prompt, or the answer's first token, which determines its format.
        is_replaceable_word = (
            self.vocabulary.groups[token_id] == layout.WORDS and token_id not in self.prompt_token_ids
        )
        is_final = self.sentence.is_final or claim.first_token in self.sentence.restored_starts
        if not is_replaceable_word or is_final or claim.first_token < self.num_committed_tokens:
            return False
        return bool(self._get_text(self.answer_start, claim.first_token).strip())

    def _check_claim(self, claim: Claim) -> Rollback | None:
        sentence, token_id = self.sentence, self.token_ids[claim.first_token]
        is_flagged = claim.p_absent > self.policy.threshold or token_id in sentence.retracted_ids
        if not is_flagged or not self._can_retract(claim):
            if sentence.retry_start is not None and claim.first_token >= sentence.retry_start:
                sentence.retry_start = None
            return None
        if sentence.retry_start is not None:
            return self._abandon_retry()
        if not self.num_retries_left:
            return None
        sentence.retry_start = claim.first_token
        sentence.backtrack_starts = self._find_backtrack_starts(claim.first_token)
        sentence.retracted_ids.add(token_id)
        if not sentence.is_restarted:
            sentence.claim_start = claim.first_token
        return self._record_retraction(Rollback(claim.first_token, banned_token_id=token_id))

    def _find_backtrack_starts(self, end: int) -> list[int]:
        """Return the first token index of each uncommitted word that introduces the noun at index `end`."""
        starts: list[int] = []
        # The answer's first token is never retracted.
        for start in range(end - 1, max(self.num_committed_tokens - 1, self.answer_start), -1):
            token_id = self.token_ids[start]
            if continues_word(self.vocabulary.token_texts[token_id]):
                continue
            is_word = self.vocabulary.groups[token_id] == layout.WORDS
            if not (is_word and introduces_noun(self._get_text(start, end).strip())):
                break
            starts.insert(0, start)
            if len(starts) == MAX_BACKTRACK_WORDS:
                break
            end = start
        return starts

    def _abandon_retry(self) -> Rollback:
        """Truncate the sentence at a clause end, or else backtrack, restart it or restore its text."""
        sentence, retry_start, first_word = self.sentence, self.sentence.retry_start, self.sentence.first_word
        clause_end = None if retry_start is None else sentence.find_last_clause_end(retry_start)
        if clause_end is not None and clause_end >= self.num_committed_tokens:
            self.sentence = _SentenceState(is_final=True)
            # This completes a retry, so it is allowed even if no retries remain.
            return self._record_retraction(
                Rollback(clause_end, forced_token_id=self.vocabulary.period_token_id), is_counted=False
            )
        if retry_start is not None and sentence.backtrack_starts:
            start = sentence.retry_start = sentence.backtrack_starts.pop()
            return self._record_retraction(
                Rollback(start, banned_token_id=self.token_ids[start]), is_counted=False
            )
        if rollback := self._restart_sentence():
            return rollback
        first_change = (
            first_word
            if sentence.is_restarted and (first_word or 0) >= self.num_committed_tokens
            else retry_start
        )
        assert first_change is not None
        self.sentence = _SentenceState(restored_starts=sentence.restored_starts | {sentence.claim_start})
        self.num_retractions = 0
        return self._apply_rollback(Rollback(first_change))

    def _restart_sentence(self) -> Rollback | None:
        sentence, first_word = self.sentence, self.sentence.first_word
        if (
            first_word is None
            or first_word < self.num_committed_tokens
            or sentence.is_restarted
            or not self.num_retries_left
        ):
            return None
        self.sentence = replace(sentence, is_restarted=True, retry_start=None)
        return self._record_retraction(Rollback(first_word, banned_token_id=self.token_ids[first_word]))

    def _record_retraction(self, rollback: Rollback, is_counted: bool = True) -> Rollback:
        self.num_retries_left -= is_counted
        num_earlier_retractions = int(
            sum(values[layout.RETRACTIONS] for values in self.gate_values[rollback.num_kept_tokens :])
        )
        self.num_retractions = num_earlier_retractions + is_counted
        return self._apply_rollback(rollback)

    def _apply_rollback(self, rollback: Rollback) -> Rollback:
        del self.token_ids[rollback.num_kept_tokens :], self.gate_values[rollback.num_kept_tokens :]
        self.sentence_start = min(self.sentence_start, rollback.num_kept_tokens)
        self.sentence.clause_ends = [
            end for end in self.sentence.clause_ends if end <= rollback.num_kept_tokens
        ]
        self.finder = ClaimFinder(
            rollback.num_kept_tokens, self._get_text(self.answer_start, rollback.num_kept_tokens)
        )
        self.pending_rollback, self.is_between_sentences = rollback, False
        return rollback

    def _track_sentences(self, position: int, token_text: str) -> None:
        previous_text = self.vocabulary.token_texts[self.token_ids[position - 1]] if position else ""
        if SENTENCE_END.search(token_text):
            self.sentence, self.sentence_start = _SentenceState(), position + 1
            self.is_between_sentences = True
        elif self.is_between_sentences:
            self.is_between_sentences = False
            # A list marker or a JSON key is never replaced, so it is not a restart point.
            is_answer_start = not self._get_text(self.answer_start, position).strip()
            self.sentence.first_word = (
                position if _is_capitalized(token_text) and not is_answer_start else None
            )
        elif previous_text[-1:].isalpha() and token_text[:1] in (" ", ","):
            is_period_plausible = self.gate_values[position][layout.PERIOD_GAP] <= MAX_PERIOD_GAP
            if is_period_plausible and can_end_sentence(
                self._get_text(self.sentence_start, position), token_text
            ):
                self.sentence.clause_ends.append(position)

    def _find_commit_boundary(self) -> int:
        """Return how many tokens can be committed. The last cannot: its hidden state is not computed yet."""
        last_index, sentence = len(self.token_ids) - 1, self.sentence
        if sentence.is_final or not (self.num_retries_left or sentence.retry_start is not None):
            return last_index
        first_unconfirmed = (
            min(last_index, self.finder.first_pending_token)
            if sentence.retry_start is None
            else sentence.retry_start
        )
        # Index 0 is never a clause end or a restart point, so `or` is safe.
        boundary = (
            sentence.find_last_clause_end(first_unconfirmed)
            or sentence.first_word
            or min(self._find_backtrack_starts(first_unconfirmed), default=first_unconfirmed)
        )
        if last_index - boundary < MAX_UNCOMMITTED_TOKENS:
            return boundary
        self.sentence = _SentenceState()
        return last_index


def _is_capitalized(token_text: str) -> bool:
    return token_text.strip().isalpha() and token_text.strip()[0].isupper()
