"""The manual's recipes for other libraries, each beside the stock library."""

import os
import tempfile
from functools import partial
from typing import Any

import numpy as np
import torch

from ._manual import GUIDES, run_blocks
from .harness import Race, Report, at_most, check_agreement, duration, in_fresh_process, race, times

STEPS, OBSERVED = 256, 32
BATCH, LENGTH, WIDTH, HEADS, P = 8, 256, 256, 8, 0.1


def free_environment(sizes: list[int]) -> Any:
    """It deals out observations and masks that were made beforehand. About half the actions are legal."""
    import gymnasium

    rng = np.random.default_rng(0)
    observations = rng.random((100, OBSERVED), np.float32)
    masks = rng.random((100, sum(sizes))) < 0.5
    masks[:, np.cumsum(sizes) - 1] = True

    class Free(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 1, (OBSERVED,))
        action_space = (
            gymnasium.spaces.MultiDiscrete(sizes) if sizes[1:] else gymnasium.spaces.Discrete(sizes[0])
        )

        def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
            self.turn = 0
            return observations[0], {}

        def step(self, action: Any) -> tuple[Any, ...]:
            self.turn += 1
            return observations[self.turn], float(action.flat[0] % 2), self.turn == 99, False, {}

        def action_masks(self) -> np.ndarray:
            return masks[self.turn]

    return Free()


def maskable_ppo(report: Report) -> None:
    table = report.table(
        "MaskablePPO",
        ["actions", "stock", "recipe / stock"],
        f"`learn` for one rollout of {STEPS} steps and its update, in one nearly free environment. All other "
        "settings are sb3-contrib's defaults.",
    )
    for label, sizes, target in (("362", [362], 0.75), ("32 heads of 3", [3] * 32, 0.2)):
        if not table.wants(label):
            continue
        from sb3_contrib import MaskablePPO

        policies = {"stock": "MlpPolicy", "recipe": run_blocks(GUIDES / "choice.md", "class Policy").Policy}
        agents = {
            name: MaskablePPO(policy, free_environment(sizes), n_steps=STEPS, seed=0, device="cpu")
            for name, policy in policies.items()
        }
        x, masks = torch.rand(8, OBSERVED), torch.rand(8, sum(sizes)) < 0.8
        stock, ours = (agent.policy.get_distribution(x, masks).entropy() for agent in agents.values())
        check_agreement("the entropy", ours, stock)
        result = race({name: partial(agent.learn, STEPS) for name, agent in agents.items()}, rounds=5)
        ratio = times(result.ratio("recipe", "stock"), at_most(target))
        table.add(label, duration(result.seconds("stock")), ratio)


def keras_block(layers: Any) -> Any:
    """`layers` has `MultiHeadAttention` and `Dropout`."""
    import keras

    keras.utils.set_random_seed(0)
    inputs = keras.Input((LENGTH, WIDTH))
    attended = layers.MultiHeadAttention(HEADS, WIDTH // HEADS, dropout=P)(inputs, inputs)
    x = keras.layers.LayerNormalization()(inputs + layers.Dropout(P)(attended))
    mixed = keras.layers.Dense(WIDTH)(keras.layers.Dense(4 * WIDTH, activation="relu")(x))
    model = keras.Model(inputs, keras.layers.LayerNormalization()(x + layers.Dropout(P)(mixed)))
    model.compile("adam", "mse")
    return model


def _race_keras(backend: str) -> Race:
    """A process has only one back end."""
    with tempfile.TemporaryDirectory() as home:  # Keras writes its settings there on import
        os.environ.update(KERAS_BACKEND=backend, KERAS_HOME=home)
        recipe = run_blocks(GUIDES / "recipes.md", "class MultiHeadAttention")
    models = {"stock": keras_block(recipe.keras.layers), "recipe": keras_block(recipe)}
    if backend == "torch":
        models["patched"] = recipe.kb.patch(keras_block(recipe.keras.layers))
    x, y = np.random.default_rng(0).standard_normal((2, BATCH, LENGTH, WIDTH), np.float32)
    models["recipe"].set_weights(models["stock"].get_weights())
    stock, ours = (torch.tensor(models[name].predict_on_batch(x)) for name in ("stock", "recipe"))
    check_agreement("the recipe", ours, stock, 1e-4)
    return race({name: partial(model.train_on_batch, x, y) for name, model in models.items()}, rounds=7)


def keras_transformer(report: Report) -> None:
    table = report.table(
        "A Keras transformer block",
        ["back end", "stock", "recipe / stock", "`keepbit.torch.patch` / stock"],
        f"`train_on_batch` with Adam, in float32: {BATCH} x {LENGTH} tokens, width {WIDTH}, {HEADS} heads, "
        f"an MLP of {4 * WIDTH}, and p={P} in attention and on both branches.",
    )
    for label, backend in (("JAX", "jax"), ("PyTorch", "torch")):
        if table.wants(label):
            result = in_fresh_process(_race_keras, backend)
            table.add(
                label,
                duration(result.seconds("stock")),
                times(result.ratio("recipe", "stock"), at_most(0.7)),
                times(result.ratio("patched", "stock")) if "patched" in result.rounds else None,
            )


def run(report: Report) -> None:
    maskable_ppo(report)
    keras_transformer(report)
