"""A request's body, piece by piece, never past a limit."""

import asyncio
import zlib
from collections.abc import AsyncGenerator

from fastapi import HTTPException, Request

from pruner.api.settings import Settings, SizeLimit
from pruner.errors import PrunerError
from pruner.recipes.validation import shorten

Chunks = AsyncGenerator[bytes, None]

_INFLATED_CHUNK = 1 << 20


def content_type(request: Request, *accepted: str) -> str:
    given = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if given not in accepted:
        wanted = " or ".join(accepted)
        raise HTTPException(415, f"Content-Type must be {wanted}, got {shorten(given)}")
    return given


def read_body(request: Request, settings: Settings, *limits: SizeLimit) -> Chunks:
    """Check the headers now, and the bytes as they arrive: chunks and gzip declare no size."""

    async def limited(chunks: Chunks, what: str) -> Chunks:
        size = 0
        async for chunk in chunks:
            size += len(chunk)
            settings.check_size(what, size, *limits)
            yield chunk

    settings.check_size("the body", int(request.headers.get("content-length", 0)), *limits)
    chunks = limited(request.stream(), "the body")
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding == "gzip":
        return limited(_inflated(chunks), "the decompressed body")
    if encoding != "identity":
        raise HTTPException(415, f"Content-Encoding must be gzip or none, got {shorten(encoding)}")
    return chunks


async def _inflated(chunks: Chunks) -> Chunks:
    gzip = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    try:
        async for chunk in chunks:
            while inflated := await asyncio.to_thread(gzip.decompress, chunk, _INFLATED_CHUNK):
                yield inflated
                chunk = b"" if gzip.eof else gzip.unconsumed_tail
            if gzip.unused_data:
                raise PrunerError("the body goes on after the end of its gzip stream")
    except zlib.error as error:
        raise PrunerError(f"the body is not valid gzip: {error}") from None
    if not gzip.eof:
        raise PrunerError("the body's gzip stream is truncated")
