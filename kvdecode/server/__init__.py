"""OpenAI's and Anthropic's protocols over HTTP. docs/server.md describes them."""

from importlib.util import find_spec

from kvdecode.errors import KVDecodeError

if not all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
    raise KVDecodeError('The server needs more packages. Run: pip install "kvdecode[server]"')

from kvdecode.server.app import create_app

__all__ = ["create_app"]
