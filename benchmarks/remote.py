"""Reading and writing a distant object store, beside s3torchconnector and Run:ai's streamer.

    pip install s3fs s3torchconnector runai-model-streamer runai-model-streamer-s3
    python benchmarks/remote.py [--mib 512] [--rounds 3] [--only REGEX]

The store is slow_store.py, on loopback. Each row is a new process, which does its work once to warm
up and then `rounds` times. Its memory is its peak, with Python and its imports. ptfmt and the floor
compute every CRC; the peers do not.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from harness import MiB, Timing, describe_machine, print_table

HERE = Path(__file__).parent
PTFMT = """
import ptfmt, numpy as np
def in_order(url):
    with ptfmt.open(url) as checkpoint:
        for tensor in checkpoint.values():
            tensor.numpy()
def stats(url):
    from ptfmt._cli import main
    assert main(["stats", url]) == 0
"""
CONNECTOR = """
import torch
from s3torchconnector import S3Checkpoint, S3ClientConfig
config = S3ClientConfig(force_path_style=True)
store = S3Checkpoint("us-east-1", endpoint=endpoint, s3client_config=config)
def load(url):
    with store.reader(url) as file:
        return torch.load(file, weights_only=True)
def save(model, url):
    with store.writer(url) as file:
        torch.save(model, file)
"""
STREAMER = """
from runai_model_streamer import SafetensorsStreamer
def load(url):
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(url)
        return {name: tensor.clone() for name, tensor in streamer.get_tensors()}
"""
FLOOR = """
import http.client, os, numpy as np
from concurrent.futures import ThreadPoolExecutor
from zlib_ng.zlib_ng import crc32
def load(name, step=8 << 20):
    out = np.empty(os.path.getsize(name), np.uint8).data
    def fetch(start):
        part = out[start : start + step]
        connection = http.client.HTTPConnection(endpoint.removeprefix("http://"))
        wanted = {"Range": f"bytes={start}-{start + len(part) - 1}"}
        connection.request("GET", f"/{name}", headers=wanted)
        assert connection.getresponse().readinto(part) == len(part)
        connection.close()
        return crc32(part)
    with ThreadPoolExecutor(32) as pool:
        return out, list(pool.map(fetch, range(0, len(out), step)))
"""
LOCAL = "bucket/model.pt"


def rows(endpoint):
    """(work, who, set-up, expression)."""
    yield "`load`", "floor: 32 threads of ranges", FLOOR, f"load({LOCAL!r})"
    yield from _ptfmt_rows("`load`", endpoint, "model.pt", "ptfmt.load(URL)")
    yield "`load`", "s3torchconnector", CONNECTOR, f"load('s3://{LOCAL}')"
    yield "`load`", "Run:ai, safetensors", STREAMER, "load('s3://bucket/model.safetensors')"
    for work, code in {
        "Each tensor in order": "in_order(URL)",
        "`convert` to a local file": "os.unlink(*ptfmt.convert(URL, 'out.safetensors').files)",
        "`verify`": "assert ptfmt.verify(URL).ok",
        "`stats`": "stats(URL)",
        "`diff` with a local file": f"assert ptfmt.diff(URL, {LOCAL!r}).same",
    }.items():
        yield from _ptfmt_rows(work, endpoint, "model.pt", code)
    target = "'s3://bucket/new.pt'"
    yield (
        "`save`",
        "ptfmt, S3",
        f"{PTFMT}model = ptfmt.load({LOCAL!r})",
        f"ptfmt.save(model, {target})",
    )
    setup = f"{CONNECTOR}model = torch.load({LOCAL!r})"
    yield "`save`", "s3torchconnector", setup, f"save(model, {target})"
    work = "`load`, 20,000 small tensors"
    yield from _ptfmt_rows(work, endpoint, "small.pt", "ptfmt.load(URL)")
    yield work, "s3torchconnector", CONNECTOR, "load('s3://bucket/small.pt')"
    work = "`load`, 16 shards"
    yield from _ptfmt_rows(work, endpoint, "shards/model.pt.index.json", "ptfmt.load(URL)")
    shards = "sorted(glob.glob('bucket/shards/*.pt'))"
    yield work, "s3torchconnector", CONNECTOR, f"[load(f's3://{{name}}') for name in {shards}]"


def _ptfmt_rows(work, endpoint, name, code):
    for who, root in (("ptfmt, HTTP", f"{endpoint}/"), ("ptfmt, S3", "s3://")):
        yield work, who, PTFMT, code.replace("URL", repr(f"{root}bucket/{name}"))


def make_files(folder, mib):
    """A transformer's shape: 193 tensors, of which one is an embedding and a third are tiny."""
    import numpy as np

    import ptfmt

    rng, unit = np.random.default_rng(0), mib * MiB // 4 // 512
    model = {"embed.weight": rng.random(64 * unit, np.float32)}
    for layer in range(64):
        for name, size in (("attention", 2 * unit), ("mlp", 5 * unit), ("norm", 1024)):
            model[f"layers.{layer}.{name}.weight"] = rng.random(size, np.float32)
    source = folder / "model.pt"
    ptfmt.save(model, source)
    ptfmt.convert(source, folder / "model.safetensors")
    parts = np.array_split(rng.random(512 * unit, np.float32), 192)
    even = {f"layers.{number}.weight": part.copy() for number, part in enumerate(parts)}
    files = ptfmt.convert(even, folder / "shards/model.pt", max_shard_size=33 * unit * 4).files
    assert len(files) == 17
    small = {f"layers.{n}.weight": rng.random(1024, np.float32) for n in range(20_000)}
    ptfmt.save(small, folder / "small.pt")


def measure(endpoint, setup, code, rounds):
    """In the child. The last line of its output is the result."""
    import glob

    names = {"endpoint": endpoint, "os": os, "glob": glob}
    exec(setup, names)
    seconds = []
    for _ in range(int(rounds) + 1):
        counts(endpoint)
        start = time.perf_counter()
        exec(code, names)
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        MiB if sys.platform == "darwin" else 1024
    )
    print(json.dumps([seconds[1:], peak, *counts(endpoint)]))


def counts(endpoint):
    with urllib.request.urlopen(f"{endpoint}/counts") as response:
        return json.load(response)


def environment_for(endpoint):
    """Every client gets made-up credentials, and knows of no server but this one."""
    kept = {k: v for k, v in os.environ.items() if not re.match("(?i)aws_|.*_proxy$", k)}
    return kept | {
        "AWS_ACCESS_KEY_ID": "benchmark",
        "AWS_SECRET_ACCESS_KEY": "benchmark",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "absent",
        "AWS_SHARED_CREDENTIALS_FILE": "absent",
        "AWS_ENDPOINT_URL": endpoint,
        "RUNAI_STREAMER_S3_ENDPOINT": endpoint,
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="rows whose first two cells match")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child and len(options.child) == 1:
        return make_files(Path(options.child[0]), options.mib)
    if options.child:
        return measure(*options.child)
    child = [sys.executable, Path(__file__).resolve(), "--mib", str(options.mib), "--child"]
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(f"{folder}/bucket")
        subprocess.run([*child, f"{folder}/bucket"], check=True)  # A peak would be inherited.
        os.sync()
        command = [sys.executable, HERE / "slow_store.py", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
                table = list(_table(child, folder, endpoint, options))
            finally:
                server.kill()
    print(describe_machine("urllib3", "s3fs", "s3torchconnector", "runai-model-streamer"), "\n")
    header = ["Work", "Who", "Time", "To the floor", "Requests", "At once", "MiB moved", "Peak MiB"]
    print_table(header, table)


def _table(child, folder, endpoint, options):
    floor = None
    for work, who, setup, code in rows(endpoint):
        if floor is None or re.search(options.only, f"{work} {who}"):
            command = [*child, endpoint, setup, code, str(options.rounds)]
            output = subprocess.check_output(command, cwd=folder, env=environment_for(endpoint))
            seconds, peak, requests, most, moved = json.loads(output.splitlines()[-1])
            timing = Timing(seconds)
            floor = floor or timing.median
            ratio = f"{timing.median / floor:.1f}x"
            yield work, who, timing, ratio, requests, most, moved // MiB, round(peak)


if __name__ == "__main__":
    main()
