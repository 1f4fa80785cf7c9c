"""Streams a request's body in chunks, decompressing gzip and enforcing the size limits."""

import asyncio
import zlib
from collections.abc import AsyncGenerator

from fastapi import HTTPException, Request

from pruner.api.settings import Settings, SizeLimit
from pruner.errors import PrunerError
from pruner.formats.stored_array import CHUNK_BYTES
from pruner.recipes.validation import shorten

Chunks = AsyncGenerator[bytes, None]

_GZIP = 16 + zlib.MAX_WBITS


def content_type(request: Request, *accepted: str) -> str:
    """Return the request's media type, or refuse it with 415 if it is not in `accepted`."""
    given = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if given not in accepted:
        wanted = " or ".join(accepted)
        raise HTTPException(415, f"Content-Type must be {wanted}, got {shorten(given)}")
    return given


def read_body(request: Request, settings: Settings, *limits: SizeLimit) -> Chunks:
    """Return the body's decompressed chunks, which raise once they pass one of the `limits`.

    Content-Length is checked at once. The bytes are also counted as they arrive, because a chunked
    or compressed body does not declare its size.
    """

    async def limited(chunks: Chunks, what: str) -> Chunks:
        size = 0
        async for chunk in chunks:
            size += len(chunk)
            settings.check_size(what, size, *limits)
            yield chunk

    settings.check_size("the body", int(request.headers.get("content-length", 0)), *limits)
    chunks = limited(request.stream(), "the body")
    given = ",".join(request.headers.getlist("content-encoding"))
    encodings = [name.strip() for name in given.lower().split(",")]
    match [name for name in encodings if name not in ("", "identity")]:
        case []:
            return chunks
        case ["gzip" | "x-gzip"]:
            return limited(_inflated(chunks), "the decompressed body")
    raise HTTPException(415, f"Content-Encoding must be gzip or none, got {shorten(given)}")


async def _inflated(chunks: Chunks) -> Chunks:
    """Decompress a gzip stream, which may have several members, as from `cat a.gz b.gz`."""
    member = zlib.decompressobj(_GZIP)
    try:
        async for chunk in chunks:
            inflated = b""
            while chunk or inflated:
                if member.eof:
                    if not (chunk := chunk.lstrip(b"\0")):  # Padding, which gzip allows.
                        break
                    member = zlib.decompressobj(_GZIP)
                if inflated := await asyncio.to_thread(member.decompress, chunk, CHUNK_BYTES):
                    yield inflated
                chunk = member.unused_data if member.eof else member.unconsumed_tail
    except zlib.error as error:
        raise PrunerError(f"the body is not valid gzip: {error}") from None
    if not member.eof:
        raise PrunerError("the body's gzip stream is truncated")
