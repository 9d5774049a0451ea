"""The recipes of `docs/guides/choice.md`, beside each library's own way. `test_recipes.py` runs these."""

import contextlib
import copy
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from sb3_contrib.common import envs
from sb3_contrib.common.maskable.distributions import MaskableMultiCategoricalDistribution
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import modules
from torchrl.envs import ExplorationType, TicTacToeEnv, set_exploration_type
from torchrl.objectives import ClipPPOLoss

import keepbit.torch as kb
from benchmarks._manual import GUIDES, run_blocks

ENVIRONMENTS = {
    "Discrete": lambda: envs.InvalidActionEnvDiscrete(dim=9, n_invalid_actions=5),
    "MultiDiscrete": lambda: envs.InvalidActionEnvMultiDiscrete(dims=[4, 6, 3], n_invalid_actions=2),
    "MultiBinary": lambda: envs.InvalidActionEnvMultiBinary(dims=4, n_invalid_actions=1),
}


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("guide")):
        return run_blocks(GUIDES / "choice.md")


def agent_for(policy, env):
    return MaskablePPO(policy, env, n_steps=16, batch_size=8, n_epochs=2, ent_coef=0.1, seed=0, device="cpu")


def test_several_heads_are_sb3_contribs():
    sizes, x = [2, 40, 1, 3, 2, 2], torch.randn(5, 50, requires_grad=True)
    masks = torch.rand(5, 50) < 0.5
    masks[:, np.cumsum(sizes) - 1] = True
    ours = kb.MaskedMultiCategorical(x, sizes, masks.numpy())
    theirs = MaskableMultiCategoricalDistribution(sizes).proba_distribution(x)
    theirs.apply_masking(masks.numpy())
    action = ours.sample()
    results = [each.log_prob(action) + 2 * each.entropy() for each in (ours, theirs)]
    torch.testing.assert_close(*((each, torch.autograd.grad(each.sum(), x)) for each in results))
    assert torch.equal(ours.mode, theirs.mode())


@pytest.mark.parametrize("space", ENVIRONMENTS)
@pytest.mark.parametrize("use_masking", [True, False])
def test_an_update_is_the_stock_policys(guide, space, use_masking):
    ours, stock = (agent_for(policy, ENVIRONMENTS[space]()) for policy in (guide.Policy, "MlpPolicy"))
    start = copy.deepcopy(ours.policy.state_dict())
    ours.learn(16, use_masking=use_masking)
    assert ours.rollout_buffer.log_probs.min() > -20  # no action was illegal
    for agent in (ours, stock):
        agent.policy.load_state_dict(start)
        agent.policy.optimizer = torch.optim.SGD(agent.policy.parameters())
        agent.lr_schedule, agent.rollout_buffer = lambda _: 0.1, ours.rollout_buffer
        agent.set_logger(ours.logger)
        np.random.seed(0)  # for the order of the batches
        agent.train()
    torch.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict())
    assert not torch.allclose(ours.policy.action_net.weight, start["action_net.weight"], atol=1e-3)


def test_a_head_with_no_legal_action_gives_minus_one(guide):
    env = ENVIRONMENTS["MultiDiscrete"]()
    env.action_masks = lambda: [True] * 4 + [False] * 6 + [True] * 3
    agent = agent_for(guide.Policy, env).learn(16)
    assert (agent.rollout_buffer.actions[..., 1] == -1).all()
    assert all(weight.isfinite().all() for weight in agent.policy.parameters())


LOAD = """
import sys
import numpy as np
from sb3_contrib import MaskablePPO

for name in sys.argv[1:]:
    agent, saved = MaskablePPO.load(name), np.load(name + ".npz")
    choice = agent.policy.get_distribution(agent.policy.obs_to_tensor(saved["observation"])[0])
    assert type(choice.distribution).__module__ == "keepbit.torch"
    action, _ = agent.predict(saved["observation"], action_masks=saved["masks"], deterministic=True)
    assert np.array_equal(action, saved["action"])
"""


def test_a_new_process_loads_an_agent_without_the_recipe(guide, tmp_path):
    for space, make in ENVIRONMENTS.items():
        agent, env = agent_for(guide.Policy, make()).learn(16), make()
        observation, masks = env.reset()[0], np.array(env.action_masks())
        action, _ = agent.predict(observation, action_masks=masks, deterministic=True)
        agent.save(tmp_path / space)
        np.savez(tmp_path / f"{space}.npz", observation=observation, masks=masks, action=action)
    subprocess.run([sys.executable, "-c", LOAD, *ENVIRONMENTS], cwd=tmp_path, check=True, timeout=600)


@pytest.mark.parametrize("space", ENVIRONMENTS)
def test_a_stock_agent_moves_over_and_goes_on_learning(guide, space, tmp_path):
    env = ENVIRONMENTS[space]()
    stock = agent_for("MlpPolicy", env)
    stock.save(tmp_path / "stock")
    ours = MaskablePPO.load(tmp_path / "stock", env, custom_objects={"policy_class": guide.Policy})
    asked = {"observation": env.reset()[0], "action_masks": env.action_masks(), "deterministic": True}
    assert np.array_equal(ours.predict(**asked)[0], stock.predict(**asked)[0])
    assert type(ours.learn(16).policy) is guide.Policy


class HeadsOfThree(torch.distributions.Independent):
    def __init__(self, logits, mask):
        rows = logits.masked_fill(~mask, -1e9).unflatten(-1, (-1, 3))
        super().__init__(torch.distributions.Categorical(logits=rows), 1)


@pytest.mark.parametrize(("sizes", "peer"), [(None, modules.MaskedCategorical), ([3, 3], HeadsOfThree)])
def test_a_torchrl_loss_is_that_of_its_own_distribution(guide, sizes, peer):
    torch.manual_seed(0)
    network, mask = torch.nn.Linear(4, 6), (torch.rand(8, 6) < 0.5) | (torch.arange(6) % 3 == 2)
    ours = guide.masked_actor(network, sizes)
    theirs = modules.ProbabilisticActor(
        ours[0],
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=peer,
        return_log_prob=True,
    )
    batch = TensorDict(observation=torch.randn(8, 4), action_mask=mask, batch_size=8)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = ours(batch).update({"advantage": torch.randn(8, 1), "value_target": torch.zeros(8, 1)})
        network.weight.mul_(1.1)
    critic, results = modules.ValueOperator(torch.nn.Linear(4, 1), ["observation"]), []
    for actor in (ours, theirs):
        losses = ClipPPOLoss(actor, critic)(batch.clone())
        loss = losses["loss_objective"] + losses["loss_entropy"]
        results.append((loss, torch.autograd.grad(loss, network.weight)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("sizes", [None, [2, 3]])
def test_a_deterministic_actor_takes_the_likeliest_legal_action(guide, sizes):
    logits, mask = torch.tensor([[1.0, 9, 3, 2, 8]]), torch.tensor([[1, 0, 1, 1, 0]]).bool()
    actor = guide.masked_actor(torch.nn.Identity(), sizes)
    with warnings.catch_warnings(action="error"), set_exploration_type(ExplorationType.DETERMINISTIC):
        step = actor(TensorDict(observation=logits, action_mask=mask, batch_size=1))
    assert step["action"].tolist() == ([[0, 0]] if sizes else [2]) and step["action_log_prob"].shape == (1,)


def test_an_actor_plays_only_legal_moves(guide):
    look = TensorDictModule(
        lambda board, mask: (board.flatten().float(), mask), ["board", "mask"], ["observation", "action_mask"]
    )
    policy = TensorDictSequential(look, guide.masked_actor(torch.nn.Linear(9, 9)))
    with set_exploration_type(ExplorationType.RANDOM):
        moves = TicTacToeEnv().rollout(9, policy)["action"]
    assert len(moves.unique()) == len(moves) >= 5


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0.01}, {"num_beams": 2}])
def test_the_grammar_comes_before_top_k_and_top_p(guide, options):
    """Either of those, coming first, would leave only the model's favourite, which is not allowed."""
    prompt, grammar = torch.tensor([[7]]), guide.Grammar(guide.one_or_three)
    assert guide.model(prompt).logits.argmax() not in (1, 3)
    tokens = guide.model.generate(
        prompt, logits_processor=[grammar], do_sample=True, max_new_tokens=4, **options
    )
    assert set(tokens[0, 1:].tolist()) <= {1, 3}
