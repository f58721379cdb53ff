"""The constants of `layout` as `tl.constexpr`, the only globals that a Triton kernel may read."""

import triton.language as tl

from steering_kernels import layout

FIRST_POSITION = tl.constexpr(layout.FIRST_POSITION)
PROFILE = tl.constexpr(layout.PROFILE)
UNCONSTRAINED = tl.constexpr(layout.UNCONSTRAINED)
THRESHOLD = tl.constexpr(layout.THRESHOLD)
ALPHA = tl.constexpr(layout.ALPHA)
MGAP_ALPHA = tl.constexpr(layout.MGAP_ALPHA)
MGAP_LAMBDA = tl.constexpr(layout.MGAP_LAMBDA)
RANK_START = tl.constexpr(layout.RANK_START)
RANK_STOP = tl.constexpr(layout.RANK_STOP)
PARAMS_WIDTH = tl.constexpr(layout.PARAMS_WIDTH)
SLOT = tl.constexpr(layout.SLOT)
RISK = tl.constexpr(layout.RISK)
ENTROPY = tl.constexpr(layout.ENTROPY)
DELTA = tl.constexpr(layout.DELTA)
BETA = tl.constexpr(layout.BETA)
RETRY_GAP = tl.constexpr(layout.RETRY_GAP)
ARGMAX_CHANGED = tl.constexpr(layout.ARGMAX_CHANGED)
RERANK_WEIGHT = tl.constexpr(layout.RERANK_WEIGHT)
TOKEN_STATE_WIDTH = tl.constexpr(layout.TOKEN_STATE_WIDTH)
UNGROUPED = tl.constexpr(layout.UNGROUPED)
ANSWERS = tl.constexpr(layout.ANSWERS)
PLAUSIBLE_NATS = tl.constexpr(layout.PLAUSIBLE_NATS)
UNSET = tl.constexpr(layout.UNSET)
EPSILON = tl.constexpr(layout.EPSILON)
INF = tl.constexpr(float("inf"))
