"""Compile the main programs for an H100, with no card, and fail if any has grown or gone wrong."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# All three are read on import. Raising an error needs a host callback, and that needs a card.
os.environ.update(JAX_PLATFORMS="cpu", EQX_ON_ERROR="nan", MOSAIC_GPU_DUMP_PTXAS="1")

import jax

from benchmarks.compiled.costs import Module
from benchmarks.compiled.h100 import CARD, compile_for_h100
from benchmarks.compiled.programs import PROGRAMS
from jaxnet.core.hardware import assume

BUDGETS = Path(__file__).with_name("budgets.json")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiled", description=__doc__)
    parser.add_argument("--only", default="", help="compile the programs whose names contain this")
    parser.add_argument("--record", action="store_true", help="make these costs the new budgets")
    parser.add_argument("--hlo", type=Path, help="a folder in which to keep each program's HLO")
    options = parser.parse_args()

    recorded, faults = json.loads(BUDGETS.read_text()), []
    for name in (name for name in PROGRAMS if options.only in name):
        with assume(CARD):
            compiled, log = compile_for_h100(PROGRAMS[name]())
        module = Module(text := compiled.as_text())
        costs = module.costs()
        costs["scratch MiB"] = round(compiled.memory_analysis().temp_size_in_bytes / 2**20)
        print(f"{name}:", ", ".join(f"{count} {cost}" for cost, count in costs.items()), flush=True)
        if options.hlo:
            options.hlo.mkdir(parents=True, exist_ok=True)
            (options.hlo / f"{name}.txt").write_text(text)
        if options.record:
            recorded["programs"][name] = costs
        budget = recorded["programs"].get(name, {})
        faults += [f"{name}: {fault}" for fault in _faults(name, module, log, costs, budget)]
    if options.record:
        BUDGETS.write_text(json.dumps(recorded | {"jax": jax.__version__}, indent=1) + "\n")
    if faults:
        sys.exit("\n".join([*faults, f"The budgets were recorded with jax {recorded['jax']}."]))


def _faults(
    name: str, module: Module, log: str, costs: dict[str, int], budget: dict[str, int]
) -> Iterator[str]:
    for cost, count in costs.items():
        if count > budget.get(cost, 0):
            yield f"{cost} grew from {budget.get(cost, 0)} to {count}"
    products, sums = module.integer_products()
    if name.startswith("recall") and (sums or not products):
        yield f"{sums} of {products + sums} int8 products are not matrix products"
    if module.kernels("geev"):
        yield "it calls cuSOLVER's geev, which takes one matrix at a time"
    spills = [int(count) for count in re.findall(r"(\d+) bytes spill stores", log)]
    if name.startswith("fused") and not (module.kernels("mosaic_gpu") and spills):
        yield "it does not use the fused kernel"
    if any(spills):
        yield f"the fused kernel spills {max(spills)} bytes of registers"


if __name__ == "__main__":
    main()
