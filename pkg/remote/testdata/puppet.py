"""The Python twin of the tests' puppet."""

import base64
import hashlib
import json
import struct
import sys
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
import estune_plugin as estune


@dataclass
class Settings:
    role: str
    fault: str
    at: int
    state_size: int
    gate: str
    grads_from: int


class Puppet(estune.Plugin):
    def __init__(self, settings):
        self.settings = settings
        self.state = {"Steps": 0, "Ballast": base64.b64encode(bytes(settings.state_size)).decode()}

    def spec(self):
        provides = [estune.Signal(name="grad_digest", is_label=True)]
        return estune.Spec(name="puppet", role=self.settings.role, provides=provides, state_version=3)

    def step(self, step, out):
        self.state["Steps"] += 1
        digest = hashlib.sha256(b"".join(struct.pack(f">{len(row)}d", *row) + b"|" for row in step.sample_grads))
        out.signals.add(name="grad_digest", label=digest.hexdigest())
        if self.settings.role == "limit":
            out.step_size = 1 / (self.state["Steps"] + 1)
        if self.settings.grads_from:
            out.measure = estune.MEASURE_SAMPLE_GRADS
        fault = self.settings.fault if step.input.step == self.settings.at else ""
        if fault == "print":
            print("hello")
        elif fault == "error":
            raise RuntimeError("no good")
        elif fault == "hang":
            time.sleep(60)

    def save(self):
        return json.dumps(self.state).encode()

    def restore(self, version, state):
        self.state = json.loads(state) | {"Version": version}

    def close(self):
        if self.settings.fault == "print":
            print("closed")


estune.serve(Puppet, Settings)
