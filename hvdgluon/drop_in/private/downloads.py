"""Keeping a script's downloads for its next run, which starts from the user's files again."""

import email
import fcntl
import hashlib
import io
import shutil
import urllib.request
import urllib.response
from collections.abc import Callable
from http.client import HTTPMessage
from pathlib import Path
from typing import Any, BinaryIO

from hvdgluon.hooks import replace, when_imported
from hvdgluon.storage.atomic import replacing

_ABOUT_THE_TRANSFER = ("content-encoding", "content-length", "transfer-encoding")


class Downloads:
    """Answers a GET of urllib or requests, which MXNet and GluonCV use, from `folder`."""

    def __init__(self, folder: Path, is_wanted: Callable[[], bool]) -> None:
        self._folder, self._is_wanted = folder, is_wanted
        replace(urllib.request.AbstractHTTPHandler, "do_open", self._open)
        when_imported("requests.adapters", self._replace_in_requests)

    def _replace_in_requests(self) -> None:
        from requests.adapters import HTTPAdapter  # MXNet depends on it

        replace(HTTPAdapter, "send", self._send)

    def _open(self, send: Any, handler: Any, kind: Any, request: Any, **options: Any) -> Any:
        def fetch() -> tuple[Any, int, BinaryIO]:
            response = send(handler, kind, request, **options)
            return response, response.status, response

        if request.get_method() != "GET" or not self._is_wanted():
            return send(handler, kind, request, **options)
        headers, body = self._get(request.full_url, request.headers, fetch)
        if headers is None:
            return body
        answer: Any = urllib.response.addinfourl(body, headers, request.full_url, 200)
        answer.msg = answer.reason = "OK"
        answer.getheader = headers.get
        return answer

    def _send(self, send: Any, adapter: Any, request: Any, *args: Any, **options: Any) -> Any:
        from urllib3 import HTTPResponse

        def fetch() -> tuple[Any, int, BinaryIO]:
            response = send(adapter, request, *args, **options)
            response.raw.decode_content = True
            return response, response.status_code, response.raw

        if request.method != "GET" or not self._is_wanted():
            return send(adapter, request, *args, **options)
        headers, body = self._get(request.url, request.headers, fetch)
        if headers is None:
            return body
        raw = HTTPResponse(body, dict(headers.items()), 200, preload_content=False)
        return adapter.build_response(request, raw)

    def _get(
        self, url: str, asked: Any, fetch: Callable[[], tuple[Any, int, BinaryIO]]
    ) -> tuple[Any, Any]:
        """The headers and the body, or None and a response that is not one to keep."""
        name = hashlib.sha256(repr((url, sorted(asked.items()))).encode()).hexdigest()
        self._folder.mkdir(exist_ok=True)
        body, head = self._folder / name, self._folder / f"{name}.headers"
        with head.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # the ranks of a host fetch it once
            if not body.exists():
                response, status, stream = fetch()
                if status != 200:
                    return None, response
                with replacing(body) as partial, partial.open("wb") as copy:
                    shutil.copyfileobj(stream, copy)
                    file.truncate(0)
                    for key, value in response.headers.items():
                        if key.lower() not in _ABOUT_THE_TRANSFER:
                            file.write(f"{key}: {value}\n")
                    file.write(f"Content-Length: {copy.tell()}\n")
            file.seek(0)
            return email.message_from_file(io.StringIO(file.read()), HTTPMessage), body.open("rb")
