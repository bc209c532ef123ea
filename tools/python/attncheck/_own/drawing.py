"""From a definition and the user's inputs to cases: each draw as it is given, then its probes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from attncheck._kernel import describe_exception
from attncheck._own.calls import Request
from attncheck._own.case import Case
from attncheck._own.definition import Backward, Definition, Raised, storage_type, written_inputs
from attncheck._own.ensemble import Expectation
from attncheck._own.limits import TooLarge
from attncheck._own.probes import Domains, Inputs, Redrawer, find_domains, floating

PROBES = ("given", "signed", "one-hot", "peaked", "offset")
# The grade needs roundings that vary from row to row.
GRADED = ("given", "signed")
WITH_GRADIENTS = ("given", "signed", "peaked")
# By default there are this many draws, and fewer where they would pass this much work: about ten
# seconds on one core.
MOST_DRAWS = 8
DEFAULT_WORK = 5e8
# No probe scales a product of three inputs by more than 64 times that of Gaussian ones, unless it
# has made a recurrence unstable.
MOST_GROWTH = 256
SEEDS = 1 << 32
# Users take shapes from the seed's remainder, which consecutive seeds would hardly vary. This odd
# step, SEEDS over the golden ratio, spreads a few draws over the whole of any such range.
SEED_STEP = 2654435761


@dataclass
class Source:
    draw: Callable[[int], Inputs]
    label: str = ""
    require: Callable[[Inputs], None] | None = None  # refuses a draw that is of no use


@dataclass
class Drawing:
    definition: Definition
    seed: int
    cases: int | None  # for each source
    gradients: bool
    most_draws: int = MOST_DRAWS
    planned: int = 0
    kept: dict[str, str] = field(default_factory=dict)  # why an input was not redrawn
    left_out: dict[str, str] = field(default_factory=dict)  # why a probe was not used

    def cases_of(self, source: Source, position: int) -> Iterator[Case]:
        """Raises TooLarge."""
        first_seed = (self.seed * 1009 + position) * MOST_DRAWS
        given = _draw(source, first_seed)
        expectation = self.definition.expect(given)
        self._require_no_state(given, expectation)
        affordable = int(DEFAULT_WORK / (len(PROBES) * max(expectation.tape.work, 1)))
        self.planned = self.cases or len(PROBES) * max(1, min(affordable, self.most_draws))
        done = 0
        # Where probes are left out, more draws take their place.
        for draw in range(self.planned):
            # With one draw each, many sources still get every turn of the probes.
            turn = position + draw
            following = _draw(source, first_seed + draw + 1)
            domains = find_domains(given, following, expectation.tape)
            self.kept |= domains.kept
            redrawer = Redrawer(given, domains, (first_seed + draw + SEEDS) % 2**63, turn)
            for probe, inputs, expected in self._probes(given, expectation, redrawer, domains):
                case = make_case(self.definition, probe, inputs, expected, turn)
                case.label = source.label
                if self.gradients and probe in WITH_GRADIENTS:
                    self._add_gradients(case, _differentiated(given, domains), first_seed + done)
                yield case
                done += 1
                if done == self.planned:
                    return
            given = following
            expectation = self.definition.expect(given)

    def _require_no_state(self, given: Inputs, first: Expectation) -> None:
        again = self.definition.expect(given)
        for name, values in first.exact.items():
            if not torch.allclose(values, again.exact[name], rtol=1e-9, equal_nan=True):
                raise ValueError(
                    f"the reference gives another '{name}' when it is called again with the same "
                    "inputs, so it defines no answer. Pass its state as an input"
                )

    def _probes(
        self, given: Inputs, expectation: Expectation, redrawer: Redrawer, domains: Domains
    ) -> Iterator[tuple[str, Inputs, Expectation]]:
        yield "given", given, expectation
        if not domains.free:
            return
        base = given
        for inputs in redrawer.signed():
            if expected := self._inside_domain("signed", inputs, expectation):
                base = inputs
                yield "signed", inputs, expected
                break
        redraws = (redrawer.one_hot, redrawer.peaked, redrawer.offset)
        for probe, redraw in zip(PROBES[2:], redraws, strict=True):
            inputs = redraw(base)
            if expected := self._inside_domain(probe, inputs, expectation):
                yield probe, inputs, expected

    def _inside_domain(self, probe: str, inputs: Inputs, given: Expectation) -> Expectation | None:
        try:
            expected = self.definition.expect(inputs)
            reason = _sign_of_leaving(expected, given)
        except Raised as error:
            reason = str(error).partition("\n")[0]
        if reason is None:
            return expected
        self.left_out.setdefault(probe, reason)
        return None

    def _add_gradients(self, case: Case, names: list[str], seed: int) -> None:
        shape, dtype = next(iter(case.request.outputs.values()))
        if not names or not dtype.is_floating_point:
            raise ValueError("gradients need a floating input, and a floating first output")
        generator = torch.Generator().manual_seed((seed + 2 * SEEDS) % 2**63)
        # Every type that the output may have holds these values.
        values = torch.randn(shape, generator=generator).bfloat16().half()
        case.backward = Backward(names, values.to(case.request.inputs[names[0]].device, dtype))
        case.gradients = self.definition.expect(case.request.inputs, case.backward)


def make_case(
    definition: Definition, probe: str, inputs: Inputs, expected: Expectation, turn: int
) -> Case:
    tape, storage = expected.tape, storage_type(inputs)
    outputs: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
    types = {}
    for name, view in tape.outputs.items():
        dtype = definition.output_types.get(name, tape.dtype_of(view))
        types[name] = [dtype]
        if definition.loose_types and dtype.is_floating_point:
            types[name] += [storage, torch.promote_types(storage, torch.float32)]
            # For memory that a kernel is given to write to. A function may not have cast back.
            usual = types[name][2 if outputs else 1]
            dtype = usual if usual.itemsize < dtype.itemsize else dtype
        outputs[name] = (view.shape, dtype)
    buffers = [view.buffer for view in tape.outputs.values()]
    may_alias = len(set(buffers)) < len(buffers)
    may_alias |= any(view.buffer in buffers for view in tape.inputs.values())
    detached = {name: tensor.detach() for name, tensor in floating(inputs).items()}
    request = Request(inputs | detached, outputs, written_inputs(tape), may_alias, turn=turn)
    return Case(probe, probe in GRADED, storage, request, types, expected)


def _draw(source: Source, seed: int) -> Inputs:
    """A function that draws from PyTorch's global generator follows the seed too."""
    seed = seed * SEED_STEP % SEEDS
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        try:
            inputs = source.draw(seed)
        except TooLarge:
            raise
        except Exception as error:
            raise ValueError(
                f"the inputs could not be made: {describe_exception(error)[1]}"
            ) from None
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise ValueError(
            f"inputs(seed) returned a {type(inputs).__name__}, and not a dict of arguments by name"
        )
    if source.require is not None:
        source.require(dict(inputs))
    return dict(inputs)


def _differentiated(given: Inputs, domains: Domains) -> list[str]:
    tensors = floating(given)
    marked = [name for name, tensor in tensors.items() if tensor.requires_grad]
    wide = [name for name, tensor in tensors.items() if tensor.element_size() > 1]
    return marked or [name for name in wide if name not in domains.constant]


def _sign_of_leaving(probed: Expectation, given: Expectation) -> str | None:
    """Why a probe seems to have left the function's domain."""
    if probed.divisor_changes_sign and not given.divisor_changes_sign:
        return "a divisor that had one sign has both"
    for name, values in probed.exact.items():
        usual = given.exact.get(name)
        if usual is None or usual.shape != values.shape:
            continue
        if (usual.isfinite() & ~values.isfinite()).any():
            return f"the reference's '{name}' is not finite"
        if _size(values) > MOST_GROWTH * max(_size(usual), 1):
            return f"the reference's '{name}' grows more than {MOST_GROWTH} times"
    return None


def _size(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).square().mean().sqrt())
