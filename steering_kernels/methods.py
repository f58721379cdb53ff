"""The registry of steering methods. Tensor layouts, settings, reports and the playground derive from it."""

from enum import Enum, auto
from typing import NamedTuple


class Action(Enum):
    """How a method intervenes in generation."""

    GATED_ADD = auto()  # adds a steering vector to the residual stream where a gate fires
    CONSTANT_ADD = auto()  # adds a steering vector to the residual stream at every token
    RERANK = auto()  # evaluates a gate in the decoder layers, and re-ranks plausible tokens at the LM head
    PROJECT = auto()  # subtracts a subspace projection from the final hidden state
    RETRACT = auto()  # rolls back generated tokens after scoring them


class Method(NamedTuple):
    """A method's action, and the description that the API and the playground show."""

    action: Action
    summary: str

    @property
    def modifies_residual_stream(self) -> bool:
        return self.action in (Action.GATED_ADD, Action.CONSTANT_ADD)

    @property
    def has_rules(self) -> bool:
        return self.modifies_residual_stream or self.action is Action.RERANK


METHODS = {
    "mgap": Method(
        Action.PROJECT, "Subtracts the language prior from the final hidden state, more at high entropy."
    ),
    "revis": Method(
        Action.GATED_ADD, "Adds a visual steering vector where the hidden state points away from it."
    ),
    "guard": Method(Action.RERANK, "Re-ranks plausible tokens where the next may name an absent object."),
    "retract": Method(Action.RETRACT, "Retracts an object that is probably absent, and resumes generation."),
    "vector": Method(Action.CONSTANT_ADD, "Adds a control vector at every token."),
}
# Gates that score without steering. Each scores the hidden state that has the token as its input, so the
# value arrives one decode step after the token.
HINDSIGHT, CLAIM, ABSENT = "hindsight", "claim", "absent"
# These score the hidden state that produces the token: that of a JSON value, or the answer to a query.
FIELD, QUERY = "field", "query"
READ_ONLY_GATES = (HINDSIGHT, CLAIM, ABSENT, FIELD, QUERY)
# Every name that a rule can belong to, in column order.
GATES = (*(name for name, method in METHODS.items() if method.has_rules), *READ_ONLY_GATES)


def select_methods(*actions: Action) -> frozenset[str]:
    """Return the names of the methods whose action is one of `actions`."""
    return frozenset(name for name, method in METHODS.items() if method.action in actions)


RESIDUAL_STREAM_METHODS = select_methods(Action.GATED_ADD, Action.CONSTANT_ADD)
RERANKING_METHODS = select_methods(Action.RERANK)
