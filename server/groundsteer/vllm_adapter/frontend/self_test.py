"""Verifies at start-up, through the compiled engine and its CUDA graphs, that steering changes the logits."""

import math
import uuid
from dataclasses import replace

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.inputs import tokens_input

from calibration_artifacts.profile import Metadata, ModelInfo, Profile, Rules
from calibration_artifacts.settings import Steering
from groundsteer.steering.outputs import SteeredRequest
from groundsteer.steering.plan import MAX_LAMBDA, SteeringPlan
from groundsteer.steering.registry import ProfileRegistry
from groundsteer.vllm_adapter.config import get_buffer_capacity
from groundsteer.vllm_adapter.frontend.engine_client import SteeredClient
from steering_kernels import layout
from steering_kernels.methods import CLAIM, METHODS, Action

# Indexed by the position of the generated token that each phase produces.
PHASES = ("prefill", "decode")

# For each generated token, the top logprobs by token ID.
type TopLogprobs = list[dict[int, float]]


def build_test_profile(vllm_config: VllmConfig) -> Profile:
    """Return a profile with a steering vector at every reserved layer, to test loading at run time."""
    capacity, model_config = get_buffer_capacity(vllm_config), vllm_config.model_config
    model_info = ModelInfo(
        name="self-test",
        hidden_size=model_config.get_hidden_size(),
        num_layers=model_config.get_total_num_hidden_layers(),
    )
    vector = torch.linspace(-1, 1, model_info.hidden_size)
    fields = {"model": model_info, "mgap": {"rank": 1}, "vector": {} if capacity.layers else None}
    rules = {("vector", layer): Rules.from_control_vector(vector) for layer in capacity.layers}
    return Profile(Metadata.model_validate(fields), (vector / vector.norm())[None], rules)


def _build_forced_plan(
    registry: ProfileRegistry, profile_name: str, method: str, first_position: int
) -> SteeringPlan:
    """Return a plan whose gate is open for every generated token from `first_position` on."""
    steering = Steering.model_validate({"profile": profile_name, method: {"alpha": 10.0}})
    plan = registry.build_plan(steering, has_image=False)
    assert plan is not None
    row = list(plan.params_row)
    row[layout.FIRST_POSITION] = first_position
    row[layout.MGAP_LAMBDA], row[layout.UNCONSTRAINED] = MAX_LAMBDA, 1
    if METHODS[method].has_rules:
        row[layout.get_threshold_column(method)] = layout.UNSET
    return replace(plan, params_row=tuple(row))


async def _generate_logprobs(
    client: SteeredClient, request: SteeredRequest | None, dp_rank: int | None
) -> TopLogprobs:
    prompt = tokens_input([11, 12, 13, 14], cache_salt=uuid.uuid4().hex)
    params = SamplingParams(
        temperature=0,
        max_tokens=len(PHASES),
        logprobs=min(5, client.engine.model_config.max_logprobs),
        ignore_eos=True,
        detokenize=False,
    )
    final_output = await client.generate_final_output(
        request, prompt, params, "self-test", data_parallel_rank=dp_rank
    )
    if request:
        request.add_output(final_output)
    logprobs = final_output.outputs[0].logprobs
    assert logprobs is not None
    return [{token_id: entry.logprob for token_id, entry in position.items()} for position in logprobs]


async def _test_method(
    client: SteeredClient,
    registry: ProfileRegistry,
    profile_name: str,
    method: str,
    dp_rank: int | None,
    baseline: TopLogprobs,
) -> str | None:
    """Return an error message if `method` has no effect. `baseline` is from an unsteered request."""
    if METHODS[method].action is Action.RETRACT:
        steering = Steering.model_validate({"profile": profile_name, method: {}})
        plan = registry.build_plan(steering, has_image=False)
        assert plan is not None
        await _generate_logprobs(client, request := SteeredRequest(plan), dp_rank)
        claim_risk = request.choices[0].get_gate_values()[0][layout.get_risk_column(CLAIM)]
        return None if claim_risk > layout.UNSET else "the claim probe did not run"
    column = layout.get_risk_column(method) if METHODS[method].has_rules else layout.ENTROPY
    # Dummy weights are so small that every token has the same logprob, steered or not.
    has_weights = client.engine.vllm_config.load_config.load_format != "dummy"
    for position, phase in enumerate(PHASES):
        request = SteeredRequest(_build_forced_plan(registry, profile_name, method, position))
        steered = await _generate_logprobs(client, request, dp_rank)
        if not layout.UNSET < request.choices[0].get_gate_values()[position][column] < math.inf:
            return f"its gate did not run in {phase}"
        if has_weights and steered[position] == baseline[position]:
            return f"the logits did not change in {phase}"
    return None


async def run_self_test(client: SteeredClient, registry: ProfileRegistry) -> None:
    """Raise RuntimeError unless every method of every profile takes effect on every data-parallel rank."""
    dp_ranks = client.engine.engine_core.engine_ranks_managed
    for dp_rank in dp_ranks if len(dp_ranks) > 1 else [None]:
        baseline = await _generate_logprobs(client, None, dp_rank)
        for name, profile in registry.profiles.items():
            for method in profile.metadata.methods:
                if error_message := await _test_method(client, registry, name, method, dp_rank, baseline):
                    raise RuntimeError(
                        f"Start-up self-test failed: with {method} of profile {name} held open, "
                        f"{error_message}. Completions would not be steered. Try --enforce-eager, and "
                        "report the model and flags."
                    )
