"""Column layouts of the tensors that the ops share. Imports neither torch nor Triton.

request_params  float32 [num_slots + 1, PARAMS_WIDTH]: one row per request. The last row is always disabled,
                so that slot -1 can index it.
token_state     float32 [num_tokens, TOKEN_STATE_WIDTH]: each token's slot (-1 if unsteered) and gate values.
rule tensors    one set per layer, padded to one shape across profiles: see `reference.gated_add`.
token_groups    int8 [vocab_size]: re-ranking moves probability only within a group: see `reference.rerank`.
"""

import math
from collections.abc import Sequence

from steering_kernels.methods import GATES

# Columns of `request_params`. THRESHOLD and ALPHA are each the first of len(GATES) columns.
FIRST_POSITION = 0
PROFILE = 1
# Set only by the start-up self-test, which must see steering change the logits whatever the top token is.
UNCONSTRAINED = 2
THRESHOLD = 3
ALPHA = THRESHOLD + len(GATES)
MGAP_ALPHA, MGAP_LAMBDA, RANK_START, RANK_STOP = range(ALPHA + len(GATES), ALPHA + len(GATES) + 4)
PARAMS_WIDTH = RANK_STOP + 1

# Columns of `token_state`. RISK is the first of len(GATES) columns.
SLOT = 0
RISK = 1
ENTROPY, DELTA, BETA = range(RISK + len(GATES), RISK + len(GATES) + 3)
# On the first token after a retraction: the maximum logit minus the maximum among unbanned tokens, in nats.
RETRY_GAP = BETA + 1
# The maximum logit minus the period token's logit, in nats.
PERIOD_GAP = RETRY_GAP + 1
# 1 if re-ranking changed the argmax of the logits.
ARGMAX_CHANGED = PERIOD_GAP + 1
RETRACTIONS = ARGMAX_CHANGED + 1
# The first NUM_GATE_VALUES columns are copied to the host. The rest hold one weight per re-ranking rule.
NUM_GATE_VALUES = RERANK_WEIGHT = RETRACTIONS + 1
MAX_RERANKING_RULES = 16
TOKEN_STATE_WIDTH = 1 << (RERANK_WEIGHT + MAX_RERANKING_RULES - 1).bit_length()

# Values of `token_groups`. ANSWERS holds the yes and no tokens.
UNGROUPED, WORDS, ANSWERS = range(3)
# A token is plausible if its probability is at least a tenth of the top token's.
PLAUSIBLE_NATS = math.log(10)

# Below every cosine: the value of a gate that has not run, and the threshold of one that always fires.
UNSET = -2.0
EPSILON = 1e-12


def get_threshold_column(gate: str) -> int:
    """Return the column of `request_params` that holds the threshold of `gate`."""
    return THRESHOLD + GATES.index(gate)


def get_alpha_column(gate: str) -> int:
    """Return the column of `request_params` that holds the steering strength of `gate`."""
    return ALPHA + GATES.index(gate)


def get_risk_column(gate: str) -> int:
    """Return the column of `token_state` that holds the risk score of `gate`."""
    return RISK + GATES.index(gate)


def create_disabled_row() -> list[float]:
    """Return the `request_params` row of a request that is never steered."""
    row = [0.0] * PARAMS_WIDTH
    row[FIRST_POSITION] = math.inf
    row[THRESHOLD:ALPHA] = [math.inf] * len(GATES)
    return row


def get_enabled_gates(params_row: Sequence[float]) -> frozenset[str]:
    """Return the gates that `params_row` enables, plus "mgap" if its rank range is set."""
    gates = [gate for gate in GATES if params_row[get_threshold_column(gate)] < math.inf]
    return frozenset(gates + ["mgap"] * (params_row[RANK_STOP] > 0))
