"""The `diffusion-policy` command. Each subcommand is a module that parses, calls and prints."""

import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from diffusion_policy.errors import SettingsError, UserError, require
from diffusion_policy.memory import raise_if_out_of_memory

COMMANDS = {
    "train": "Train a policy on demonstrations.",
    "eval": "Score a policy in its environment, with videos.",
    "improve": "Improve a policy by practice in its environment.",
    "bench": "Train and score each task of a suite of simulated arms.",
    "export": "Write a policy as ONNX, to run without torch, or for LeRobot's commands.",
    "serve": "Serve a policy over a WebSocket, in openpi's protocol.",
    "mark": "Mark a robot's recorded trials as successes or failures.",
    "compare": "Say whether two results, or two sets of trials, differ by more than noise.",
    "inspect": "Describe a dataset, and warn of what would spoil training.",
    "view": "Watch a dataset or trials in Rerun, with what a policy sees and plans.",
    "record": "Record demonstrations with the mouse, a policy's rollouts, or corrections.",
    "convert": "Copy a dataset of any format into a replay-buffer zarr.",
    "import-checkpoint": "Turn a diffusion policy from LeRobot or the authors' notebooks into a checkpoint.",
}


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time: while a progress bar runs, it is the one that prints above the bar.
        print("warning: " * (record.levelno >= logging.WARNING) + record.getMessage(), file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, or 2 for a user's mistake, or 130 for an interruption."""
    logger, printer = logging.getLogger("diffusion_policy"), _Printer()
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(printer)
    return 0


def _dispatch(arguments: list[str]) -> None:
    command = arguments[0] if arguments else "--help"
    if command in ("-h", "--help"):
        lines = "\n".join(f"  {name:<19}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: diffusion-policy COMMAND [OPTIONS]\n\n{lines}\n\nAdd --help to a command for its options.")
    elif command == "--version":
        print(version("diffusion-policy"))
    elif command in COMMANDS:
        require("tyro", "all")  # An install for a robot may have left it out.
        try:
            import_module(f"{__name__}.{command.replace('-', '_')}").main(arguments[1:])
        except Exception as error:
            raise_if_out_of_memory(error, f"running {command}")
            raise
    else:
        raise SettingsError(f"There is no command {command!r}. Use one of {', '.join(COMMANDS)}.")
