"""uvicorn's faster HTTP protocol, with a limit on the size of a request."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_REQUEST_BYTES = 262_144


class BoundedHttpProtocol(HttpToolsProtocol):
    """httptools buffers a URL or a header of any length, before the application can check the token."""

    _request_bytes = 0

    def data_received(self, data: bytes | memoryview) -> None:
        self._request_bytes += len(data)
        super().data_received(data)
        if self._request_bytes > MAX_REQUEST_BYTES:
            self.transport.close()

    def on_message_complete(self) -> None:
        self._request_bytes = 0
        super().on_message_complete()
