"""Buckets on loopback: rclone's real S3 server, and a stand-in for Google Cloud Storage."""

import base64
import contextlib
import email
import hashlib
import http.client
import json
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

from hostprep.node.supervisor.workspace import free_port
from tests.node.supervisor.harness import wait_for
from tests.stand_ins.rclones import rclone

KEYS = {"AWS_ACCESS_KEY_ID": "key-of-the-tests", "AWS_SECRET_ACCESS_KEY": "secret-of-the-tests"}
# With these, rclone asks no cloud's metadata address for credentials, and reads nobody's settings.
NO_CLOUD = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "GCE_METADATA_HOST": "127.0.0.1:1",
    "RCLONE_GCS_ANONYMOUS": "true",
    "RCLONE_CONFIG": "/dev/null",
    "RCLONE_LOW_LEVEL_RETRIES": "1",
}


class S3Server:
    """Each folder under `folder` is a bucket."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.env = NO_CLOUD | {
            "RCLONE_S3_PROVIDER": "Other",
            "RCLONE_S3_ENDPOINT": f"http://127.0.0.1:{self.port}",
            # The server can answer 500 when two uploads make one folder, and these clients do not retry.
            "RCLONE_TRANSFERS": "1",
        }
        (folder / "bucket").mkdir(parents=True)

    def start(self):
        options = [f"--addr=127.0.0.1:{self.port}", f"--auth-key={','.join(KEYS.values())}"]
        command = [rclone("newest"), "--config=/dev/null", "-q", "serve", "s3", *options, self.folder]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        wait_for(self._answers)
        return self

    def stop(self, *_):
        self._process.kill()
        self._process.wait()

    __enter__, __exit__ = start, stop

    def _answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_request(self):
        status, headers, content = self.server.answer(self, self._body())
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request  # noqa: N815

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def _serving(answer):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def objects_only(server):
    """An address of the server at which the key has neither s3:CreateBucket nor s3:ListAllMyBuckets."""

    def answer(request, body):
        path = urlsplit(request.path).path.strip("/")
        if not path or (request.command == "PUT" and "/" not in path):
            return 403, {}, b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request(request.command, request.path, body, dict(request.headers))
            reply = connection.getresponse()
            headers = {name: value for name, value in reply.getheaders() if name != "Transfer-Encoding"}
            return reply.status, headers, reply.read()

    return _serving(answer)


class UniformGcsBucket:
    """The calls of the JSON API that rclone's backend/googlecloudstorage makes, on a bucket named `bucket`.

    The rule is from cloud.google.com/storage/docs/json_api/v1/objects/insert, as cloudyr/googleCloudStorageR
    issue 111 quotes it; the error's body is from Superbalist/flysystem-google-cloud-storage issue 118. That a
    rewrite's destinationPredefinedAcl fails alike is inferred from rclone, which leaves it out too.
    """

    REFUSAL = "Cannot insert legacy ACL for an object when uniform bucket-level access is enabled."

    def __init__(self):
        self.objects = {}

    @contextlib.contextmanager
    def serving(self):
        with _serving(self._answer) as self._address:
            yield NO_CLOUD | {"RCLONE_GCS_ENDPOINT": f"{self._address}/storage/v1/"}

    def _answer(self, request, body):
        url = urlsplit(request.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        names = [unquote(part) for part in url.path.partition("/b/bucket/o")[2].split("/")[1:]]
        if "predefinedAcl" in query or "destinationPredefinedAcl" in query:
            return self._error(400, "invalid", self.REFUSAL)
        if not names and request.command == "POST":
            form = email.message_from_bytes(
                f"Content-Type: {request.headers['Content-Type']}\n\n".encode() + body
            )
            described, content = (part.get_payload(decode=True) for part in form.get_payload())
            self.objects[name := json.loads(described)["name"]] = content
            return self._json(self._described(name))
        if not names:
            return self._json(self._listing(query.get("prefix", ""), "delimiter" in query))
        if names[0] not in self.objects:
            return self._error(404, "notFound", "No such object")
        if request.command == "DELETE":
            del self.objects[names[0]]
            return 204, {}, b""
        if "rewriteTo" in names:
            self.objects[names[-1]] = self.objects[names[0]]
            return self._json({"done": True, "resource": self._described(names[-1])})
        is_media = query.get("alt") == "media"
        return (200, {}, self.objects[names[0]]) if is_media else self._json(self._described(names[0]))

    def _listing(self, prefix, is_delimited):
        names = sorted(name for name in self.objects if name.startswith(prefix))
        deeper = {name for name in names if is_delimited and "/" in name[len(prefix) :]}
        folders = {prefix + name[len(prefix) :].partition("/")[0] + "/" for name in deeper}
        return {
            "prefixes": sorted(folders),
            "items": [self._described(at) for at in names if at not in deeper],
        }

    def _described(self, name):
        content = self.objects[name]
        return {
            "name": name,
            "size": str(len(content)),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            "updated": "2020-01-01T00:00:00.000Z",
            "mediaLink": f"{self._address}/download/storage/v1/b/bucket/o/{quote(name, safe='')}?alt=media",
        }

    def _error(self, status, reason, message):
        errors = [{"message": message, "domain": "global", "reason": reason}]
        return self._json({"error": {"code": status, "message": message, "errors": errors}}, status)

    @staticmethod
    def _json(document, status=200):
        return status, {"Content-Type": "application/json"}, json.dumps(document).encode()
