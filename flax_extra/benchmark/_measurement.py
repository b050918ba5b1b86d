"""What `measure` finds."""

import dataclasses
import statistics
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Measurement:
    """The cost of one batch. Printing it gives a table.

    Attributes:
        forward_runs: The seconds that each forward pass took.
        full_runs: The seconds that each full path took: forward, backward and update.
        compile_seconds: The time to trace and compile the full path.
        temp_bytes: The full path's temporary memory on each device, which is on top of the
            parameters, the optimizer's state and the batch.
        forward_flops: The floating-point operations of the forward pass, over all devices.
        flops: The same for the full path.
        n_params: The number of trainable weights.
        batch_size: The number of examples in the batch.
        device: The kind of device.
        n_devices: How many devices shared the batch.
    """

    forward_runs: tuple[float, ...]
    full_runs: tuple[float, ...]
    compile_seconds: float
    temp_bytes: int
    forward_flops: int
    flops: int
    n_params: int
    batch_size: int
    device: str
    n_devices: int

    @property
    def forward_seconds(self) -> float:
        """The median time of the forward pass."""
        return statistics.median(self.forward_runs)

    @property
    def full_seconds(self) -> float:
        """The median time of the full path."""
        return statistics.median(self.full_runs)

    @property
    def forward_spread(self) -> float:
        """The standard deviation of the forward pass's times, in seconds."""
        return statistics.pstdev(self.forward_runs)

    @property
    def full_spread(self) -> float:
        """The standard deviation of the full path's times, in seconds."""
        return statistics.pstdev(self.full_runs)

    @property
    def examples_per_second(self) -> float:
        """How many examples the full path trains on in a second."""
        return self.batch_size / self.full_seconds

    def to_dict(self) -> dict[str, Any]:
        """Returns the attributes and the properties, ready for `json.dumps`."""
        derived = [name for name, value in vars(Measurement).items() if isinstance(value, property)]
        return {name: getattr(self, name) for name in derived} | dataclasses.asdict(self)

    def __str__(self) -> str:
        rows = {
            "Weights": f"{self.n_params:,}",
            "Batch": f"{self.batch_size} on {self.n_devices} x {self.device}",
            "Compile time": _duration(self.compile_seconds),
            "Forward pass": _summary(self.forward_runs),
            "Full path": _summary(self.full_runs),
            "Examples a second": f"{self.examples_per_second:,.1f}",
            "Forward FLOPs": _rate(self.forward_flops, self.forward_seconds),
            "Full path FLOPs": _rate(self.flops, self.full_seconds),
            "Temporary memory": f"{self.temp_bytes / 1e6:,.2f} MB",
        }
        return "\n".join(f"{name:18} {value}" for name, value in rows.items())


def _summary(runs: tuple[float, ...]) -> str:
    median, mean = _duration(statistics.median(runs)), _duration(statistics.mean(runs))
    span = f"from {_duration(min(runs))} to {_duration(max(runs))}"
    return f"{median} (median of {len(runs)}; mean {mean}, {span})"


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def _rate(flops: int, seconds: float) -> str:
    return f"{flops / 1e9:.4g} G, at {flops / 1e9 / seconds:.4g} G a second"
