"""`python -m changes`: the commands that only read a URL, and need no Django settings."""

import sys
from argparse import ArgumentParser
from functools import partial

from changes.client import ClientError, commands
from changes.management.progress import progress
from changes.utils.exit_signals import exit_on_signals

COMMANDS = {
    "follow": (commands.FOLLOW_HELP, commands.add_follow_arguments, commands.follow),
    "mirror": (
        commands.MIRROR_HELP,
        commands.add_mirror_arguments,
        partial(commands.mirror, progress=progress),
    ),
}


def main() -> None:
    exit_on_signals()
    parser = ArgumentParser(prog="python -m changes")
    verbs = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (help, add_arguments, run) in COMMANDS.items():
        add_arguments(verb := verbs.add_parser(name, help=help, description=help))
        verb.set_defaults(run=run)
    options = parser.parse_args()
    try:
        options.run(vars(options), sys.stdout.write)
    except (ClientError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(commands.exit_status(error))


if __name__ == "__main__":
    main()
