"""An estune plugin that stops a run at its noise floor.

At a constant step size, SGD ends up wandering around the minimum: its gradients are nearly all noise and the loss no
longer falls. Further steps change nothing. A decaying schedule lowers the floor as it goes, so while the step size
is still falling the run is left alone.
"""

import json
import math
from dataclasses import asdict, dataclass, field

import estune_plugin as estune

NOISE_INTERVAL = 10


@dataclass(frozen=True)
class Settings:
    window: int = estune.setting(200, "The steps in each of the windows that are compared. Default 200.")
    patience: int = estune.setting(3, "The windows in a row at the floor before the run stops. Default 3.")
    noise_share: float = estune.setting(0.7, "The least share of the gradient's square that is noise. Default 0.7.")


@dataclass
class Window:
    steps: int = 0
    loss: float = 0.0
    loss_sq: float = 0.0
    """The sum of squared deviations from the mean loss."""
    step_size: float = 0.0
    batch_size: int = 0
    noise: float = 0.0
    signal: float = 0.0

    def add(self, step: estune.Step) -> None:
        observation, sample = step.input.observation, step.input.noise
        self.steps += 1
        deviation = observation.loss - self.loss
        self.loss += deviation / self.steps
        self.loss_sq += deviation * (observation.loss - self.loss)
        self.step_size += (step.input.decision.step_size - self.step_size) / self.steps
        self.batch_size = observation.batch_size
        self.noise += sample.noise / observation.batch_size
        self.signal += sample.full_grad_norm_sq  # Single estimates may be negative; only their sum is clamped.

    def improves_on(self, earlier: Window) -> bool:
        standard_error = math.sqrt(max(self.loss_sq + earlier.loss_sq, 0)) / self.steps
        return earlier.loss - self.loss > 3 * standard_error

    def is_annealed_from(self, earlier: Window) -> bool:
        return self.step_size < 0.98 * earlier.step_size or self.batch_size > earlier.batch_size


@dataclass
class State:
    current: Window = field(default_factory=Window)
    reference: Window = field(default_factory=Window)
    """The last window in which the run moved on. Slow progress adds up against it."""
    flat_windows: int = 0
    noise: float = 0.0
    signal: float = 0.0
    """With noise, summed over the flat windows: one window's estimate is too rough."""


class NoiseFloor(estune.Plugin):
    def __init__(self, settings: Settings) -> None:
        if settings.window < 2 * NOISE_INTERVAL:
            raise ValueError(f"window is {settings.window}; it must be at least {2 * NOISE_INTERVAL}")
        if settings.patience < 1:
            raise ValueError(f"patience is {settings.patience}; it must be at least 1")
        if not 0 <= settings.noise_share < 1:
            raise ValueError(f"noise_share is {settings.noise_share}; it must be at least 0 and below 1")
        self.settings = settings
        self.state = State()

    def spec(self) -> estune.Spec:
        return estune.Spec(
            name="noisefloor",
            role="limit",  # It sets no bound, but a limit runs late enough to see the step size.
            doc="Stops the run once the gradient is nearly all noise and the loss has stopped falling.",
            provides=[estune.Signal(name="flat_windows")],
            state_version=1,
        )

    def step(self, step: estune.Step, out: estune.Output) -> None:
        state, window = self.state, self.state.current
        if step.input.step % NOISE_INTERVAL == 0:
            out.measure = estune.MEASURE_NOISE
        window.add(step)
        if window.steps < self.settings.window:
            return
        state.current = Window()
        if not all(map(math.isfinite, asdict(window).values())):
            return
        earlier = state.reference
        if earlier.steps == 0 or window.improves_on(earlier) or window.is_annealed_from(earlier):
            self.state = State(reference=window)
            out.signals.add(name="flat_windows", number=0)
            return
        state.flat_windows += 1
        state.noise += window.noise
        state.signal += window.signal
        share = state.noise / (state.noise + max(state.signal, 0)) if 0 < state.noise < math.inf else 0.0
        if state.flat_windows >= self.settings.patience and share >= self.settings.noise_share:
            out.stop = True
            steps = state.flat_windows * window.steps
            out.reason = f"the loss has not fallen for {steps} steps, and {share:.0%} of the gradient is noise"
        out.signals.add(name="flat_windows", number=state.flat_windows)

    def save(self) -> bytes:
        return json.dumps(asdict(self.state)).encode()

    def restore(self, version: int, state: bytes) -> None:
        saved = json.loads(state)
        self.state = State(Window(**saved.pop("current")), Window(**saved.pop("reference")), **saved)


if __name__ == "__main__":
    estune.serve(NoiseFloor, Settings)
