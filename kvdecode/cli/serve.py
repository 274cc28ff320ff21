"""`kvdecode serve`."""

import warnings
from typing import Annotated

from typer import Option

from kvdecode.cli.options import Model, ModelOptions, named_adapters


def serve(
    model: Model,
    *,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    name: Annotated[str | None, Option(help="What clients call it. By default, MODEL.")] = None,
    adapter: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH", help="Serve a LoRA adapter as the model NAME. Repeatable."),
    ] = None,
    api_key: Annotated[
        str | None, Option(envvar="KVDECODE_API_KEY", help="Clients must send this key.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, Option(help="Let this origin's pages call the server. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="A name for the server, beside localhost. Repeatable.")
    ] = None,
    max_body: Annotated[int, Option(min=0, help="The largest request, in bytes.")] = 4 * 2**20,
    max_queue: Annotated[int, Option(min=0, help="Sequences that may wait for the batch.")] = 256,
    max_memory: Annotated[
        int, Option(min=0, help="The memory of all requests together, in bytes.")
    ] = 2**30,
    drain_timeout: Annotated[
        int, Option(min=0, help="Seconds for requests to end, after SIGTERM.")
    ] = 30,
    loading: ModelOptions,
) -> None:
    """Serve a model over HTTP, with OpenAI's and Anthropic's protocols."""
    from kvdecode.server import create_app, process
    from kvdecode.server.access import Access

    origins, adapters = cors_origin or [], named_adapters(adapter or [], needs_names=True)
    Access(api_key, origins, allow_host)  # Mistakes show before the model is loaded.
    with process.bound(host, port) as listener:
        local = process.is_loopback(listener)
        if api_key is None and not local:
            warnings.warn(f"Anyone who can reach {host} can use it. Set --api-key.", stacklevel=1)
        checks_host = allow_host or (local and api_key is None)
        with loading.load(model, adapters) as llm:
            app = create_app(
                llm,
                name=name or model,
                api_key=api_key,
                cors_origins=origins,
                allowed_hosts=[host, *(allow_host or [])] if checks_host else None,
                max_body=max_body,
                max_queue=max_queue,
                max_memory=max_memory,
            )
            process.run(app, llm, listener, max_queue, drain_timeout)
