"""From starting `g4export run` to its first token: python -m benchmarks.first_token BUNDLE"""

import shutil
import subprocess
import time
from pathlib import Path
from statistics import median

import click
import tokenizers

from benchmarks.workspace import COMMAND
from g4export.bundle.manifest import FileRecord, Manifest
from g4export.bundle.reader import CHAT_TEMPLATE, TOKENIZER, TOKENIZER_INDEX
from g4export.bundle.tokenizer_index import TokenizerIndex

RUNS = 9


def with_text(bundle, source):
    """A random model's bundle as it would be with the tokenizer and the template of the folder `source`."""
    folder, manifest = bundle.with_suffix(".text"), Manifest.read(bundle)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name in manifest.files:
        (folder / name).hardlink_to(bundle / name)
    definition = tokenizers.Tokenizer.from_file(str(source / TOKENIZER)).to_str()
    (folder / TOKENIZER).write_bytes(definition.encode())
    TokenizerIndex.of(definition).write(folder / TOKENIZER_INDEX)
    shutil.copyfile(source / CHAT_TEMPLATE, folder / CHAT_TEMPLATE)
    for name in (TOKENIZER, TOKENIZER_INDEX, CHAT_TEMPLATE):
        manifest.files[name] = FileRecord.of(folder / name)
    manifest.write(folder)
    return folder


def first_token_seconds(bundle):
    start = time.perf_counter()
    command = [*COMMAND, "run", bundle, "Why is the sky blue?", "--max-tokens=8", "--temperature=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        if not run.stdout.read(1):
            raise SystemExit("g4export run printed nothing.")
        seconds = time.perf_counter() - start
        run.communicate()
    return seconds


def report(bundle):
    first_token_seconds(bundle)  # which caches the files
    seconds = [first_token_seconds(bundle) for _ in range(RUNS)]
    print(f"To the first token: {median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}")


@click.command(help=__doc__)
@click.argument("bundle", type=click.Path(path_type=Path))
def main(bundle):
    report(bundle)


if __name__ == "__main__":
    main()
