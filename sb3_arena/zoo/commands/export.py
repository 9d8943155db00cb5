"""``sb3-arena export``."""

from argparse import ArgumentParser, Namespace

from sb3_arena import zoo
from sb3_arena.zoo.commands.flags import add_agent_flags, open_agent
from sb3_arena.zoo.results.export.formats import SUFFIXES, read_output


def add_flags(parser: ArgumentParser) -> None:
    add_agent_flags(parser)
    add = parser.add_argument
    add(
        "--format",
        choices=SUFFIXES,
        help="onnx (default): a graph of predict; unity: one for Behavior Parameters; pth: a plain state dict; "
        "udacity: the course's checkpoints, scores and plot",
    )
    add("-o", "--output", metavar="PATH", help="a folder (default: the model's), or a .onnx or .pth file")
    add("--threshold", type=float, metavar="SCORE", help="for udacity (default: the run's, or else the env's)")


def run(args: Namespace) -> None:
    read_output(args.output, args.format)
    path, agent = open_agent(args, device="cpu")
    with agent:
        output = args.output or ("." if args.pretrained else path.parent)
        print(zoo.export(agent, output, args.format, threshold=args.threshold))
