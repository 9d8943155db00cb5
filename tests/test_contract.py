"""What makes each of our algorithms a true SB3 algorithm. One line in ALGORITHMS adds another."""

import copy
import inspect
import io
import json
import pickle
import random
import zipfile
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sb3_arena
from sb3_arena import make_vec_env
from tests.toy_envs import Spoil

STEPS = 600


@dataclass
class Case:
    """Settings with which the algorithm updates several times in STEPS steps."""

    algorithm: str
    policy: str
    env_id: str
    settings: dict

    @property
    def cls(self):
        return getattr(sb3_arena, self.algorithm)

    def env(self, n_envs=2):
        return make_vec_env(self.env_id, n_envs, seed=0, env_kwargs={"max_episode_steps": 70})

    def model(self, env=None, **settings):
        return self.cls(self.policy, env or self.env(), **{"seed": 0, **copy.deepcopy(self.settings), **settings})

    def observations(self):
        env = self.env()
        batches = [env.reset()]
        env.action_space.seed(0)
        batches += [env.step(np.array([env.action_space.sample() for _ in range(2)]))[0] for _ in range(30)]
        return np.concatenate(batches)


ALGORITHMS = {
    "cem": Case("CEM", "MlpPolicy", "CartPole-v1", {"pop_size": 4, "n_top": 2}),
    "reinforce": Case("REINFORCE", "MlpPolicy", "Pendulum-v1", {"episode_decay": 0.5}),
    "pong": Case(
        "REINFORCE",
        "PongPolicy",
        "sb3_arena/Pong-v0",
        {"n_episodes": 2, "learning_rate": 1e-3, "policy_kwargs": {"hidden_units": 8}},
    ),
    "maddpg": Case(
        "MADDPG",
        "MlpPolicy",
        "sb3_arena/Tennis-v0",
        {
            "learning_starts": 100,
            "opening_updates": 3,
            "buffer_size": 250,
            "batch_size": 16,
            "noise_type": "ornstein-uhlenbeck",
            "policy_kwargs": {"net_arch": [16, 16]},
        },
    ),
}


@pytest.fixture(params=ALGORITHMS)
def case(request):
    return ALGORITHMS[request.param]


class Watcher(BaseCallback):
    def __init__(self, stop_at=None, on_step=lambda model: None):
        super().__init__()
        self.stop_at, self.on_each_step, self.events = stop_at, on_step, []

    def _on_training_start(self):
        self.events.append(("start", self.locals["total_timesteps"]))

    def _on_step(self):
        assert len(self.locals["dones"]) == len(self.locals["infos"]) == len(self.locals["rewards"])
        self.events.append(self.num_timesteps)
        self.on_each_step(self.model)
        return self.n_calls != self.stop_at

    def _on_training_end(self):
        self.events.append("end")


class Resets(gym.Wrapper):
    n_resets = 0

    def reset(self, **kwargs):
        self.n_resets += 1
        return self.env.reset(**kwargs)


def weights(model):
    return th.cat([tensor.flatten().double().cpu() for tensor in model.policy.state_dict().values()])


def test_learns_from_an_id_an_env_or_a_vec_env(case):
    for env in case.env_id, gym.make(case.env_id, max_episode_steps=70), case.env(3):
        model = case.model(env)
        before = model.policy.parameters_to_vector()
        assert isinstance(model, BaseAlgorithm)
        assert model.learn(STEPS) is model
        assert STEPS <= model.num_timesteps < STEPS + 10 * model.n_envs
        assert not np.array_equal(before, model.policy.parameters_to_vector())


def test_predicts_for_one_observation_or_many_as_forward_does(case):
    model, observations = case.model().learn(STEPS), case.observations()
    actions, state = model.predict(observations, deterministic=True)
    assert state is None
    assert all(model.action_space.contains(action) for action in [*actions, *model.predict(observations)[0]])
    np.testing.assert_allclose(model.predict(observations[7], deterministic=True)[0], actions[7], atol=1e-5)
    np.testing.assert_allclose(model.policy(th.from_numpy(observations)).detach(), actions, atol=1e-5)


def test_predicts_for_a_long_batch_as_for_a_short_one(case):
    model, observations = case.model().learn(STEPS), case.observations()
    short, long = (model.predict(observations.repeat(n, 0), deterministic=True)[0] for n in (1, 40))
    np.testing.assert_allclose(long, short.repeat(40, 0), atol=1e-5)


def test_a_seed_decides_the_run_even_if_a_callback_predicts(case):
    observations = case.observations()
    meddler = Watcher(on_step=lambda model: model.predict(observations[0]))
    first, again, other = (case.model(seed=s).learn(STEPS, c) for s, c in [(1, None), (1, meddler), (2, None)])
    assert th.equal(weights(first), weights(again))
    assert not th.equal(weights(first), weights(other))


def test_callbacks_see_every_step_and_can_stop(case):
    watcher = Watcher(stop_at=40)
    model = case.model().learn(STEPS, watcher)
    assert watcher.events == [("start", STEPS), *range(2, 82, 2), "end"]
    assert model.num_timesteps == 80


@pytest.mark.parametrize("reset_num_timesteps", [False, True])
def test_learning_in_many_calls_equals_learning_in_one(case, reset_num_timesteps):
    model = case.model()
    for _ in range(12):
        model.learn(STEPS // 12, reset_num_timesteps=reset_num_timesteps)
    assert model.num_timesteps == (STEPS // 12 if reset_num_timesteps else STEPS)
    assert th.equal(weights(model), weights(case.model().learn(STEPS)))


@pytest.mark.parametrize("use", ["nothing", "step", "reset"])
def test_episodes_start_again_only_if_the_env_was_used_between_calls(case, use):
    env = Resets(gym.make(case.env_id, max_episode_steps=70))
    model = case.model(env).learn(3)
    getattr(env, use, lambda: None)(*[env.action_space.sample()] * (use == "step"))
    before = env.n_resets
    model.learn(1, reset_num_timesteps=False)
    assert (env.n_resets > before) == (use != "nothing")


def test_a_model_and_its_policy_can_be_copied_and_pickled(case):
    model, observations = case.model(verbose=1).learn(STEPS // 2), case.observations()
    twin = copy.deepcopy(model)
    for policy in pickle.loads(pickle.dumps(model.policy)), pickle.loads(pickle.dumps(model)).policy, twin.policy:
        np.testing.assert_array_equal(*(p.predict(observations, deterministic=True)[0] for p in (policy, model.policy)))
    assert th.equal(weights(twin.learn(STEPS // 2)), weights(model.learn(STEPS // 2)))


def test_set_random_seed_decides_what_predict_samples(case):
    model, observations, samples = case.model(), case.observations(), []
    for _ in range(2):
        model.set_random_seed(3)
        samples.append(model.predict(observations)[0])
    np.testing.assert_array_equal(*samples)


def test_a_saved_model_keeps_its_network_when_a_default_changes(case, tmp_path, monkeypatch):
    model = case.model(policy_kwargs=None)
    model.save(tmp_path / "model")
    name, other = ("hidden_units", 3) if case.policy == "PongPolicy" else ("net_arch", (3, 3))
    constructor = model.policy_class.__init__
    names = inspect.getfullargspec(constructor).args[-len(constructor.__defaults__) :]
    changed = tuple(other if key == name else value for key, value in zip(names, constructor.__defaults__, strict=True))
    monkeypatch.setattr(constructor, "__defaults__", changed)
    assert len(weights(case.model(policy_kwargs=None))) != len(weights(model))
    assert th.equal(weights(case.cls.load(tmp_path / "model")), weights(model))


def test_a_model_saved_from_a_callback_continues_exactly(case):
    model_file, replay_file, env_state = io.BytesIO(), io.BytesIO(), {}

    def save_halfway(model):
        if model.num_timesteps == STEPS // 2:
            model.save(model_file)
            env_state.update(model.env.unwrapped.state_dict())
            if hasattr(model, "save_replay_buffer"):
                model.save_replay_buffer(replay_file)

    unbroken = case.model().learn(STEPS, Watcher(on_step=save_halfway))
    env = case.env()
    env.unwrapped.load_state_dict(env_state)
    resumed = case.cls.load(model_file, env, force_reset=False)
    if hasattr(resumed, "load_replay_buffer"):
        resumed.load_replay_buffer(replay_file)
    resumed.learn(STEPS // 2, reset_num_timesteps=False)
    assert th.equal(weights(resumed), weights(unbroken))


def test_the_file_has_no_pickle_and_no_module_names(case, tmp_path):
    model = case.model().learn(STEPS)
    model.save(tmp_path / "lr0.01")
    with zipfile.ZipFile(tmp_path / "lr0.01.zip") as archive:
        text = archive.read("data").decode()
        assert not any(b"sb3_arena" in archive.read(name) for name in archive.namelist())
    assert json.loads(text, parse_constant=pytest.fail)["format_version"] == 3
    assert "pickle" not in text
    loaded = case.cls.load(tmp_path / "lr0.01")
    assert th.equal(weights(loaded), weights(model))
    assert (loaded.observation_space, loaded.action_space) == (model.observation_space, model.action_space)
    assert all(getattr(loaded, name) == value for name, value in case.settings.items())


def test_loading_leaves_the_global_generators_alone(case, tmp_path):
    def draws(load):
        random.seed(5), np.random.seed(5), th.manual_seed(5)
        if load:
            case.cls.load(tmp_path / "model")
        return random.random(), np.random.rand(), th.rand(()).item()

    case.model().save(tmp_path / "model")
    assert draws(load=True) == draws(load=False)


def test_a_loaded_model_trains_on_with_another_slot_count(case, tmp_path):
    case.model().learn(STEPS).save(tmp_path / "model")
    model = case.cls.load(tmp_path / "model")
    with pytest.raises(ValueError, match="no env"):
        model.learn(STEPS)
    model.set_env(case.env(3))
    before = model.policy.parameters_to_vector()
    assert model.learn(STEPS, reset_num_timesteps=False).num_timesteps == 2 * STEPS
    assert not np.array_equal(before, model.policy.parameters_to_vector())


def test_an_env_with_other_spaces_is_refused(case):
    model = case.model()
    other_space = gym.spaces.Box(0, 1, model.observation_space.shape, np.float64)
    with pytest.raises(ValueError, match="do not match"):
        model.set_env(gym.wrappers.TransformObservation(gym.make(case.env_id), np.float64, other_space))


def test_parameters_carry_the_whole_policy(case, tmp_path):
    trained, observations = case.model().learn(STEPS), case.observations()
    trained.save(tmp_path / "model")
    for source in trained.get_parameters(), str(tmp_path / "model"):
        model = case.model(seed=1)
        model.set_parameters(source)
        assert th.equal(weights(model), weights(trained))
        np.testing.assert_array_equal(*(each.predict(observations, deterministic=True)[0] for each in (model, trained)))


def test_stock_callbacks_normalisation_and_evaluation(case, tmp_path):
    evaluation = EvalCallback(
        VecNormalize(case.env(), norm_obs=False),
        n_eval_episodes=2,
        eval_freq=STEPS // 4,
        best_model_save_path=tmp_path,
        verbose=0,
    )
    model = case.model(VecNormalize(case.env(), norm_obs=False))
    model.learn(STEPS, [evaluation, CheckpointCallback(STEPS // 4, tmp_path)], progress_bar=True)
    assert {path.stem for path in tmp_path.iterdir()} == {"best_model", "rl_model_300_steps", "rl_model_600_steps"}
    scores, lengths = evaluate_policy(
        case.cls.load(tmp_path / "best_model"), case.env(), 3, return_episode_rewards=True
    )
    assert len(scores) == 3
    assert np.isfinite([*scores, evaluation.best_mean_reward]).all()
    assert max(lengths) <= 70


def test_sb3s_own_normalised_envs_are_kept_in_step_for_evaluation(case):
    def normalised():
        return VecNormalize(DummyVecEnv([lambda: gym.make(case.env_id, max_episode_steps=20)]), norm_obs=False)

    evaluation = EvalCallback(normalised(), n_eval_episodes=1, eval_freq=40, verbose=0, warn=False)
    case.model(normalised()).learn(40, evaluation)
    assert evaluation.eval_env.ret_rms.count > 40


def test_logs_reach_tensorboard_and_a_logger_of_the_users(case, tmp_path):
    model = case.model(tensorboard_log=str(tmp_path)).learn(STEPS, log_interval=1)
    model.logger.close()
    events = EventAccumulator(str(tmp_path / f"{case.algorithm}_1")).Reload()
    assert {"rollout/ep_rew_mean", "rollout/ep_len_mean", "time/fps"} <= set(events.Tags()["scalars"])
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(STEPS, log_interval=1)
    assert "train/" in (tmp_path / "progress.csv").read_text()


def test_misspelt_names_get_the_nearest(case, tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'MlpPolicy'"):
        case.cls("MlpPolcy", case.env_id)
    with pytest.raises(ValueError, match=f"Did you mean '{case.env_id}'"):
        case.cls(case.policy, case.env_id.replace("-v", "x-v"))
    with pytest.raises(ValueError, match="Unknown policy_kwargs entry 'layers'"):
        case.model(policy_kwargs={"layers": [8]})
    case.model().save(tmp_path / "model")
    with pytest.raises(ValueError, match="Did you mean 'verbose'"):
        case.cls.load(tmp_path / "model", verbos=1)


@pytest.mark.parametrize("part", ["observations", "rewards"])
def test_nan_from_the_env_stops_training_with_the_weights_whole(case, part):
    if case.policy == "PongPolicy" and part == "observations":
        pytest.skip("Pictures are whole numbers.")
    model = case.model(DummyVecEnv([lambda: Spoil(gym.make(case.env_id, max_episode_steps=70), part)]))
    with pytest.raises(FloatingPointError, match=f"env's {part}"):
        model.learn(STEPS)
    assert weights(model).isfinite().all()


def test_broken_weights_never_replace_a_good_file(case, tmp_path):
    model = case.model()
    model.save(tmp_path / "model")
    next(model.policy.parameters()).data.fill_(np.nan)
    with pytest.raises(FloatingPointError, match="weights"):
        model.save(tmp_path / "model")
    assert weights(case.cls.load(tmp_path / "model")).isfinite().all()


@pytest.mark.skipif(not th.cuda.is_available(), reason="Needs a GPU.")
def test_cuda(case, tmp_path):
    model = case.model(device="cuda").learn(STEPS)
    assert model.policy.device.type == "cuda"
    model.save(tmp_path / "model")
    assert th.equal(weights(case.cls.load(tmp_path / "model", device="cpu")), weights(model))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_file_of_format_1_opens_whole(name):
    """These files are never regenerated: a change that breaks them needs a migration."""
    case, folder = ALGORITHMS[name], Path(__file__).parent / "format_1"
    model = case.cls.load(folder / name, case.env())
    with np.load(folder / f"{name}.npz") as then:
        np.testing.assert_allclose(
            model.predict(then["observations"], deterministic=True)[0], then["actions"], atol=1e-5
        )
    fresh = case.cls.load(folder / name)
    fresh.policy.load_from_vector(0 * fresh.policy.parameters_to_vector())
    fresh.set_parameters(str(folder / name))
    assert th.equal(weights(fresh), weights(model))
    updates = model._n_updates
    assert model.learn(STEPS, reset_num_timesteps=False).num_timesteps == 2 * STEPS
    assert model._n_updates > updates > 0
