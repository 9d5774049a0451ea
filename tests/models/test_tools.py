"""The ways in which other libraries copy, wrap, rebind and re-class a module, before `patch` and after."""

import abc
import copy
import gc
import inspect
import pickle
import typing
import weakref
from types import MethodType
from unittest import mock

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import fx, nn
from torch.nn.utils import parametrize
from torch.overrides import has_torch_function

import keepbit.torch as kb
from tests.models.observing import masks_drawn, output

ONES = {"input": torch.ones(4, 1)}
either_order = pytest.mark.parametrize("patch_first", [False, True])


class Scale(nn.Module):
    """Its weight is its own and its dropout is bare, so both show whose `forward` ran."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, input: "torch.Tensor", *, shift: float = 0.0) -> "torch.Tensor":
        return F.dropout(input * self.weight, 0.1, self.training) + shift


class CopiesItself(Scale):
    def __deepcopy__(self, memo):
        twin = CopiesItself()
        twin.load_state_dict(self.state_dict())
        return twin


def in_sequence():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Dropout(0.1))
    nn.init.ones_(model[0].weight)
    return model


def patched(model, tool, patch_first):
    return tool(kb.patch(model)) if patch_first else kb.patch(tool(model))


def cloned_by(shallow_copy):
    """As meta-learning libraries clone a model."""

    def clone(module):
        twin = shallow_copy(module)
        twin._parameters = {name: copy.deepcopy(p) for name, p in module._parameters.items()}
        twin._modules = {name: clone(child) for name, child in module.named_children()}
        return twin

    return clone


def from_dict(new):
    def shallow_copy(module):
        twin = new(module)
        twin.__dict__ = module.__dict__.copy()
        return twin

    return shallow_copy


COPIERS = {
    "copy": cloned_by(copy.copy),
    "type": cloned_by(from_dict(lambda module: module.__new__(type(module)))),
    "__class__": cloned_by(from_dict(lambda module: module.__class__.__new__(module.__class__))),
    "object": cloned_by(from_dict(lambda module: object.__new__(type(module)))),
    "DataParallel": cloned_by(lambda module: module._replicate_for_data_parallel()),
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "oldest pickle": lambda model: pickle.loads(pickle.dumps(model, 0)),
    "cloudpickle": lambda model: cloudpickle.loads(cloudpickle.dumps(model)),
    "AveragedModel": lambda model: torch.optim.swa_utils.AveragedModel(model).module,
}


def assert_is_its_own_and_patched(twin, model):
    nn.init.constant_(next(twin.parameters()), 3)
    assert twin.eval()(**ONES).unique().tolist() == [3]
    assert masks_drawn(model, ONES) == {"keepbit": 1}
    assert kb.unpatch(model).eval()(**ONES).unique().tolist() == [1]
    assert masks_drawn(twin.train(), ONES) == {"keepbit": 1}


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("make", [in_sequence, Scale, CopiesItself])
def test_a_copy_computes_with_its_own_weights_and_mode(make, copier):
    model = kb.patch(make())
    assert_is_its_own_and_patched(COPIERS[copier](model), model)


@pytest.fixture
def accelerator():
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    yield accelerator
    accelerator.state._reset_state(reset_partial_state=True)


@either_order
@pytest.mark.parametrize("make", [in_sequence, Scale])
def test_a_deep_copy_of_a_model_that_accelerate_prepared(make, patch_first, accelerator):
    model = patched(make(), accelerator.prepare, patch_first)
    assert_is_its_own_and_patched(copy.deepcopy(model), model)


def test_a_bare_dropout_is_served_after_accelerate_unwraps_the_model(accelerator):
    model = accelerator.unwrap_model(accelerator.prepare(kb.patch(Scale())), keep_fp32_wrapper=False)
    assert masks_drawn(model, ONES) == {"keepbit": 1}
    assert masks_drawn(kb.unpatch(model), ONES) == {"torch": 1}


@either_order
def test_accelerates_hooks(patch_first):
    model = patched(Scale(), lambda model: add_hook_to_module(model, ModelHook()), patch_first)
    assert inspect.signature(model.forward) == inspect.signature(Scale().forward)
    assert masks_drawn(model.forward, ONES) == {"keepbit": 1}
    assert masks_drawn(remove_hook_from_module(copy.deepcopy(model)).eval(), ONES) == {}
    assert_is_its_own_and_patched(copy.deepcopy(model), model)


def test_a_forward_bound_to_another_module_computes_with_that_one():
    model, other = kb.patch(Scale()), Scale().eval()
    nn.init.constant_(other.weight, 3)
    assert MethodType(model.forward.__func__, other)(**ONES).unique().tolist() == [3]


@either_order
def test_parametrizations_come_and_go(patch_first):
    model = patched(
        Scale(), lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh()), patch_first
    )
    assert masks_drawn(model, ONES) == masks_drawn(copy.deepcopy(model), ONES) == {"keepbit": 1}
    assert masks_drawn(kb.unpatch(copy.deepcopy(model)), ONES) == {"torch": 1}
    parametrize.remove_parametrizations(model, "weight")
    assert masks_drawn(model, ONES) == {"keepbit": 1} and not hasattr(Scale, "weight")
    assert type(kb.unpatch(model)) is Scale


@either_order
def test_a_class_with_a_mixin_loses_only_the_patch(patch_first):
    class Doubles:
        def forward(self, input):
            return 2 * super().forward(input)

    def mix_in(model):
        model.__class__ = type("Doubled", (Doubles, type(model), abc.ABC), {})
        return model

    model = patched(Scale(), mix_in, patch_first)
    assert masks_drawn(model, ONES) == {"keepbit": 1}
    assert masks_drawn(kb.unpatch(model), ONES) == {"torch": 1}
    assert type(model).__bases__[1] is Scale and model.eval()(**ONES).unique().tolist() == [2]


def test_a_lazy_module_stays_patched_as_its_class_changes():
    class LazyScale(nn.modules.lazy.LazyModuleMixin, Scale):
        cls_to_become = Scale

        def initialize_parameters(self, input):
            pass

    model = kb.patch(LazyScale())
    model(ONES["input"])
    assert masks_drawn(model, ONES) == {"keepbit": 1} and type(kb.unpatch(model)) is Scale


@pytest.mark.parametrize("make", [in_sequence, Scale, lambda: nn.Sequential(Scale(), nn.Dropout1d())])
def test_fx_traces_what_it_does_in_the_stock_model(make):
    assert fx.symbolic_trace(kb.patch(make())).code == fx.symbolic_trace(make()).code


class OwnTracer(fx.Tracer):
    """As PyG's, it sets no flag. It traces into every module."""

    def trace(self, root):
        self.root, self.graph, self.tensor_attrs = root, fx.Graph(), {}
        function, args = self.create_args_for_root(type(root).forward, True)
        self.create_node("output", "output", (self.create_arg(function(*args)),), {})
        return self.graph


class ManyArguments(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(), nn.Dropout1d())

    def forward(self, x, y=None, *rest, shift, **options):
        return F.dropout(self.layers(x), 0.1, self.training) + y + shift


def test_so_does_a_tracer_with_a_trace_of_its_own():
    assert str(OwnTracer().trace(kb.patch(ManyArguments()))) == str(OwnTracer().trace(ManyArguments()))


def test_a_patched_graph_model_converts_to_a_heterogeneous_one():
    pyg = pytest.importorskip("torch_geometric.nn")

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.drop = pyg.GATConv(4, 4, add_self_loops=False), nn.Dropout()

        def forward(self, x, edge_index):
            return self.drop(self.conv(x, edge_index))

    kinds = [("a", "to", "b"), ("b", "to", "a")]
    model = pyg.to_hetero(kb.patch(Net()), (["a", "b"], kinds))
    batch = dict.fromkeys("ab", torch.ones(3, 4)), dict.fromkeys(kinds, torch.tensor([[0, 1], [1, 2]]))
    assert [site.served_by for site in kb.coverage(model, *batch)] == ["keepbit"] * 2


def test_a_patched_graph_module_can_be_edited_copied_and_unpatched():
    model = kb.patch(fx.symbolic_trace(nn.Sequential(Scale())))
    [product] = [node for node in model.graph.nodes if node.name == "mul"]
    product.update_arg(1, 3.0)
    model.recompile()
    for each in (model, copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert masks_drawn(each, ONES) == {"keepbit": 1} and output(each, ONES).max() > 3
    assert masks_drawn(kb.unpatch(model), ONES) == {"torch": 1} and output(model, ONES).max() > 3


class Quantisable(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        fused = torch.ao.nn.intrinsic.ConvBn1d(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))
        stubs = torch.ao.quantization.QuantStub(), torch.ao.quantization.DeQuantStub()
        super().__init__(stubs[0], fused, nn.Dropout(), nn.Linear(4, 4), stubs[1])
        self.qconfig = torch.ao.quantization.get_default_qat_qconfig()


@pytest.mark.parametrize("patch_at", [0, 1])
@pytest.mark.filterwarnings("ignore")
def test_quantisation_gives_the_stock_result(patch_at):
    def quantised(patch_at):
        model, x = Quantisable(), torch.linspace(-1, 1, 32).view(2, 4, 4)
        model = torch.ao.quantization.prepare_qat(kb.patch(model) if patch_at == 0 else model)
        (kb.patch(model) if patch_at == 1 else model).eval()(x)
        drawn = masks_drawn(copy.deepcopy(model).train(), {"input": x})
        model = torch.ao.quantization.convert(model)
        return drawn, repr(model), model.train()(x).tolist()

    assert quantised(patch_at) == ({"keepbit": 1}, *quantised(None)[1:])


@pytest.mark.filterwarnings("ignore")
def test_quantisation_swaps_a_patched_attention():
    model = kb.patch(nn.Sequential(nn.MultiheadAttention(4, 1))).eval()
    model.qconfig = torch.ao.quantization.default_qconfig
    assert type(torch.ao.quantization.prepare(model)[0]) is torch.ao.nn.quantizable.MultiheadAttention


def test_the_subclass_stands_for_the_stock_class():
    model = kb.patch(Scale())
    kind = type(model)
    assert kind is not Scale and {Scale: 1}[kind] and str(kind) == str(Scale)
    assert isinstance(Scale(), kind)
    assert kind == Scale and issubclass(kind, Scale)
    assert type(kind()) is pickle.loads(pickle.dumps(kind)) is Scale
    for describe in (inspect.signature, inspect.getfullargspec, inspect.getsource, typing.get_type_hints):
        assert describe(model.forward) == describe(Scale().forward)


def test_a_change_to_the_class_reaches_patched_modules(monkeypatch):
    model = kb.patch(Scale())
    with monkeypatch.context() as change:
        change.setattr(Scale, "forward", lambda self, input: 5)
        assert model(**ONES) == 5
    type(model).added = 1
    assert Scale.added == 1
    del type(model).added


@pytest.mark.parametrize("base", [object, abc.ABC, typing.Generic[typing.AnyStr]])
def test_no_registry_hears_of_the_subclass(base):
    registered = []

    class Registers(abc.ABCMeta):
        def __init__(cls, *args, **options):
            registered.append(cls)

    class Registered(*[base] * (base is not object), nn.Module, metaclass=Registers):
        __slots__ = ("slot",)

        def __init_subclass__(cls, name):
            registered.append(name)

    class Model(Registered, Scale, name="model"):
        pass

    before = list(registered)
    Model.register(str)
    model = kb.patch(Model())
    assert masks_drawn(model, ONES) == {"keepbit": 1} and registered == before
    assert isinstance(model, Model) and not isinstance(Scale(), Model) and isinstance("", Model)


def test_a_patched_model_is_freed_at_once():
    gc.disable()
    try:
        model = kb.patch(Scale())
        model(**ONES)
        reference = weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_a_sequence_of_plain_layers_runs_under_no_function_mode(monkeypatch):
    seen = []
    monkeypatch.setattr(F, "relu", lambda x, inplace: seen.append(has_torch_function((x,))) or x)
    model = kb.patch(nn.Sequential(nn.ReLU(), nn.Dropout()))
    assert masks_drawn(model, ONES) == {"keepbit": 1}
    assert masks_drawn(model.append(nn.Dropout()), ONES) == {"keepbit": 2}
    assert seen == [False, True]


@pytest.mark.parametrize("kind", [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer])
def test_so_does_a_transformer_layer_unless_its_activation_may_drop(kind, monkeypatch):
    seen, linear = [], F.linear
    monkeypatch.setattr(
        F, "linear", lambda x, *rest: seen.append(has_torch_function((x,))) or linear(x, *rest)
    )
    inputs = [torch.ones(3, 4)] * (1 if kind is nn.TransformerEncoderLayer else 2)
    layer = kb.patch(kind(4, 1, 4))
    layer(*inputs)
    assert seen and not any(seen)
    layer.activation = F.dropout
    assert {site.served_by for site in kb.coverage(layer, *inputs)} == {"keepbit"}


def test_a_block_run_again_from_a_saved_random_state_draws_the_same_masks():
    """As reversible networks do, first without grad and inside the model, and then with it and alone."""
    model, x = kb.patch(nn.Sequential(nn.Sequential(Scale(), nn.Dropout()))), torch.ones(999)
    state = torch.get_rng_state()
    with torch.no_grad():
        first = model(x)
    torch.set_rng_state(state)
    assert torch.equal(model[0](x), first)


def test_the_classs_forward_may_be_wrapped_and_put_back():
    class Own(Scale):
        def forward(self, input):
            return input + 1

    model = kb.patch(Own())
    with mock.patch.object(type(model), "forward", lambda self, input: 0):
        assert model(1) == Own()(1) == 0
    assert model(1) == Own()(1) == 2
    old = type(model).forward
    type(model).forward = lambda self, input: 2 * old(self, input)
    assert model(1) == Own()(1) == 4


class ByType(Scale):
    def forward(self, input):
        return super(type(self), self).forward(input)


class ByClass(Scale):
    def forward(self, input):
        return super(self.__class__, self).forward(input)


def test_a_class_that_only_mentions_type_beside_super_is_patched():
    class Mentions(Scale):
        def forward(self, input):
            return super().forward(input.type(torch.float32))

    assert masks_drawn(kb.patch(Mentions()), ONES) == {"keepbit": 1}


@pytest.mark.parametrize("kind", [ByType, ByClass])
def test_a_class_that_allows_no_subclass_is_served_by_its_parent(kind):
    assert masks_drawn(kb.patch(nn.Sequential(kind())), ONES) == {"keepbit": 1}
    with pytest.warns(UserWarning, match="out of reach"), kb.mc_dropout(kind().eval()) as model:
        model(**ONES)
