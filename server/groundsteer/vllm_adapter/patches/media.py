"""Restricts a request's media: URLs must be public, and a `uuid` cannot select another client's data."""

import ipaddress
import socket
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NoReturn, cast

import aiohttp
from aiohttp.abc import AbstractResolver
from PIL.Image import Image
from vllm.connections import HTTPConnection
from vllm.exceptions import VLLMValidationError
from vllm.inputs import MultiModalDataDict
from vllm.multimodal.media import MediaIO, MediaWithBytes
from vllm.multimodal.media.connector import MEDIA_CONNECTOR_REGISTRY, MediaConnector
from vllm.multimodal.parse import MultiModalDataItems, MultiModalUUIDItems
from vllm.renderers import BaseRenderer

from groundsteer.vllm_adapter.image_io import CachingImageIO
from groundsteer.vllm_adapter.patches import media_budget

MAX_URL_LENGTH = 65536
_BASE64_REPLACEMENTS = {"\n": "", "\r": "", "\t": "", " ": "", "-": "+", "_": "/"}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_public_address(text: str) -> bool:
    """Whether `text` is a globally routable unicast IP address."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    if isinstance(address, ipaddress.IPv6Address):
        # IPv4-mapped, 6to4 and NAT64 addresses route to the IPv4 address that they embed.
        nat64_ipv4 = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
        if embedded_ipv4 := address.ipv4_mapped or address.sixtofour or nat64_ipv4:
            return is_public_address(str(embedded_ipv4))
        if address.is_site_local:
            return False
    return address.is_global and not address.is_multicast and not address.is_reserved


@dataclass
class _ConnectionAttempt:
    is_host_allowed: bool
    was_blocked: bool = False


# Called with each decoded image of the current request.
image_observer = ContextVar[Callable[[Image], Awaitable[None]] | None]("image_observer", default=None)
_current_attempt: ContextVar[_ConnectionAttempt] = ContextVar("connection_attempt")


def _create_checked_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    """Check the resolved address just before connecting, so that DNS rebinding cannot change it."""
    family, socket_type, protocol, _, address = address_info
    attempt = _current_attempt.get()
    if not attempt.is_host_allowed and not is_public_address(address[0]):
        attempt.was_blocked = True
        raise PermissionError("private address")
    return socket.socket(family, socket_type, protocol)


class PublicConnection(HTTPConnection):
    """Connects only to public addresses and to `allowed_hosts`, also after a redirect."""

    def __init__(self, allowed_hosts: Iterable[str] = (), resolver: AbstractResolver | None = None) -> None:
        super().__init__()
        self.allowed_hosts, self.resolver = {host.lower() for host in allowed_hosts}, resolver
        self.session: aiohttp.ClientSession | None = None

    async def _check_request(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        _current_attempt.set(attempt := _ConnectionAttempt(request.url.host in self.allowed_hosts))
        try:
            return await handler(request)
        except aiohttp.ClientConnectorError:
            if attempt.was_blocked:
                message = "Media URLs must be public: private addresses are not allowed."
                raise VLLMValidationError(message, parameter="image_url") from None
            raise

    async def get_async_client(self) -> aiohttp.ClientSession:
        # A proxy would hide the target address, and a cookie jar would leak cookies between clients.
        self.session = self.session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=_create_checked_socket, resolver=self.resolver),
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=[self._check_request],
        )
        return self.session

    async def close_session(self) -> None:
        session, self.session = self.session, None
        if session:
            await session.close()

    def get_sync_client(self) -> NoReturn:
        raise VLLMValidationError("This route does not fetch URLs; send a data: URL.", parameter="image_url")


def normalize_data_url(url: str) -> str:
    """Rewrite line-wrapped, URL-safe or unpadded base64 as the strict form that vLLM requires."""
    header, separator, payload = url.partition(",")
    for old, new in _BASE64_REPLACEMENTS.items():
        payload = payload.replace(old, new)
    # A video/jpeg payload is a comma-separated list of frames.
    padding = "" if "," in payload else "=" * (-len(payload) % 4)
    return f"{header}{separator}{payload}{padding}"


@MEDIA_CONNECTOR_REGISTRY.register("groundsteer")
class PublicMediaConnector(MediaConnector):
    """The connector that VLLM_MEDIA_CONNECTOR selects. vLLM creates one for each request."""

    shared_connection: ClassVar[PublicConnection] = PublicConnection()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.connection = self.shared_connection

    def _image_io(self, image_mode: str | None = "RGB") -> CachingImageIO:
        options = {"image_mode": image_mode} | self.media_io_kwargs.get("image", {})
        return CachingImageIO(**options, decoded_budget=self.decoded_budget)

    def _load_data_url[T](self, url: str, media_io: MediaIO[T]) -> T:
        return super()._load_data_url(normalize_data_url(url), media_io)

    async def load_from_url_async[T](
        self, url: str, media_io: MediaIO[T], *, fetch_timeout: int | None = None
    ) -> T:
        """Report a bad URL or a failing host as a 400. vLLM returns 5xx for some, and logs the URL."""
        try:
            if len(url) > MAX_URL_LENGTH and url[:5].lower() != "data:":
                raise ValueError(f"A media URL may have at most {MAX_URL_LENGTH:,} characters.")
            fetch = partial(super().load_from_url_async, url, fetch_timeout=fetch_timeout)
            media = await media_budget.load_within_budget(fetch, media_io)
        except (ValueError, NotImplementedError, EOFError) as error:
            raise VLLMValidationError(str(error), parameter="image_url") from None
        except (aiohttp.ClientError, OSError) as error:
            raise VLLMValidationError(
                f"Failed to load media: {type(error).__name__}", parameter="image_url"
            ) from None
        if (observe_image := image_observer.get()) and isinstance(media_io, CachingImageIO):
            await observe_image(cast(MediaWithBytes, media).media)
        return cast(T, media)


class MediaUuidMixin(BaseRenderer):
    """Ignores each item's `uuid`, which vLLM would use as the key in caches that all clients share."""

    def _process_mm_uuids(
        self,
        mm_data: MultiModalDataDict,
        mm_data_items: MultiModalDataItems,
        mm_uuid_items: MultiModalUUIDItems,
        mm_req_id: str,
    ) -> MultiModalUUIDItems:
        for modality, items in mm_data.items():
            if items is None or (isinstance(items, list) and any(item is None for item in items)):
                message = f"Send the {modality} data with every request: a `uuid` cannot replace it."
                raise VLLMValidationError(message, parameter="uuid")
        return super()._process_mm_uuids(mm_data, mm_data_items, {}, mm_req_id)
