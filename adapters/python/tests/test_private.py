"""PyTorch's private names: that each still does what estune needs, and that one module has them all."""

import ast
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from estune.torch import _private

PACKAGE = Path(_private.__file__).parent


def leaf():
    return torch.ones(2, 2, requires_grad=True)


def divides():
    values = torch.full((3,), 6.0)
    _private.divide_each(values.split([1, 2]), torch.tensor([2.0, 3.0]).unbind())
    return values.tolist() == [3, 2, 2]


def sees_hooks():
    hooked = leaf()
    hooked.register_hook(print)
    return _private.has_gradient_hooks(hooked) and not _private.has_gradient_hooks(leaf())


def sees_backward():
    seen, x = [_private.is_in_backward()], leaf()
    x.register_hook(lambda _: seen.append(_private.is_in_backward()))
    x.sum().backward()
    return seen == [False, True]


def sees_checkpointing():
    inside = checkpoint(lambda _: _private.has_saved_tensor_hooks(), leaf(), use_reentrant=False)
    return inside and not _private.has_saved_tensor_hooks()


def sees_modes():
    with torch.overrides.BaseTorchFunctionMode() as mode:
        return _private.innermost_function_mode() is mode


def sees_compiling():
    with mock.patch.dict(torch._dynamo.eval_frame.cached_backends, clear=True):
        before = _private.may_have_compiled()
        torch.compile(lambda x: x, backend="eager")
        return _private.may_have_compiled() and not before


def reads_nodes():
    x, w = leaf(), leaf()
    convolution = nn.Conv1d(2, 2, 1, stride=2, padding=3, dilation=4, groups=2)(x[None]).grad_fn
    want = {"stride": (2,), "padding": (3,), "dilation": (4,), "groups": 2, "transposed": False, "output_padding": (0,)}
    inputs = ((w * x).grad_fn, "other"), ((x @ w).grad_fn, "self"), (torch.addmm(w, x, w).grad_fn, "mat1")
    return (
        {name: _private.saved(convolution, name) for name in want} == want
        and _private.saved(convolution, "input").shape == (1, 2, 2)
        and all(_private.saved(node, name) is x for node, name in inputs)
    )


def sees_batch_statistics():
    nodes = (nn.BatchNorm1d(2).train(mode)(leaf()).grad_fn for mode in (True, False))
    return list(map(_private.uses_batch_statistics, nodes)) == [True, False]


def shares_hooks():
    optimizer = torch.optim.SGD([leaf()])
    for name in filter(_private.is_hook_registry, list(vars(optimizer))):
        delattr(optimizer, name)
    with pytest.raises(AttributeError):
        optimizer.register_step_post_hook(print)
    _private.add_hook_registries(optimizer)
    return optimizer.register_step_post_hook(print) and optimizer.register_state_dict_pre_hook(print)


def hears_the_scaler():
    class Listener(_private.ScalerAware):
        def step(self):
            return [value.item() for value in _private.scaler_state(self)]

    x, scaler = torch.ones(1, dtype=torch.float32, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(x.sum() * torch.inf).backward()
    return scaler.step(Listener([x], {})) == [1, 8]


def sees_sharding():
    flattened = Path(torch.__file__).with_name("distributed") / "fsdp" / "_common_utils.py"
    from torch.distributed.tensor import DTensor

    return '"_fsdp_flattened"' in flattened.read_text(encoding="utf-8") and _private.is_sharded(DTensor)


def reads_modules():
    names = [list(registry) for registry in _private.registries(nn.BatchNorm1d(1))]
    return (
        names == [["weight", "bias"], ["running_mean", "running_var", "num_batches_tracked"], []]
        and _private.is_initialised(nn.Tanh())
        and not _private.is_initialised(nn.Tanh.__new__(nn.Tanh))
    )


CHECKS = {
    "_utils._flatten_dense_tensors": lambda: _private.flatten([torch.eye(2), torch.eye(1)]).tolist() == [1, 0, 0, 1, 1],
    "_foreach_div_": divides,
    "_version": lambda: _private.version(x := torch.ones(1)) < _private.version(x.add_(1)),
    "_is_view": lambda: _private.is_view(leaf()[0]) and not _private.is_view(leaf()),
    "_backward_hooks": sees_hooks,
    "_fsdp_flattened, device_mesh": sees_sharding,
    "_saved_*": reads_nodes,
    "_saved_training": sees_batch_statistics,
    "_C._current_graph_task_id": sees_backward,
    "_C._autograd._top_saved_tensors_default_hooks": sees_checkpointing,
    "_get_current_function_mode": sees_modes,
    "_dynamo.eval_frame.cached_backends": sees_compiling,
    "_BatchNorm": lambda: _private.is_batch_norm(nn.SyncBatchNorm(1)) and not _private.is_batch_norm(nn.LayerNorm(1)),
    "_parameters, _buffers, _modules": reads_modules,
    "_optimizer_*": shares_hooks,
    "_step_supports_amp_scaling, found_inf, grad_scale": hears_the_scaler,
}


@pytest.mark.parametrize("name", CHECKS)
def test_torch_still_has(name):
    message = f"torch {torch.__version__} has changed {name}; mend estune/torch/_private.py"
    try:
        assert CHECKS[name](), message
    except (AttributeError, ImportError, OSError, TypeError) as error:
        pytest.fail(f"{message}: {error}")


def foreign_names(path):
    """The private names in a module that are not its own."""
    source, names = path.read_text(encoding="utf-8"), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "module", "").startswith("estune"):
            names.update(re.findall(r"\w+", ast.unparse(node)))
        elif isinstance(node, ast.ClassDef):
            names.update(ast.unparse(item.targets[0]) for item in node.body if isinstance(item, ast.Assign))
    own = re.findall(r'(?:self\.|def |TypeVar\(")(\w+)', source)
    return {name for name in names.difference(own) if re.fullmatch(r"_[A-Za-z]\w*", name)}


def test_one_module_has_them_all_and_each_is_checked():
    found = {path.name: names for path in PACKAGE.glob("*.py") if (names := foreign_names(path))}
    assert found.pop("_private.py") <= set(re.findall(r"\w+", " ".join(CHECKS)))
    assert not found
