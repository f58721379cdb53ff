"""The MGAP paper's ablation without δ, where β = α γ. Importing this changes MGAP in the engine process.

python -m groundsteer serve --worker-extension-cls benchmarks.mgap_without_delta.Extension
"""

from groundsteer.vllm_adapter.worker.lm_head import MgapHead
from steering_kernels import layout

apply_mgap = MgapHead.__call__


def apply_mgap_without_delta(head, logits, hidden_states, token_state, request_params):
    """The change of a linear LM head's logits is proportional to δ."""
    change = apply_mgap(head, logits.clone(), hidden_states, token_state, request_params) - logits
    return logits + change / token_state[:, layout.DELTA, None].clamp_min(layout.EPSILON)


MgapHead.__call__ = apply_mgap_without_delta


class Extension:
    pass
