# Train at your own constant rate, and stop at the noise floor. Needs: pip install ./pkg/remote/python
mode: guard
external:
  noisefloor:
    command: [python3, noise_floor.py]
settings:
  noisefloor:
    window: 200
    patience: 3
