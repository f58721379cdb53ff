"""The endpoint plugin, through which each of vLLM's API processes sets up steering."""

from argparse import Namespace
from typing import ClassVar

from fastapi import FastAPI
from starlette.datastructures import State
from vllm.v1.engine.async_llm import AsyncLLM

from groundsteer.api import aliases, openapi, routes
from groundsteer.api.body_drain import BodyDrainMiddleware
from groundsteer.steering.registry import ProfileRegistry
from groundsteer.steering.request_args import PLUGIN_KEY
from groundsteer.vllm_adapter.config import get_plugin_config
from groundsteer.vllm_adapter.frontend import request_context, self_test, verify_route
from groundsteer.vllm_adapter.frontend.engine_client import SteeredClient
from groundsteer.vllm_adapter.frontend.middleware import AdmissionMiddleware
from groundsteer.vllm_adapter.frontend.profile_manager import ProfileManager
from groundsteer.vllm_adapter.frontend.query_client import QueryClient
from groundsteer.vllm_adapter.frontend.reasoning_policy import ReasoningPolicy
from groundsteer.vllm_adapter.frontend.serving import patch_serving_handlers
from groundsteer.vllm_adapter.patches.install import install_patches


class SteeringPlugin:
    """Implements vLLM's `EndpointPlugin` protocol."""

    name = PLUGIN_KEY
    required_tasks = None
    # The app's state, once it is initialized in this process.
    state: ClassVar[State | None] = None

    def attach_router(self, app: FastAPI) -> None:
        """Add groundsteer's routes and middleware, and document `steering` in the OpenAPI schema."""
        if not hasattr(app.state.args, "max_body_mb"):
            raise RuntimeError("Start this plugin with `groundsteer serve`, which also patches the engine")
        routes.attach_routes(app)
        app.include_router(verify_route.router)
        app.add_middleware(AdmissionMiddleware, state=app.state)
        # This must be outermost, and vLLM adds its authentication middleware after the plugin's.
        build_stack = app.build_middleware_stack
        app.build_middleware_stack = lambda: BodyDrainMiddleware(build_stack())  # type: ignore[method-assign]
        openapi.document_steering(app)

    async def init_state(self, engine_client: AsyncLLM, state: State, args: Namespace) -> None:
        """Self-test the profiles, then attach steering to every generation request and its response."""
        install_patches(engine_client, args)

        registry = ProfileRegistry.from_config(get_plugin_config(engine_client.vllm_config))
        client = SteeredClient(engine_client)
        profile_manager = ProfileManager(
            engine_client, registry, args.profile_directory, args.rollout.default
        )
        state.profile_manager = profile_manager

        await self_test.run_self_test(client, registry)
        if args.profile_directory:
            test_profile = self_test.build_test_profile(engine_client.vllm_config)
            async with profile_manager.pin_profile(test_profile):
                await self_test.run_self_test(client, ProfileRegistry({"<reserved slot>": test_profile}))
        await profile_manager.start()

        reasoning_policy = ReasoningPolicy(engine_client.vllm_config, engine_client.renderer.tokenizer)
        renderer = state.openai_serving_chat.online_renderer
        state.query_client = QueryClient(client, renderer, profile_manager, reasoning_policy.delimiters)
        await state.query_client.start()
        request_context.patch_generate(state.query_client, reasoning_policy)
        patch_serving_handlers(state)
        aliases.patch_model_listing(state)
        SteeringPlugin.state = state
