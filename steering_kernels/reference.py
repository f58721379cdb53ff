"""PyTorch reference implementations of the ops: the CPU path, and the test oracle for the Triton kernels.

On a CPU the model's weights evict this code and its data from the cache at every step, so each torch call
costs tens of microseconds regardless of tensor size. Minimize the number of calls before the bytes moved.

`layout` describes `token_state`, `request_params` and `token_groups`.
"""

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear

from steering_kernels import layout

# Elements processed per chunk, so that the intermediate tensors stay in the CPU cache.
_CHUNK_NUMEL = 1 << 20


def _gather_params(token_state: Tensor, request_params: Tensor) -> Tensor:
    """Return each token's row of `request_params`. Slot -1 selects the disabled last row."""
    return request_params.index_select(0, token_state.select(1, layout.SLOT).long() % request_params.shape[0])


def _add_directions(target: Tensor, weights: Tensor, directions: Tensor, sparse: bool = False) -> None:
    """Compute `target += weights @ directions` in float32. A row with all-zero weights is unchanged.

    Pass `sparse` if most rows have all-zero weights: those rows are then not read.
    """
    if target.dtype == torch.float32 and not sparse:
        target.addmm_(weights, directions)
    elif len(active_rows := weights.any(1).nonzero()[:, 0]):
        dtype_max = torch.finfo(target.dtype).max
        for rows in active_rows.split(max(1, _CHUNK_NUMEL // target.shape[1])):
            updated = target.index_select(0, rows).float().addmm_(weights[rows], directions)
            if target.dtype != torch.float32:
                # A masked logit stays at -inf; no other value may overflow to infinity.
                updated = torch.where(updated == -torch.inf, updated, updated.clamp(-dtype_max, dtype_max))
                updated = updated.to(target.dtype)
            target.index_copy_(0, rows, updated)


def init_token_state(
    token_state: Tensor, slots: Tensor, query_start_loc: Tensor, positions: Tensor, request_params: Tensor
) -> None:
    """Reset `token_state`, and write each token's slot: its request's if it produces output, otherwise -1.

    `slots` is [num_requests], `query_start_loc` [num_requests + 1] and `positions` [num_tokens]. Request `i`
    has the tokens from `query_start_loc[i]` to `query_start_loc[i + 1]`, at least one. Later tokens are
    padding.
    """
    if token_state.shape[0] > slots.shape[0]:
        request_indices = torch.bucketize(
            torch.arange(len(token_state), device=token_state.device), query_start_loc[1:], right=True
        )
        slots = torch.nn.functional.pad(slots, (0, 1), value=len(request_params) - 1)[request_indices]
    unsteered = positions < request_params.select(1, layout.FIRST_POSITION).index_select(0, slots)
    token_state.zero_()[:, : layout.RETRY_GAP] = layout.UNSET
    token_state.select(1, layout.SLOT).copy_(slots).masked_fill_(unsteered, -1)


def compute_risk_scores(normalized_states: Tensor, gates: Tensor, offsets: Tensor) -> Tensor:
    """Return each rule's risk: the minimum of `gate · state + offset` over its conditions, within [-1, 1].

    `normalized_states` is [num_tokens, hidden_size] with unit-norm rows, `gates` is
    [..., num_conditions, hidden_size] and `offsets` [..., num_conditions]. The result is [num_tokens, ...].
    """
    scores = linear(normalized_states, gates.flatten(0, -2), offsets.flatten())
    return scores.view(-1, *offsets.shape).amin(-1).clamp_(-1, 1)


def gated_add(
    hidden_states: Tensor,
    residual: Tensor | None,
    token_state: Tensor,
    request_params: Tensor,
    gates: Tensor,
    offsets: Tensor,
    steering_vectors: Tensor | None,
    gate_indices: Tensor,
    weight_columns: Tensor,
) -> None:
    """Add `alpha * steering_vector` to `hidden_states` for each rule whose risk exceeds its gate's threshold.

    Every rule scores the residual stream, `hidden_states + residual`, before any addition. `token_state`
    keeps each gate's maximum risk. A padding rule has offsets of -inf and a zero steering vector.

    Args:
        hidden_states, residual: [num_tokens, hidden_size].
        gates: [num_profiles, num_rules, num_conditions, hidden_size].
        offsets: [num_profiles, num_rules, num_conditions].
        steering_vectors: [num_profiles, num_rules, hidden_size].
        gate_indices: [num_profiles, num_rules], indices into GATES.
        weight_columns: [num_profiles, num_rules]. A rule with an entry above 0 has no steering vector here.
            It writes `alpha / ‖residual stream‖` to that column of `token_state`, for `rerank`.
    """
    num_tokens = hidden_states.shape[0]
    token_state = token_state[:num_tokens]
    params, profile_indices = _gather_params(token_state, request_params), range(len(gate_indices))
    if len(profile_indices) > 1:
        # Read only the profiles in this batch, so the cost is independent of the buffer capacity.
        slots, profiles = token_state.select(1, layout.SLOT), params.select(1, layout.PROFILE)
        active = {int(profile) for slot, profile in zip(slots.tolist(), profiles.tolist()) if slot >= 0}
        if not active:
            return
        profile_indices, span = range(min(active), max(active) + 1), slice(min(active), max(active) + 1)
        gates, offsets = gates[span], offsets[span]
        gate_indices, weight_columns = gate_indices[span], weight_columns[span]
        steering_vectors = None if steering_vectors is None else steering_vectors[span]
    residual_stream = hidden_states.float() if residual is None else hidden_states.float() + residual
    norms = vector_norm(residual_stream, dim=1, keepdim=True).clamp_min_(layout.EPSILON)
    risks = compute_risk_scores(residual_stream / norms, gates, offsets)
    if len(profile_indices) > 1:
        is_other_profile = params[:, layout.PROFILE, None] != torch.tensor(
            profile_indices, device=hidden_states.device
        )
        risks.masked_fill_(is_other_profile[:, :, None], -torch.inf)
    risks, gate_indices = risks.flatten(1), gate_indices.view(1, -1).expand(num_tokens, -1)
    token_state[:, layout.RISK :].scatter_reduce_(1, gate_indices, risks, "amax")
    fired = risks.gt_(params[:, layout.THRESHOLD :].gather(1, gate_indices))
    weights = fired.mul_(params[:, layout.ALPHA :].gather(1, gate_indices))
    if steering_vectors is not None:
        _add_directions(hidden_states, weights, steering_vectors.flatten(0, 1))
    columns = weight_columns.view(1, -1)
    token_state.scatter_add_(1, columns.expand(num_tokens, -1), weights.div_(norms).where(columns > 0, 0))


def constrain_logits(
    original: Tensor, steered: Tensor, token_groups: Tensor, unconstrained: Tensor | bool = False
) -> Tensor:
    """Return the `steered` logits, restricted so that probability moves only within the top token's group.

    Probability moves among the plausible WORDS, or among the ANSWERS. Every other token keeps its
    probability. A row stays `original` if its top token is UNGROUPED, or if the new top token would be
    outside the group. The tensors are [num_rows, num_candidates], and need only include tokens that may
    change or are plausible.
    """
    max_logits, top_tokens = original.max(1, keepdim=True)
    group, plausible = token_groups.gather(1, top_tokens), original >= max_logits - layout.PLAUSIBLE_NATS
    allowed = (token_groups == group) & (group != layout.UNGROUPED) & (plausible | (group == layout.ANSWERS))
    outside = ~(allowed | unconstrained)
    steered = steered.masked_fill(outside, -torch.inf)
    group_log_mass = original.masked_fill(outside, -torch.inf).logsumexp(1, keepdim=True)
    steered = steered.log_softmax(1).add_(group_log_mass)
    outside_max = original.where(outside & plausible, -torch.inf).amax(1, keepdim=True)
    return steered.where(~outside & (steered.amax(1, keepdim=True) > outside_max), original)


def rerank(
    logits: Tensor, token_state: Tensor, request_params: Tensor, logit_deltas: Tensor, token_groups: Tensor
) -> None:
    """Add `weights @ logit_deltas` to `logits` [num_rows, vocab_size], restricted by `constrain_logits`.

    `logit_deltas` is [num_profiles, num_rules, vocab_size]. `gated_add` wrote the weights to `token_state`.
    """
    weights = token_state[:, layout.RERANK_WEIGHT : layout.RERANK_WEIGHT + logit_deltas.shape[1]]
    if not len(rows := weights.any(1).nonzero()[:, 0]):
        return
    params = _gather_params(token_state.index_select(0, rows), request_params)
    original = logits.index_select(0, rows).float()
    unconstrained = params[:, layout.UNCONSTRAINED, None] != 0
    # Few tokens can change, so the remaining work uses only those columns.
    relative_logits = (original - original.amax(1, keepdim=True)).nan_to_num_(-torch.inf).amax(0)
    is_candidate = relative_logits >= (-torch.inf if unconstrained.any() else -layout.PLAUSIBLE_NATS - 0.01)
    token_ids = is_candidate.logical_or_(token_groups == layout.ANSWERS).nonzero()[:, 0]
    original = original[:, token_ids]
    row_deltas = logit_deltas[:, :, token_ids][params[:, layout.PROFILE].long()]
    steered = original + (weights[rows, :, None] * row_deltas).sum(1)
    constrained = constrain_logits(
        original, steered, token_groups[token_ids].expand_as(original), unconstrained
    )
    token_state[rows, layout.ARGMAX_CHANGED] = (constrained.argmax(1) != original.argmax(1)).float()
    dtype_max = torch.finfo(logits.dtype).max
    clamped = constrained.clamp(-dtype_max, dtype_max).where(original.isfinite(), original)
    logits[rows[:, None], token_ids] = clamped.to(logits.dtype)


def compute_entropy(logits: Tensor) -> Tensor:
    """Return the entropy in nats of each row of `logits` [num_rows, vocab_size]. A logit of -inf adds 0."""
    if logits.numel() > _CHUNK_NUMEL and len(logits) > 1:
        return torch.cat([compute_entropy(half) for half in logits.chunk(2)])
    probs = logits.softmax(1, dtype=torch.float32)
    # Any one token gives the normalizer, unless its probability underflows. That saves two passes.
    logit, prob = logits.select(1, 0), probs.select(1, 0)
    if min(prob.tolist()) < 1e-30:
        logit, prob = logits.amax(1), probs.amax(1)
    log_normalizer = logit - prob.log()
    return log_normalizer.sub_(probs.mul_(logits).nansum(1)).clamp_min_(0)


def mgap(
    logits: Tensor,
    hidden_states: Tensor,
    token_state: Tensor,
    request_params: Tensor,
    basis: Tensor,
    head_basis: Tensor | None,
) -> None:
    """Compute `logits -= β (W V)(Vᵀ h)`, with `β = α tanh(λ H) δ` and `δ = 1 - ‖Vᵀh‖ / ‖h‖`.

    W is the LM head's weight and H the entropy of the logits. H, δ and β are written to `token_state`.

    Args:
        logits: [num_rows, vocab_size].
        hidden_states: h, [num_rows, hidden_size].
        basis: Vᵀ, [num_ranks, hidden_size], with the rows of all profiles concatenated.
        head_basis: (W V)ᵀ, [num_ranks, vocab_size]. Pass None for a nonlinear LM head: the op then updates
            `hidden_states` instead, as `h -= β V Vᵀ h`.
    """
    params = _gather_params(token_state, request_params)
    alpha, lambda_, rank_starts, rank_stops = params[:, layout.MGAP_ALPHA :].unbind(1)
    rank_ranges = sorted(set(zip(rank_starts.tolist(), rank_stops.tolist())))
    # One range per profile in this batch. No other rank is read, whatever the number of loaded profiles.
    active_ranges = {int(start): int(stop) for start, stop in rank_ranges if stop}
    first_rank, last_rank = min(active_ranges, default=0), max(active_ranges.values(), default=0)
    float_states = hidden_states.float()
    coefficients = linear(float_states, basis[first_rank:last_rank])
    if len(rank_ranges) > 1:
        ranks = torch.arange(first_rank, last_rank, device=basis.device)
        coefficients.masked_fill_((ranks < rank_starts[:, None]) | (ranks >= rank_stops[:, None]), 0)
    entropy = compute_entropy(logits)
    norms = vector_norm(float_states, dim=1).clamp_min_(layout.EPSILON)
    delta = (1 - vector_norm(coefficients, dim=1) / norms).clamp_min_(0)
    beta = (lambda_ * entropy).tanh_().mul_(delta).mul_(alpha)
    token_state[:, layout.ENTROPY : layout.BETA + 1] = torch.stack([entropy, delta, beta], 1)
    coefficients.mul_(-beta[:, None])
    target, directions = (hidden_states, basis) if head_basis is None else (logits, head_basis)
    for start, stop in active_ranges.items():
        weights = coefficients[:, start - first_rank : stop - first_rank]
        _add_directions(target, weights, directions[start:stop], sparse=len(active_ranges) > 1)
