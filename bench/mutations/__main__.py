"""Tests the gate itself: the share of faulty kernels that it catches, and whether it ever rejects a shipped one."""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from justgoal_kernels import console
from justgoal_kernels.cli import chosen_ops, positive, run_command
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.processes import cpu_count
from justgoal_kernels.gate.stages import require_gpu
from justgoal_kernels.runtime.errors import UsageError, lacks_memory
from justgoal_kernels.runtime.plans.target import TARGETS, Target
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.fingerprint import digest
from justgoal_kernels.runtime.stored.tree import read_tree

from .edits import Mutant, mutants
from .lab import Lab
from .log import Log, Record
from .seeds import parity_results
from .workers import samples_of

GOAL = 0.98  # the share to catch
NO_VERDICT = {"error", "unfinished"}
SIZES = ("small", "large")  # of cases; a large one is past 2^31 elements, and needs the whole card


def shipped(ops: Sequence[str], arch: str) -> list[Candidate]:
    kernels = [kernel for op in chosen_ops(ops) for kernel in read_tree(GENERATED, op.name)]
    return [Candidate.of(kernel) for kernel in kernels if kernel.arch in ("portable", arch)]


def with_one_class(candidate: Candidate, seed: int) -> Candidate:
    """Each class needs compiles of its own, so a mutant claims one, which the seed chooses."""
    return dataclasses.replace(candidate, classes=(candidate.classes[seed % len(candidate.classes)],))


def summary(results: Sequence[Record]) -> Record:
    counts = collections.Counter(result["outcome"] for result in results)
    caught = counts["caught"] + counts["crashed"]
    changed = caught + counts["survived"]
    slight = sum(result["outcome"] == "survived" and result["change"] <= 1 for result in results)
    share = caught / changed if changed else None
    return {"outcomes": dict(counts), "changed": changed, "share": share, "survivors_within_an_ulp": slight}


def _verdicts(lab: Lab, pool: ThreadPoolExecutor, left: Mapping[int, Mutant]) -> Iterator[tuple[int, Record]]:
    """A mutant that timed out or lacked memory is examined again alone, since the others may have been the cause."""
    pending, doubtful = {pool.submit(lab.examine, mutant): index for index, mutant in left.items()}, []
    for future in as_completed(pending):
        reason = future.result().get("reason", "")
        if "timed out" in reason or lacks_memory(reason):
            doubtful.append(pending[future])
        else:
            yield pending[future], future.result()
    yield from ((index, lab.examine(left[index])) for index in doubtful)


def _mutate(options: argparse.Namespace, target: Target, log: Log) -> bool:
    originals = [with_one_class(each, log.seed) for each in shipped(options.ops, target.arch)]
    chosen = list(itertools.islice(mutants(originals, log.seed), options.mutants))
    for original in originals:  # meta tensors are not for many threads at once, and these lists are kept
        samples_of(original, log.seed), samples_of(original, log.seed + 1)
    chosen.sort(key=lambda mutant: mutant.original.op not in ("attention", "adamw"))  # the slowest must not come last
    workers = 0 if options.compile_only else options.workers
    results = [each for each in log.of_type("mutant") if each["outcome"] not in NO_VERDICT]
    done = {each["index"] for each in results}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jg-mutants-")))
        lab = Lab(target, folder, log.seed, options.jobs, workers, options.seconds)
        stack.callback(lab.close)
        pool = ThreadPoolExecutor(options.jobs + 2 * workers)
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(setattr, lab, "deadline", 0)
        left = {index: mutant for index, mutant in enumerate(chosen) if index not in done}
        bar = stack.enter_context(console.progress_bar("mutants", len(chosen), "mutant", len(results)))
        for index, verdict in _verdicts(lab, pool, left):
            results.append(result := {"index": index, **chosen[index].record, **verdict})
            log.write({"type": "mutant", **result})
            bar.set_postfix(summary(results)["outcomes"], refresh=False)
            bar.update()
    log.write({"type": "summary", **(total := summary(results))})
    for each in sorted(results, key=lambda each: (each["outcome"], -each.get("change", 0))):
        if each["outcome"] in ("survived", "error"):
            detail = each.get("reason") or f"changes results by {each['change']:.2g} ulp"
            print(f"{each['outcome']} {each['where']} ({each['class']}): {each['old']} -> {each['new']}; {detail}")
    print(f"{len(results)} mutants: {', '.join(f'{count} {name}' for name, count in total['outcomes'].items())}")
    print(f"they are in {len({each['where'].partition(':')[0] for each in results})} files")
    if total["changed"]:
        print(f"the gate caught {total['share']:.1%} of the {total['changed']} that change any bit of a result")
        print(f"{total['survivors_within_an_ulp']} survivors change none by more than an ulp of the largest element")
    complete = not NO_VERDICT & set(total["outcomes"])
    return complete and (options.compile_only or (total["share"] or 0) >= GOAL)


def _fresh_seeds(options: argparse.Namespace, card: Target, log: Log) -> bool:
    candidates, runs = shipped(options.ops, card.arch), not options.compile_only
    for size in [options.only] if options.only else SIZES:
        done = {each["seed"] for each in log.of_type("seed") if each["size"] == size}
        seeds = [seed for seed in range(log.seed, log.seed + options.seeds) if seed not in done]
        workers = options.workers if runs else options.jobs
        for result in parity_results(candidates, seeds, size == "large", card, workers, runs):
            log.write({"type": "seed", "size": size, "kernels": len(candidates), **result})
            console.log.info("seed %d: %d %s cases passed", result["seed"], result["cases"], size)
    rejected = [(each["seed"], *pair) for each in log.of_type("seed") for pair in each["rejected"].items()]
    for seed, name, reason in rejected:
        print(f"seed {seed} rejects {name}: {reason}")
    cases = sum(each["cases"] for each in log.of_type("seed"))
    print(f"{len(candidates)} kernels: {cases} cases passed, and there were {len(rejected)} rejections")
    return not rejected


def _run(options: argparse.Namespace) -> int:
    ops = chosen_ops(options.ops)
    if options.only and not options.seeds:
        raise UsageError("--only chooses among the cases of --seeds, which is not given")
    target = TARGETS["sm90"] if options.compile_only else require_gpu()
    run = {
        "gpu": target.name or None,
        "arch": target.arch,
        "mutants": None if options.seeds else options.mutants,
        "kernels": digest(str(each.hashes) for each in shipped(options.ops, target.arch)),
        "cases": digest(repr(case) for op in ops for case in op.cases if case.kind == "parity"),
    }
    return int(not (_fresh_seeds if options.seeds else _mutate)(options, target, Log(options.out, run, options.seed)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.mutations", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="default: every op")
    add("--out", type=Path, required=True, metavar="FILE", help="JSON lines; a run that it holds is continued")
    add("--mutants", type=positive, default=320, metavar="N", help="default: 320")
    add("--seeds", type=positive, metavar="N", help="in place of mutants, run the shipped kernels' parity N times")
    add("--only", choices=SIZES, help="with --seeds: the cases below 2^31 elements, or those past it")
    add("--seed", type=positive, help="default: that of --out, or a fresh one")
    add("--seconds", type=positive, default=600, help="after which no mutant starts another case; default: 600")
    add("--jobs", type=positive, default=cpu_count(), help="parallel compilers; default: one per CPU")
    add("--workers", type=positive, default=8, help="processes that share the GPU; default: 8")
    add("--compile-only", action="store_true", help="compile for sm90 and run nothing; needs no GPU")
    parser.set_defaults(run=_run)
    return run_command(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
