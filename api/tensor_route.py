"""The HTTP side of a tensor route: reads the tensor and its options, and encodes the result."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from mimeparse import MimeTypeParseException, best_match
from numpy.typing import NDArray
from pydantic import Field, create_model

from pruner.api.body import content_type, read_body
from pruner.api.json_format import DTYPES, JSON, json_reply, parse_object, to_array
from pruner.api.npy_format import NPY, npy_reply, receive_npy
from pruner.api.operations import Operation
from pruner.api.replies import as_headers
from pruner.api.settings import Settings, SizeLimit
from pruner.errors import PrunerError
from pruner.formats.stored_array import StoredArray
from pruner.masks.arrays import as_tensor, on_host
from pruner.recipes.validation import one_of, shorten

DType = Annotated[Literal[DTYPES], one_of(*DTYPES)]  # type: ignore[valid-type]
_REPLY_LIMITS: dict[str, list[SizeLimit]] = {NPY: ["max_output"], JSON: ["max_output", "max_json"]}


class TensorRoute:
    """Serves one operation. Parsing, computing and encoding run in `pool`, off the event loop."""

    def __init__(self, operation: type[Operation], settings: Settings, pool: Executor) -> None:
        self.operation = operation
        self.settings = settings
        self.pool = pool
        tensor: dict[str, Any] = {
            operation.input_name: (Any, Field(description="The tensor, as nested lists.")),
            "dtype": (DType, Field("float32", description="The type of its elements.")),
        }
        self.json_request = create_model(operation.__name__, __base__=operation, **tensor)

    async def answer(self, request: Request) -> Response:
        query, reply_type = _query(request), _reply_type(request)
        if content_type(request, JSON, NPY) == JSON:
            chunks = read_body(request, self.settings, "max_json", "max_body")
            body = b"".join([chunk async for chunk in chunks])

            def work() -> Response:
                return self._compute(*self._read_json(body, query, reply_type), reply_type)

        else:
            options = self.operation.checked(query, context="query")
            chunks = read_body(request, self.settings, "max_body")
            header, data = await receive_npy(chunks, partial(self._check, options, reply_type))

            def work() -> Response:
                return self._compute(options, header.decode(data), reply_type)

        return await asyncio.get_running_loop().run_in_executor(self.pool, work)

    def _read_json(
        self, body: bytes, query: dict[str, Any], reply_type: str
    ) -> tuple[Operation, NDArray[Any]]:
        document, name = parse_object(body), self.operation.input_name
        if twice := document.keys() & query.keys():
            raise PrunerError(f"{shorten(min(twice))} is given in both the query and the body")
        options: Any = self.json_request.checked(document | query, context="request")
        array = to_array(name, getattr(options, name), options.dtype, self.settings)
        self._check(options, reply_type, array)
        return options, array

    def _check(self, options: Operation, reply_type: str, x: StoredArray | NDArray[Any]) -> None:
        """Refuse an input or a result that is too large, by its shape alone."""
        self.settings.check_tensor(options.input_name, x.shape, x.dtype.itemsize, "max_body")
        with _as_request_errors():
            shape = options.result_shape(x.shape)
        itemsize = options.result_itemsize(x.dtype.itemsize)
        self.settings.check_tensor("the result", shape, itemsize, *_REPLY_LIMITS[reply_type])

    def _compute(self, options: Operation, array: NDArray[Any], reply_type: str) -> Response:
        with _as_request_errors():
            tensor, scalars = options.run(as_tensor(array))
        if reply_type == NPY:
            return npy_reply(on_host(tensor), as_headers(scalars))
        return json_reply(options.output_name, on_host(tensor), scalars)


@contextmanager
def _as_request_errors() -> Iterator[None]:
    """Turn the ValueError with which an op refuses its arguments into a 422."""
    try:
        yield
    except ValueError as error:
        raise PrunerError(str(error)) from None


def _query(request: Request) -> dict[str, Any]:
    lists: dict[str, list[str]] = {}
    for key, value in request.query_params.multi_items():
        lists.setdefault(key, []).append(value)
    return {key: values[0] if len(values) == 1 else values for key, values in lists.items()}


def _reply_type(request: Request) -> str:
    accept = request.headers.get("accept", "").lower()
    try:
        return NPY if NPY in accept and best_match([JSON, NPY], accept) == NPY else JSON
    except MimeTypeParseException:
        raise PrunerError(f"the Accept header is malformed: {shorten(accept)}") from None
