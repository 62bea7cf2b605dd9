"""A stand-in for an OpenAI-compatible server, whose model names a picture's strongest colour."""

import base64
import contextlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image, ImageStat


def completion(content, ending="stop", **more):
    message = {"role": "assistant", "content": content, **more}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": ending}]}


def colour_of(picture):
    means = ImageStat.Stat(picture).mean
    return ("red", "green", "blue")[means.index(max(means))]


class Asked:
    def __init__(self, body):
        [message] = body["messages"]
        *images, last = message["content"]
        urls = [image["image_url"]["url"] for image in images]
        self.files = [base64.b64decode(url.removeprefix("data:image/jpeg;base64,")) for url in urls]
        self.pictures = [Image.open(io.BytesIO(file), formats=["JPEG"]) for file in self.files]
        self.colours = [colour_of(picture) for picture in self.pictures]
        self.body, self.text = body, last["text"]
        self.is_test = self.text.startswith("What color")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.keys.append(self.headers["Authorization"])
        self._send(200, {"object": "list", "data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server = self.server
        server.keys.append(self.headers["Authorization"])
        asked = Asked(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.asked.append(asked)
        if self.path != "/v1/chat/completions":
            return self._send(200, {"error": f"Unexpected endpoint or method. (POST {self.path})"})
        usual = f"The image shows a {' and '.join(asked.colours)} square."
        return self._send(*(server.answer(asked) or completion(usual)))

    def _send(self, status, content, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)


@contextlib.contextmanager
def caption_server():
    """`answer` may return a status, a body and headers in place of the usual answer."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.models, server.asked, server.keys, server.answer = ["eyes"], [], [], lambda _: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
