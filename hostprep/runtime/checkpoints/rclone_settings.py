"""What rclone is told for a `copy_to`, in a form that serves every release from 1.53 (Ubuntu 22.04) on.

That release has no connection strings, so hostprep's defaults are variables. Only its own rclone gets them.
"""

from __future__ import annotations

import contextlib
import csv
import json
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

_BACKENDS = {"s3": "s3", "gs": "gcs"}
_PREFIXES = {"s3": "S3", "gcs": "GCS", "google cloud storage": "GCS", "googlecloudstorage": "GCS"}
# Each keeps its files in the place that its option `remote` names.
_WRAPPERS = ("alias", "cache", "chunker", "compress", "crypt", "hasher")
_REMOTE = re.compile(r"""(:?[^:,/]+)((?:,(?:"[^"]*"|'[^']*'|[^:"'])*)?):(.*)""", re.DOTALL)
_MOST_WRAPPERS = 8
_CONFIG_SECONDS = 30


@dataclass(frozen=True)
class RcloneSettings:
    address: str
    env: dict[str, str]
    bucket_check: str | None  # the variable with which hostprep keeps rclone from making the bucket
    folder: str | None  # where the remote is only a path on this machine

    @classmethod
    def of(cls, copy_to: str, env: Mapping[str, str]) -> RcloneSettings:
        # Its own ten tries of each request stay; three more rounds of them would only delay the bad news.
        defaults, env = {"RCLONE_RETRIES": "1"}, dict(env)
        if url := re.fullmatch(r"(s3|gs)://(.*)", copy_to):
            copy_to = f":{_BACKENDS[url[1]]}:{url[2]}"
            # For GCS, rclone turns to the machine's credentials by itself when it has no others.
            defaults |= {"RCLONE_S3_ENV_AUTH": "true"} if url[1] == "s3" else {}
        env.pop("RCLONE_PROGRESS", None)  # it would be mixed into the files and names that rclone prints
        options, path = _innermost(copy_to, env)
        prefix, bucket_check = _PREFIXES.get(options.get("type", "")), None

        def is_set(option: str) -> bool:
            return option in options or f"RCLONE_{prefix}_{option.upper()}" in env

        if prefix and not is_set("no_check_bucket"):  # most keys may not make a bucket
            bucket_check = f"RCLONE_{prefix}_NO_CHECK_BUCKET"
            defaults[bucket_check] = "true"
        # Otherwise each object comes with an ACL, which a bucket with uniform access refuses.
        if prefix == "GCS" and not (is_set("bucket_policy_only") or is_set("object_acl")):
            defaults["RCLONE_GCS_BUCKET_POLICY_ONLY"] = "true"
        # With this variable, AWS's library refuses rclone's HTTP client.
        if prefix == "S3" and (bundle := env.pop("AWS_CA_BUNDLE", None)):
            defaults["RCLONE_CA_CERT"] = bundle
        return cls(copy_to, defaults | env, bucket_check, path if options.get("type") == "local" else None)


def _innermost(address: str, env: Mapping[str, str]) -> tuple[dict[str, str], str]:
    """The options of the remote that holds the files in the end, and the path in it."""
    for _ in range(_MOST_WRAPPERS):
        if not (found := _REMOTE.fullmatch(address)):
            return {"type": "local"}, address
        name, inline, path = found.groups()
        options = {"type": name[1:]} if name.startswith(":") else _configured(name, env)
        for pair in next(csv.reader([inline]), [])[1:]:
            option, _equals, value = pair.partition("=")
            options[option] = value.strip("\"'")
        if options.get("type") not in _WRAPPERS or "remote" not in options:
            return options, path
        inner = options["remote"]
        address = f"{inner}{'' if inner.endswith((':', '/')) or not path else '/'}{path}"
    return {}, address


def _configured(name: str, env: Mapping[str, str]) -> dict[str, str]:
    options: dict[str, str] = {}
    # A remote that cannot be read here fails at its first use, with rclone's own words.
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        command = ["rclone", "--ask-password=false", "config", "dump"]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=env, timeout=_CONFIG_SECONDS
        )
        options = {option: value for option, value in json.loads(done.stdout).get(name, {}).items() if value}
    for prefix in {f"RCLONE_CONFIG_{each.upper()}_" for each in (name, name.replace("-", "_"))}:
        options |= {key[len(prefix) :].lower(): env[key] for key in env if key.startswith(prefix)}
    return options
