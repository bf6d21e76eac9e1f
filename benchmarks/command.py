"""The command-line options that the scripts share."""

import argparse
import importlib.util
import os


def parser(
    description: str | None, rounds: int | None = None, peers: list[str] | None = None
) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--tiny", action="store_true", help="only check that each kind of cell runs, at a tiny size"
    )
    if rounds:
        result.add_argument("--rounds", type=int, default=rounds)
    if peers:
        result.add_argument("--peers", nargs="*", default=peers, choices=peers)
    return result


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Call it before JAX starts its devices. It leaves out peers that are not installed."""
    args = parser.parse_args()
    if args.tiny:
        args.rounds = 1
        # Compiling is nearly all of a tiny run.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    if "peers" in args:
        args.not_installed = [peer for peer in args.peers if not importlib.util.find_spec(peer)]
        args.peers = [peer for peer in args.peers if peer not in args.not_installed]
        for peer in args.not_installed:
            print(f"{peer} is not installed.")
    return args
