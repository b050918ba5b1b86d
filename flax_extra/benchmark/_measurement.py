"""What `measure` finds."""

import dataclasses
import statistics
from dataclasses import dataclass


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
        state_bytes: What each device holds of the variables and the optimizer's state.
        batch_bytes: What each device holds of the batch.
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
    state_bytes: int = 0
    batch_bytes: int = 0

    @property
    def peak_bytes(self) -> int:
        """The memory that a `TrainLoop` needs on each device.

        During the steps the last checkpoint holds a copy of the state. At the next checkpoint
        there are two copies, but no temporaries.
        """
        return 2 * self.state_bytes + max(self.state_bytes, self.temp_bytes) + self.batch_bytes

    @property
    def peak_bytes_with_donation(self) -> int:
        """The memory that a `TrainLoop` with `donate_checkpoints=True` needs on each device."""
        return self.state_bytes + self.temp_bytes + self.batch_bytes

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

    def to_dict(self) -> dict[str, object]:
        """Returns the attributes and the properties, ready for `json.dumps`."""
        derived = [name for name, value in vars(Measurement).items() if isinstance(value, property)]
        return {name: getattr(self, name) for name in derived} | dataclasses.asdict(self)

    def __repr__(self) -> str:
        forward = _duration(self.forward_seconds)
        full = _duration(self.full_seconds)
        return f"Measurement(forward={forward}, full={full}, n_params={self.n_params:,})"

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
            "Peak memory": f"{self.peak_bytes / 1e6:,.2f} MB a device, or "
            f"{self.peak_bytes_with_donation / 1e6:,.2f} MB with donate_checkpoints=True",
        }
        return "\n".join(f"{name:18} {value}" for name, value in rows.items())


def _summary(runs: tuple[float, ...]) -> str:
    median = _duration(statistics.median(runs))
    mean = _duration(statistics.mean(runs))
    span = f"from {_duration(min(runs))} to {_duration(max(runs))}"
    return f"{median} (median of {len(runs)}; mean {mean}, {span})"


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def _rate(flops: int, seconds: float) -> str:
    return f"{flops / 1e9:.4g} G, at {flops / 1e9 / seconds:.4g} G a second"
