import shutil
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parent.parent
SHIPPED = {"sb3_arena": "sb3_arena", "zoo_configs": "sb3_arena/zoo_configs", "tuning/spaces": "sb3_arena/tuning/spaces"}


def test_the_wheel_holds_everything_and_trains_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in "sb3_arena", "zoo_configs", "tuning":
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    for folder, home in SHIPPED.items():
        files = [path.relative_to(source / folder) for path in (source / folder).rglob("*") if path.is_file()]
        assert [path for path in files if not (site / home / path).exists()] == []

    program = (
        f"import sys; sys.path.insert(0, {str(site)!r}); import sb3_arena.zoo_configs as configs; "
        f"assert configs.__file__.startswith({str(site)!r}); from sb3_arena.cli import main; sys.exit(main())"
    )
    train = ["train", "--algo", "cem", "--env", "CartPole-v1", "-n", "20000"]
    subprocess.run([sys.executable, "-c", program, *train], cwd=tmp_path, check=True)
    assert (tmp_path / "logs/cem/CartPole-v1_1/CartPole-v1.zip").exists()


def test_public_names_are_listed_and_load_only_when_used():
    program = (
        "import sys, sb3_arena, sb3_arena.cli; sb3_arena.cli.build_parser(); "
        "assert 'CEM' in dir(sb3_arena) and not {'torch', 'optuna', 'numba'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
    for stub in ROOT.glob("sb3_arena/**/__init__.pyi"):
        package = import_module(".".join(stub.parent.relative_to(ROOT).parts))
        assert all(callable(getattr(package, name)) for name in package.__all__) and package.__all__
