"""The routes that groundsteer adds: the profile listing, the playground and the offline API docs."""

from pathlib import Path
from typing import Literal

from fastapi import APIRouter, FastAPI, Request
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel
from starlette.routing import Route

from calibration_artifacts.profile import ModelInfo, Profile
from calibration_artifacts.settings import SETTINGS
from steering_kernels.methods import CLAIM, HINDSIGHT, METHODS, Action

PLAYGROUND_DIRECTORY = Path(__file__).with_name("playground")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'"
}
router = APIRouter()


class SettingCard(BaseModel):
    description: str
    minimum: float
    maximum: float | None = None
    # Whether the value must be an integer.
    whole: bool


class MethodCard(BaseModel):
    summary: str
    defaults: dict[str, float | int]
    settings: dict[str, SettingCard]
    layers: list[int] = []
    stored_rank: int | None = None
    expected_rate: float | None = None


class ProfileCard(BaseModel):
    id: str
    object: Literal["steering.profile"] = "steering.profile"
    default: bool
    sha256: str
    model: ModelInfo
    methods: dict[str, MethodCard]
    hindsight: bool
    claims: bool
    recommendation: dict[str, dict[str, float | int]]


class RefusedFile(BaseModel):
    id: str
    reason: str


class ProfileList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ProfileCard]
    # Files in --profile-dir that cannot be loaded, or that --default-steering requires but are missing.
    # A previous version of such a file may still be served.
    refused: list[RefusedFile]


def _build_setting_cards(method: str, stored_rank: int | None) -> dict[str, SettingCard]:
    cards = {}
    for name, field_schema in SETTINGS[METHODS[method].action].model_json_schema()["properties"].items():
        number_schema, _null_schema = field_schema["anyOf"]
        cards[name] = SettingCard(
            description=field_schema["description"],
            minimum=number_schema["minimum"],
            maximum=stored_rank if name == "rank" else number_schema.get("maximum"),
            whole=number_schema["type"] == "integer",
        )
    return cards


def _build_profile_card(name: str, profile: Profile, is_default: bool) -> ProfileCard:
    metadata = profile.metadata
    stored_rank = None if profile.basis is None else len(profile.basis)
    methods = {
        method: MethodCard(
            summary=METHODS[method].summary,
            defaults=defaults.model_dump(exclude={"quantiles"}),
            settings=_build_setting_cards(method, stored_rank),
            layers=profile.get_layers(method),
            stored_rank=stored_rank if METHODS[method].action is Action.PROJECT else None,
            expected_rate=metadata.expected_rates.get(method),
        )
        for method, defaults in metadata.get_enabled().items()
    }
    recommendation = profile.recommended.model_dump(exclude_none=True)
    return ProfileCard(
        id=name,
        default=is_default,
        sha256=profile.digest,
        model=metadata.model,
        methods=methods,
        hindsight=bool(profile.get_layers(HINDSIGHT)),
        claims=bool(profile.get_layers(CLAIM)),
        recommendation=recommendation,
    )


@router.get("/v1/steering/profiles", summary="List steering profiles", response_model_exclude_none=True)
async def list_profiles(request: Request) -> ProfileList:
    profile_manager = request.app.state.profile_manager
    profiles = enumerate(profile_manager.registry.profiles.items())
    return ProfileList(
        data=[
            _build_profile_card(name, profile, is_default=index == 0) for index, (name, profile) in profiles
        ],
        refused=[RefusedFile(id=name, reason=reason) for name, reason in profile_manager.file_errors.items()],
    )


@router.get("/", include_in_schema=False)
async def redirect_root() -> RedirectResponse:
    return RedirectResponse("playground")


@router.get("/playground", include_in_schema=False)
async def get_playground_page() -> FileResponse:
    return FileResponse(PLAYGROUND_DIRECTORY / "index.html", headers=_SECURITY_HEADERS)


# The page's URLs are relative to /playground, and only that route sends its security policy.
@router.get("/playground/", include_in_schema=False)
@router.get("/playground/index.html", include_in_schema=False)
async def redirect_to_playground() -> RedirectResponse:
    return RedirectResponse("../playground")


async def get_offline_docs_page(request: Request) -> HTMLResponse:
    """Return a Swagger UI page that loads nothing from other hosts."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="groundsteer API",
        swagger_js_url="static/swagger-ui-bundle.js",
        swagger_css_url="static/swagger-ui.css",
        swagger_favicon_url="data:,",
    )


def attach_routes(app: FastAPI) -> None:
    """Add this module's routes and the playground's static files to `app`."""
    app.include_router(router)
    app.mount("/playground", StaticFiles(directory=PLAYGROUND_DIRECTORY))
    if app.openapi_url and app.state.args.enable_offline_docs:
        # Takes precedence over vLLM's page, which fetches its icon from FastAPI's site.
        app.router.routes.insert(0, Route("/docs", get_offline_docs_page, include_in_schema=False))
