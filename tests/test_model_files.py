"""Saving and loading when things go wrong, and files from earlier releases."""

import io
import json
import os
import threading
import zipfile

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Discrete, Tuple
from stable_baselines3 import A2C
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.utils import LinearSchedule

from sb3_arena import CEM, REINFORCE
from sb3_arena.common.checks import limited_weights
from sb3_arena.common.encoding import Decoder, encode


@pytest.fixture
def path(tmp_path):
    CEM("MlpPolicy", "CartPole-v1", seed=0).save(tmp_path / "model")
    return tmp_path / "model.zip"


def rewrite(path, name, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for member, content in members.items():
            archive.writestr(member, change(content) if member == name else content)


@pytest.mark.parametrize(
    "value",
    [
        (1, [2, (3,)]),
        {1: "a", "$": None},
        -np.inf,
        2**100,
        {"activation_fn": th.nn.GELU},
        th.optim.RMSprop,
        NatureCNN,
        Tuple([Discrete(2)]),
    ],
    ids=str,
)
def test_values_come_back_as_they_were(value):
    assert Decoder({}).decode(json.loads(json.dumps(encode(value, {}), allow_nan=False))) == value


def test_a_failed_save_leaves_the_old_file_and_no_litter(path, monkeypatch):
    before, model = path.read_bytes(), CEM.load(path)
    model.lock = threading.Lock()
    with pytest.raises(ValueError, match="'lock' cannot be saved"):
        model.save(path, include=["lock"])

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_sb3s_schedules_need_no_pickle_but_a_users_function_does(tmp_path):
    REINFORCE("MlpPolicy", "CartPole-v1", LinearSchedule(0.1, 0, 1)).save(tmp_path / "stock")
    assert REINFORCE.load(tmp_path / "stock").lr_schedule(0.5) == 0.05
    REINFORCE("MlpPolicy", "CartPole-v1", lambda progress: progress / 4).save(tmp_path / "own")
    with pytest.raises(ValueError, match=r"'learning_rate'.*allow_pickle=True.*custom_objects"):
        REINFORCE.load(tmp_path / "own")
    assert REINFORCE.load(tmp_path / "own", allow_pickle=True).lr_schedule(1) == 0.25
    assert REINFORCE.load(tmp_path / "own", custom_objects={"learning_rate": 0.5}).lr_schedule(1) == 0.5


def test_code_hidden_among_the_weights_does_not_run(path):
    marker = path.with_name("ran")

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    th.save(Trap(), path.with_name("trap"))
    rewrite(path, "policy.pth", lambda _: path.with_name("trap").read_bytes())
    with pytest.raises(ValueError, match="damaged"):
        CEM.load(path)
    assert not marker.exists()


@pytest.mark.parametrize("share", [0, 0.3, 0.99])
def test_a_file_cut_short_is_named(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"model\.zip is cut short"):
        CEM.load(path)


def test_other_files_are_named_for_what_they_are(path):
    with pytest.raises(ValueError, match="holds a CEM, not a REINFORCE"):
        REINFORCE.load(path)
    rewrite(path, "data", lambda data: data.replace(b'"format_version": 3', b'"format_version": 4'))
    with pytest.raises(ValueError, match=r"format 4.*Upgrade"):
        CEM.load(path)
    A2C("MlpPolicy", "CartPole-v1").save(path)
    with pytest.raises(ValueError, match="not saved by sb3_arena"):
        CEM.load(path)
    with pytest.raises(FileNotFoundError, match=r"absent\.zip"):
        CEM.load(path.with_name("absent"))


def tagged(tag, **value):
    return {"$": tag, "value": value}


def box(*shape):
    return tagged("Box", low=0, high=1, shape=tagged("tuple", items=shape), dtype="uint8")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"policy_kwargs": {"net_arch": [9000, 9000]}}, "more weights than it holds"),
        ({"policy_kwargs": {"net_arch": [{"pi": [10**9]}]}}, "more weights than it holds"),
        ({"pop_size": 10**9}, "pop_size is 1,000,000,000, and the limit"),
        ({"n_envs": 10**30}, "n_envs is .*, and the limit"),
        ({"observation_space": box(10**5, 10**5)}, "spaces of more than 16,777,216 values"),
        ({"spare": [box(2**22)] * 100}, "spaces of more than"),
        ({"observation_space": tagged("Discrete", n=10**10)}, "spaces of more than"),
        ({"action_space": tagged("MultiDiscrete", nvec=[2**62] * 4)}, "spaces of more than"),
        ({"action_space": tagged("MultiBinary", n=[2**32, 2**32])}, "spaces of more than"),
        ({"action_space": tagged("Discrete", n=-1)}, "damaged"),
        ({"spare": json.loads("[" * 200 + "]" * 200)}, "more than 32 levels"),
        ({"spare": [[]] * 500_000}, "unpacks to more than 50 times"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_small_file_cannot_ask_for_a_large_model(path, entries, message):
    def change(text):
        data = json.loads(text)
        return json.dumps({**data, "entries": {**data["entries"], **entries}})

    rewrite(path, "data", change, zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match=message) as error:
        CEM.load(path)
    assert "\n" not in str(error.value)


def test_a_file_may_be_zipped_again_but_not_unpack_without_bound(path):
    weights = CEM.load(path).policy.parameters_to_vector()
    rewrite(path, "", None, zipfile.ZIP_DEFLATED)
    assert (CEM.load(path).policy.parameters_to_vector() == weights).all()
    th.save({"wide": th.zeros(1).expand(10**6, 10**6)}, tensors := io.BytesIO())
    rewrite(path, "policy.pth", lambda _: tensors.getvalue())
    with pytest.raises(ValueError, match="larger than the numbers stored"):
        CEM.load(path)
    rewrite(path, "policy.pth", lambda _: bytes(80 * 2**20), zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="unpacks to more than 50 times"):
        CEM.load(path)


def test_weights_are_counted_over_all_modules_and_only_inside():
    with pytest.raises(ValueError, match="more than 100,000,000 weights"), limited_weights():
        [th.nn.Linear(6000, 6000, device="meta") for _ in range(3)]
    assert th.nn.Linear(20_000, 20_000, device="meta").weight.numel() == 400_000_000
