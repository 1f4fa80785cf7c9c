"""Routes that compute nothing, in a bare FastAPI application or beside the server's own.

python -m benchmarks.api_baseline [--in-server]
"""

import sys

import uvicorn
from fastapi import FastAPI, Request, Response

from pruner.api.settings import Settings
from pruner.recipes.options import MaskOptions


class MaskRequest(MaskOptions):
    weights: list[list[float]]


async def echo(request: Request) -> Response:
    return Response(await request.body())


async def validate(_: MaskRequest) -> None:
    pass


def with_baselines(app: FastAPI) -> FastAPI:
    app.post("/echo")(echo)
    app.post("/validate", status_code=204)(validate)
    return app


def main() -> None:
    settings = Settings(port=0)
    if "--in-server" in sys.argv:
        from pruner.api.app import create_app, run

        run(with_baselines(create_app(settings)), settings)
    else:
        uvicorn.run(with_baselines(FastAPI()), host=settings.host, port=settings.port)


if __name__ == "__main__":
    main()
