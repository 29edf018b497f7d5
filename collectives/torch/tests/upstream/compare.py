"""Checks that PyTorch's own tests pass on rankwise wherever they pass on Gloo.

Every test runs on rankwise, under Gloo's name. One that doesn't pass then runs on Gloo, and is a
failure if it passes there, unless `excuses.py` lists it.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

from excuses import excuse
from files import AREAS, RUNNABLE, File, installed
from runner import Outcome, Runner


def judge(file: File, name: str, ours: Outcome, gloo: Runner) -> tuple[str, str]:
    """A verdict, and what there is to say about it."""
    listed = excuse(file.path.stem, name)
    if ours.status == "passed":
        if listed:
            return "FAILED", "it passed, but is excused"
        return ("passed", "") if ours.groups else ("without a backend", "")
    if listed and listed.text in ours.text:
        return "excused", listed.reason
    theirs = gloo.run(name)
    if theirs.status == "passed":
        return "FAILED", f"it passes on Gloo, but {ours.status} on rankwise:\n{ours.text}"
    if ours.status == theirs.status == "skipped":
        return "skipped", ours.summary()
    return "not passed on Gloo either", f"{theirs.summary()} | on rankwise: {ours.summary()}"


def compare(files: list[File], pattern: str) -> Counter[str]:
    rankwise, gloo, total = Runner(replace_gloo=True), Runner(replace_gloo=False), Counter[str]()
    for file in files:
        verdicts = Counter[str]()
        gloo.choose(file)
        rankwise.choose(file)
        for name in rankwise.names():
            if re.search(pattern, name):
                ours = rankwise.run(name)
                verdict, note = judge(file, name, ours, gloo)
                verdicts[verdict] += 1
                print(f"{name} ... {verdict} ({ours.seconds:.1f} s)", note, flush=True)
        print(f"== {file.path}: {dict(verdicts)}", flush=True)
        total += verdicts
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suite = parser.add_mutually_exclusive_group(required=True)
    suite.add_argument(
        "--ranks", type=int, choices=RUNNABLE, help="run the installed distributed_test.py"
    )
    suite.add_argument("--sources", type=Path, help="run tests from a folder of PyTorch's sources")
    parser.add_argument("--files", default="", help="only files whose `area/path` matches")
    parser.add_argument("--tests", default="", help="only tests whose `Class.name` matches")
    args = parser.parse_args()

    if args.ranks:
        files, least = [installed(args.ranks)], 1 if args.tests else RUNNABLE[args.ranks]
    else:
        folder = args.sources.resolve() / "test/distributed"
        if not folder.is_dir():
            parser.error(f"{args.sources} is not PyTorch's sources: it has no test/distributed")
        listed = [(f"{area}/{it.path}", it) for area, files in AREAS.items() for it in files]
        files, least = [it.under(folder) for key, it in listed if re.search(args.files, key)], 1
    total = compare(files, args.tests)
    print(f"== in all: {dict(total)}")
    if (ran := total["passed"] + total["excused"]) < least:
        sys.exit(f"{ran} tests ran on rankwise, but at least {least} should have")
    sys.exit(bool(total["FAILED"]))


if __name__ == "__main__":
    main()
