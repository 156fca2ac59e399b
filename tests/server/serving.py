"""`g4export serve` in a process of its own, and OpenAI's client for it."""

import contextlib
import os
import subprocess
import sys

import openai

KEY = "a key for tests"


@contextlib.contextmanager
def serving(bundle):
    """On a free port of the loopback. Gives the process and a client."""
    arguments = [sys.executable, "-m", "g4export", "serve", bundle, "--port=0", "--threads=1"]
    environment = os.environ | {"G4EXPORT_API_KEY": KEY}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            announcement = process.stderr.readline()
            assert announcement.startswith(f"Serving {bundle.name} at http://127.0.0.1:"), announcement
            with _connect(announcement.split()[-1]) as client:
                yield process, client
        finally:
            process.kill()


def _connect(url):
    direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy
    return openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120, http_client=direct)
