"""``sb3-arena export``."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from sb3_arena.zoo.commands.flags import add_agent_flags, open_agent

EXPORT_FILES = {"onnx": "policy.onnx", "pth": "checkpoint_actor.pth"}


def add_flags(parser: ArgumentParser) -> None:
    add_agent_flags(parser)
    add = parser.add_argument
    add("--format", choices=EXPORT_FILES, help="policy.onnx (default) or checkpoint_actor.pth")
    add("-o", "--output", metavar="PATH", help="a .onnx or .pth file, or a folder (default: the run's)")


def run(args: Namespace) -> None:
    from sb3_arena.zoo.results.export import export_actors, export_onnx

    suffix = Path(args.output or "").suffix.lower().removeprefix(".")
    suffix = "pth" if suffix == "pt" else suffix
    names_a_file = suffix in EXPORT_FILES
    kind = args.format or (suffix if names_a_file else "onnx")
    if names_a_file and suffix != kind:
        raise ValueError(f"--format {kind} cannot be written to {args.output}. End its name with .{kind}.")
    path, agent = open_agent(args, device="cpu")
    output = Path(args.output or ("." if args.pretrained else path.parent))
    file = output if names_a_file else output / EXPORT_FILES[kind]
    with agent:
        if kind == "pth":
            print("Wrote", *export_actors(agent, file))
        else:
            difference = export_onnx(agent, file)
            print(f"Wrote {file}. Under onnxruntime it matches predict to {difference:.1e}.")
