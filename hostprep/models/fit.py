"""Which ways of training fit the hardware, and what it would take where none does."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from hostprep.models.hardware import GPUS_IN_A_NODE, Hardware
from hostprep.models.memory import MemoryEstimate, Workload, memory_of, trained_parameters
from hostprep.models.model import Model
from hostprep.models.strategies import SHARDED_QLORA, STRATEGIES, Strategy
from hostprep.runtime.host_memory import reserve
from hostprep.wording import counted, size_text

_MOST_NODES = 512
_SHORTEST_SEQUENCE = 256


@dataclass(frozen=True)
class Option:
    work: Workload
    strategy: Strategy
    hardware: Hardware
    memory: MemoryEstimate
    trains: bool  # False for an adapter that reaches no layer

    @classmethod
    def of(cls, model: Model, work: Workload, strategy: Strategy, hardware: Hardware) -> "Option":
        memory = memory_of(model, work, strategy, hardware)
        return cls(work, strategy, hardware, memory, trained_parameters(model, work) > 0)

    @property
    def lacks(self) -> list[str]:
        return self._short_of(self.memory.gpu, self.memory.host)

    @property
    def fits(self) -> bool:
        return self.trains and not self.lacks

    @property
    def has_room_for_fast_paths(self) -> bool:
        """For save buffers and standby ranks, which leave a reserve free."""
        memory, have = self.memory, self.hardware.host_memory
        return "host" not in self._short_of(
            memory.gpu, memory.host + memory.save_buffers + memory.standby + reserve(have)
        )

    @property
    def is_hopeless(self) -> bool:
        """Even without all that is only estimated."""
        return bool(self._short_of(self.memory.model_state, self.memory.offloaded))

    def _short_of(self, on_gpu: int, on_host: int) -> list[str]:
        have = self.hardware
        if have.gpu is None:
            return ["host"] if on_gpu * have.processes + on_host > have.host_memory else []
        spare = {"gpu": have.gpu_memory - on_gpu, "host": have.host_memory - on_host}
        return [name for name, size in spare.items() if size < 0]


def options_of(
    model: Model, work: Workload, hardware: Hardware, strategies: Sequence[Strategy] = STRATEGIES
) -> list[Option]:
    """The simplest first. By default, those of the recipe."""
    # FSDP has nothing to shard over on one GPU.
    usable = [each for each in strategies if each.in_recipe or hardware.world_size > 1]
    return [Option.of(model, work, strategy, hardware) for strategy in usable]


def every_strategy(work: Workload) -> Sequence[Strategy]:
    """The recipe's, and then what only another script can do."""
    return (*STRATEGIES, *SHARDED_QLORA) if work.method == "qlora" else STRATEGIES


def simplest(options: Iterable[Option]) -> Option | None:
    return next((option for option in options if option.fits), None)


def what_it_would_take(
    model: Model, work: Workload, hardware: Hardware, strategies: Sequence[Strategy] = STRATEGIES
) -> list[str]:
    """Each is enough by itself."""
    if not trained_parameters(model, work):
        return ["`lora.targets` that name some of its linear layers"]
    ways, options = [], options_of(model, work, hardware, strategies)
    for lighter, change in _lighter(work):
        if found := simplest(options_of(model, lighter, hardware, strategies)):
            ways.append(f"{change}, {by_means_of(found)}")
            break
    if hardware.gpu is None:
        return [*ways, "GPUs"]
    if short := [option for option in options if option.lacks == ["host"]]:
        least = min(short, key=lambda option: option.memory.host)
        ways.append(f"{size_text(least.memory.host)} of host memory on each node, {by_means_of(least)}")
    if found := _fewest_gpus(model, work, hardware, strategies):
        more = found.hardware
        count = f"{counted(more.nodes, 'node')} of {more.processes}" if more.nodes > 1 else more.processes
        ways.append(f"{count} such GPUs, {by_means_of(found)}")
    elif "gpu" in (least := min(options, key=lambda option: option.memory.gpu)).lacks:
        way = f"GPUs of {size_text(least.memory.gpu)} or more"
        if not _fewest_gpus(model, work, hardware, every_strategy(work)):
            way += ", since data parallelism cannot divide this among more of these"
        ways.append(way)
    return ways


def by_means_of(option: Option) -> str:
    return f"with {option.strategy.name}" + ("" if option.strategy.in_recipe else " in a script of your own")


def _fewest_gpus(
    model: Model, work: Workload, hardware: Hardware, strategies: Sequence[Strategy]
) -> Option | None:
    """Without offloading, which the host's memory is asked for instead."""
    plain = [strategy for strategy in strategies if not strategy.offloads_optimizer]
    return simplest(option for more in _larger(hardware) for option in options_of(model, work, more, plain))


def _lighter(work: Workload) -> Iterator[tuple[Workload, str]]:
    changes = []
    if not work.gradient_checkpointing:
        work = replace(work, gradient_checkpointing=True)
        changes.append("gradient checkpointing")
        yield work, changes[0]
    while work.batch_size > 1:
        work = replace(work, batch_size=work.batch_size // 2)
        yield work, " and ".join([*changes, f"a batch size of {work.batch_size}"])
    while work.sequence_length >= 2 * _SHORTEST_SEQUENCE:
        work = replace(work, sequence_length=work.sequence_length // 2)
        yield work, " and ".join([*changes, f"one sequence of {work.sequence_length} tokens at a time"])


def _larger(hardware: Hardware) -> Iterator[Hardware]:
    """First the node is filled, with host memory in proportion; then there are more of them."""
    node = hardware
    if hardware.nodes == 1:
        for count in (count for count in (2, 4, GPUS_IN_A_NODE) if count > hardware.processes):
            node = replace(node, processes=count, host_memory=node.host_memory * count // node.processes)
            yield node
    for nodes in range(hardware.nodes + 1, _MOST_NODES + 1):
        yield replace(node, nodes=nodes)
