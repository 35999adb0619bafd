"""The entry point: runs a command, and prints each user error as one line."""

import io
import logging
import os
import sys
from collections.abc import Iterator

from ns4ar_tf import plugins
from ns4ar_tf.cli.commands import COMMANDS
from ns4ar_tf.errors import InputError, make_unknown_name_error
from ns4ar_tf.utils import gc_config
from ns4ar_tf.utils.progress import logger

_HELP_FLAGS = {"--help", "-h", "--helpfull"}
_RERUN_HINT = " The same command continues it."


def main(arguments: list[str] | None = None) -> int:
    """Runs the command in `arguments`, by default `sys.argv`, and returns the exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
        gc_config.configure_for_cli()
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ["PYTHONSAFEPATH"] = "1"  # or worker processes import from the working directory
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a legacy console lacks some symbols
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if "--verbose" in arguments else logging.INFO)
    arguments = [argument for argument in arguments if argument != "--verbose"]
    logger.propagate = False
    try:
        with plugins.allow_local_imports(_iter_flag_values(arguments)):
            _dispatch_command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InputError, OSError) as error:
        return _report_error(f"error: {error}", getattr(error, "exit_status", 1))
    except MemoryError:
        return _report_error("error: Out of memory. Lower --batch_size, --dim or --queue_size.", 1)
    except KeyboardInterrupt:
        hints = {"train": " --resume continues it.", "compare": _RERUN_HINT, "tune": _RERUN_HINT}
        return _report_error(f"Stopped.{hints.get(arguments[0], '')}", 130)
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
    return 0


def _report_error(message: str, status: int) -> int:
    print(message, file=sys.stderr)
    return status


def _iter_flag_values(arguments: list[str]) -> Iterator[tuple[str, str]]:
    """Each flag's name with each of its values. A swept setting counts as a flag."""
    for argument, next_argument in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument.startswith("-"):
            text = (
                argument.lstrip("-")
                if "=" in argument
                else f"{argument.lstrip('-')}={next_argument}"
            )
            name, _, values = text.removeprefix("sweep=").partition("=")
            yield from ((name, value.strip()) for value in values.split(","))


def _dispatch_command(arguments: list[str]) -> None:
    if arguments == ["--version"]:
        from importlib.metadata import version

        print(version("ns4ar_tf"))
        return
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    remaining = [argument for argument in arguments if argument not in _HELP_FLAGS]
    if not remaining:
        print("Graph recommenders trained with the NS4AR negative sampler.\n")
        for name, command in COMMANDS.items():
            print(f"  ns4ar {name:<15} {command.summary}")
        print("\n`ns4ar COMMAND --help` lists a command's flags. --verbose logs each epoch.")
        return
    name, *flags = remaining
    if name not in COMMANDS:
        raise make_unknown_name_error("command", name, COMMANDS)
    command = COMMANDS[name]
    if remaining != arguments:
        print(command.format_help(name, full="--helpfull" in arguments))
    else:
        command.function(**command.parse_arguments(flags))
