"""Coverage-guided fuzzing of every reader: python tests/fuzz.py SECONDS [FOLDER ...]

An input is two bytes that choose one part of one file of a seed checkpoint, and then that part's new contents.
Seeds are those of samples.py, and the cases with an expected.json in tests/data and in each FOLDER.
Anything but a CheckpointError is a finding. The checkpoint that caused it is kept, and the exit status is 1.
"""

import collections
import contextlib
import functools
import importlib
import io
import json
import multiprocessing
import os
import pickletools
import pkgutil
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from pathlib import Path

import atheris
from xxhash import xxh3_128_hexdigest

LARGEST_FILE = 40_000
# Some formats may rightly describe large tensors in a few bytes. Those are opened and not read.
LARGEST_READ = 16 << 20
MEMORY = 1 << 30
SECONDS_AN_INPUT = 30
ODD_VALUES = [None, True, -1, 0, 1, 2**31, 2**63, 10**30, 0.5, "", "..", "\0", "$", [], [[]], [0] * 70, {}, {"$": 0}]
ODD_OPCODES = [b"N", b")", b"]", b"}", b"K\0", b"J\xff\xff\xff\xff", b"J\xff\xff\xff\x7f", b"C\1x", b"\x8c\0", b"2"]

Target = collections.namedtuple("Target", "case name contents rebuild")
Case = collections.namedtuple("Case", "format files paths dtypes")


def write_samples(folder):
    from samples import SAMPLES

    for name, write in SAMPLES.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "expected.json").write_text(json.dumps({"open": write(folder / name)}))


def find_cases(folders):
    for record in sorted(found for folder in folders for found in Path(folder).rglob("expected.json")):
        folder, fields = record.parent, json.loads(record.read_bytes())
        paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and path != record]
        if "open" in fields and all(path.stat().st_size <= LARGEST_FILE for path in paths):
            files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
            opened = [fields["open"]] if isinstance(fields["open"], str) else fields["open"]
            case = Case(None, files, opened, fields.get("dtypes"))
            yield case._replace(format=read(case, files))


def parts(file, data):
    """What can be changed in a file, each with the function that puts a file with right checksums around it."""
    if data.startswith(b'{"tensorkeep":"'):
        yield data, sealed
        return
    yield data, bytes
    if data.startswith(b"PK\3\4") and not file.endswith(".distcp"):  # which is several, at recorded offsets
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        for name in [name for name in members if name.endswith((".pkl", ".npy", ".json"))][:4]:
            yield members[name], functools.partial(zipped, members, name)
    elif data[4:10] == b'\0\0\0\0{"':
        end = 8 + int.from_bytes(data[:8], "little")
        yield data[8:end], lambda header: len(header).to_bytes(8, "little") + sealed(header) + data[end:]


def sealed(text):
    for start in b'{"tensorkeep":"', b'{"__metadata__": {"tensorkeep.seal":"':
        if text.startswith(start):
            body = text[len(start) + 32 :]
            return start + xxh3_128_hexdigest(body).encode() + body
    return text


def zipped(members, name, contents):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for each, data in (members | {name: contents}).items():
            archive.writestr(each, data)
    return out.getvalue()


class AnyChecksum(int):
    def __ne__(self, other):
        return False


def ignore_crcs():
    """For tables, logs and archives within other files, which `parts` does not rebuild."""
    from tensorkeep.formats.containers import crc32c, zip

    crc32c.mask = AnyChecksum
    zip.Member.conclude = lambda *_: None


def change_json(node, chance):
    """JSON is parsed in C, where coverage gives no guidance, so it is also changed value by value."""
    if isinstance(node, str) and node.startswith("{"):
        return json.dumps(change_json(json.loads(node), chance))
    if not (node and isinstance(node, dict | list)) or chance.random() < 0.1:
        return (
            node + chance.choice([-1, 1]) if type(node) is int and chance.random() < 0.5 else chance.choice(ODD_VALUES)
        )
    key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if chance.random() < 0.07:
        del node[key]
    else:
        node[key] = change_json(node[key], chance)
    return node


def change_pickle(data, chance):
    """Puts another value in the place of one, which a change of bytes seldom does without breaking the rest."""
    stream, steps = io.BytesIO(data), []
    while len(steps) < 5000 and data.startswith(b"\x80", stream.tell()):  # old torch files have several
        steps += [(opcode, at, stream.tell()) for opcode, _, at in pickletools.genops(stream)]
    values = [data[at:end] for opcode, at, end in steps if opcode.stack_after and not opcode.stack_before]
    end = chance.choice(steps)[2]
    return data[:end] + b"0" + chance.choice(chance.choice([ODD_OPCODES, values])) + data[end:]  # b"0" pops


class Fuzzer:
    def __init__(self, cases, scratch, seconds):
        self.targets = [
            Target(case, name, *part)
            for case in cases
            for name, data in case.files.items()
            for part in parts(name, data)
        ]
        self.by_format = collections.defaultdict(list)
        for number, target in enumerate(self.targets):
            self.by_format[target.case.format].append(number)
        self.scratch, self.end = scratch, time.monotonic() + seconds
        self.runs, self.findings = 0, set()

    def target(self, data):
        return self.targets[int.from_bytes(data[:2], "little") % len(self.targets)]

    def mutate(self, data, most, seed):
        chance = random.Random(seed)
        if len(data) < 3 or chance.random() < 0.3:  # or the formats with the most branches would take all the time
            choice = chance.choice(chance.choice(list(self.by_format.values()))).to_bytes(2, "little")
            data = choice + self.target(choice).contents
        choice, contents = data[:2], data[2:]
        if contents.startswith((b"{", b"[")) and chance.random() < 0.7:
            with contextlib.suppress(ValueError, RecursionError):
                changed = change_json(json.loads(contents), chance)
                return (choice + json.dumps(changed, separators=(",", ":")).encode())[:most]
        if contents.startswith(b"\x80") and chance.random() < 0.7:
            with contextlib.suppress(ValueError, IndexError):
                return (choice + change_pickle(contents, chance))[:most]
        if chance.random() < 0.5:  # keep the length, and with it every offset
            at = chance.randrange(len(contents) + 1)
            part = contents[at : at + 64] or b"\0"
            return (choice + contents[:at] + atheris.Mutate(part, len(part)).ljust(len(part)) + contents[at + 64 :])[
                :most
            ]
        return choice + atheris.Mutate(contents, most - 2)

    def run(self, data):
        import tensorkeep as tk

        target = self.target(data)
        files = target.case.files | {target.name: target.rebuild(data[2:])}
        try:
            read(target.case, files)
        except tk.CheckpointError:
            pass
        except Exception as error:
            self.keep(error, target, files)
        self.runs += 1
        if time.monotonic() > self.end:  # libFuzzer's own exit would not tell of findings
            print(f"{self.runs:,} inputs to {len(self.targets)} parts, {len(self.findings)} findings", flush=True)
            shutil.rmtree(self.scratch / "corpus" if self.findings else self.scratch)
            os._exit(bool(self.findings))

    def keep(self, error, target, files):
        last = [frame for frame in traceback.extract_tb(error.__traceback__) if "tensorkeep" in frame.filename][-1]
        if (finding := (type(error), last.filename, last.lineno)) not in self.findings:
            self.findings.add(finding)
            folder = self.scratch / f"finding-{len(self.findings)}"
            for name, contents in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(contents)
            print(f"FOUND in {target.case.format}, {target.name}: open {target.case.paths} in {folder}")
            print("".join(traceback.format_exception(error, limit=-4, chain=False))[-2000:], flush=True)


def read(case, files):
    import tensorkeep as tk
    from tensorkeep.stores import memory

    folder = memory.scratch()
    for name, contents in files.items():
        (folder / name).write(contents)
    with tk.open([folder / path for path in case.paths], dtypes=case.dtypes) as checkpoint:
        if sum(tensor.size * max(8, tensor.dtype.itemsize) for tensor in checkpoint.values()) <= LARGEST_READ:
            for tensor in list(checkpoint.values())[:3]:
                with contextlib.suppress(tk.CheckpointError):
                    tensor[1:] if tensor.shape else tensor.read()
            tk.load(checkpoint, framework="numpy")
            tk.verify(checkpoint)
        return checkpoint.format


def main(seconds, *folders):
    scratch = Path(tempfile.mkdtemp(prefix="tensorkeep-fuzz-"))
    # In another process, so that the frameworks' threads and memory stay out of this one.
    writer = multiprocessing.Process(target=write_samples, args=[scratch / "corpus" / "samples"])
    writer.start()
    with atheris.instrument_imports(include=["tensorkeep"]):
        formats = importlib.import_module("tensorkeep.formats")
        for module in pkgutil.walk_packages(formats.__path__, "tensorkeep.formats."):
            importlib.import_module(module.name)
    writer.join()
    if writer.exitcode:
        sys.exit("The seeds could not be written.")
    warnings.simplefilter("ignore")
    cases = find_cases([scratch / "corpus" / "samples", Path(__file__).parent / "data", *folders])
    fuzzer = Fuzzer(cases, scratch, float(seconds))
    (inputs := scratch / "corpus" / "inputs").mkdir()
    for number, target in enumerate(fuzzer.targets):
        (inputs / str(number)).write_bytes(number.to_bytes(2, "little") + target.contents)
    ignore_crcs()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    options = [f"-timeout={SECONDS_AN_INPUT}", f"-max_len={2 * LARGEST_FILE}", f"-artifact_prefix={scratch}/"]
    atheris.Setup([sys.argv[0], "-verbosity=0", *options, str(inputs)], fuzzer.run, custom_mutator=fuzzer.mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
