"""Runs the `nilas` program that the variable NILAS names, on the device that ACCELERATOR names."""

import csv
import os
import subprocess
from pathlib import Path

NILAS = os.environ["NILAS"]
ACCELERATOR = os.environ.get("ACCELERATOR", "cpu")
# With this variable, Nilas also prints the panics that it turns into errors.
os.environ.pop("RUST_BACKTRACE", None)


def command(arguments: str, *settings: str) -> list[str]:
    """A stage also gets the settings, and quiet output."""
    words = [NILAS, *arguments.split()]
    if words[1] in ("fit", "validate", "test", "predict"):
        usual = [f"trainer.accelerator={ACCELERATOR}", "trainer.devices=1", "trainer.log_every_n_steps=1"]
        given = {setting.partition("=")[0]: setting for setting in [*usual, "trainer.tf32=false", *settings]}
        words += [f"--set={setting}" for setting in given.values()]
    return words


def run(arguments: str, *settings: str) -> str:
    """Returns all that the program printed."""
    outcome = subprocess.run(command(arguments, *settings), capture_output=True, text=True, timeout=600)
    assert outcome.returncode == 0, f"{arguments} {settings}: {outcome.stderr}"
    return outcome.stdout + outcome.stderr


def fails(words: list[str], arguments: str, *settings: str) -> None:
    outcome = subprocess.run(command(arguments, *settings), capture_output=True, text=True, timeout=600)
    is_clear = "panicked" not in outcome.stderr and all(word in outcome.stderr for word in words)
    assert outcome.returncode in (1, 2) and is_clear, f"expected {words}: {outcome}"


def printed(text: str, name: str) -> str:
    """The value in a line such as `val_loss = 0.5`."""
    return next(line for line in text.splitlines() if line.startswith(f"{name} = ")).partition(" = ")[2]


def logged(folder: str, name: str) -> list[float]:
    with (Path(folder) / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]
